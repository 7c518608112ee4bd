"""Which launch may write to a run's folder: the newest that has claimed it.

1. A launch draws a number above all in the folder, and marks it as taken. That disturbs nobody.
2. Once it knows that it can go on, it claims the folder: it writes a record under its number.
3. Before every change, and every few seconds, a writer looks for a record with a higher number.

A launch writes only its own record, so the rule needs no lock and no conditional write, and a dead job holds
nobody up. The regular look also finds the notes of `save-now` and `stop`; see `mailbox`.
A record carries its launch's `ledger`, and the next claim moves it to `history/`.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from ....runtime.concurrency import threads
from ....runtime.concurrency.bounded_io import for_each
from ....runtime.errors import SupersededError
from ....runtime.storage import Location
from .ledger import Ledger
from .mailbox import Answer, Mailbox

FOLDER = "_launches"
HISTORY = "history"
TOKEN = "token"
"""In a launch's scratch folder from step 1 to step 2. It holds the launch's id."""
REFRESH_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_DISK_REFRESH_SECONDS = 1.0
_NAME = re.compile(r"[0-9]{8}\.[0-9a-f]{16}")

Lineage = dict[str, int | None]
"""The launches whose local steps belong to the run's history, each with the last such step (None: all)."""


@dataclasses.dataclass(frozen=True)
class Launch:
    launch_id: str
    run_id: str
    host: str
    pid: int
    started: float
    refreshed: float
    ended: bool
    lineage: Lineage
    answers: dict[str, Answer] | None = None
    """None for a launch of a release that took no requests."""
    ledger: dict[str, Any] | None = None

    @property
    def is_alive(self) -> bool:
        return not self.ended and time.time() - self.refreshed < EXPIRY_SECONDS

    def __str__(self) -> str:
        started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.started))
        return f"launch {self.launch_id} (pid {self.pid} on {self.host}, started {started})"


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def newest_launch(run: Location) -> Launch | None:
    """The last that claimed the folder."""
    record = newest_record(run)
    return read_record(record) if record else None


def newest_record(run: Location) -> Location | None:
    names = list(filter(_NAME.fullmatch, (run / FOLDER).children()))
    return run / FOLDER / names[-1] if names else None


def all_launches(run: Location) -> list[Launch]:
    """Every launch that has claimed the folder and whose record can be read, oldest first."""
    folders = (run / FOLDER / HISTORY, run / FOLDER)
    records = {
        name: folder / name for folder in folders for name in folder.children() if _NAME.fullmatch(name)
    }
    return list(filter(None, for_each([records[name] for name in sorted(records)], read_record)))


def read_record(record: Location) -> Launch | None:
    try:
        content = json.loads(record.read_bytes())
        return Launch(**{x.name: content[x.name] for x in dataclasses.fields(Launch) if x.name in content})
    except (FileNotFoundError, ValueError, TypeError):
        return None


class Lease:
    """One launch's hold on a run's folder. Creating it is step 1."""

    def __init__(self, run: Location) -> None:
        taken = [int(name[:8]) for name in (run / FOLDER).children() if _NAME.match(name)]
        self.launch_id, self._run, self._started = new_id(), run, time.time()
        self._record = run / FOLDER / f"{max(taken, default=0) + 1:08d}.{self.launch_id}"
        self.scratch = self._record.parent / f"{self._record.name}.trial"
        """For trials before the claim."""

        self.launch: Launch | None = None
        self.ledger = Ledger()
        self._writing, self._has_news, self._ended = threading.Lock(), threading.Event(), False
        self.mailbox = Mailbox(self._record, self._has_news.set)
        self._lost: SupersededError | None = None
        try:
            (self.scratch / TOKEN).write_bytes(self.launch_id.encode())
        except OSError:
            self.release()
            raise

    def claim(self, find_run_id: Callable[[], str | None] = lambda: None) -> Launch:
        """Step 2.

        The run's id is the previous launch's; failing that, what `find_run_id` gives, or a new one.
        """
        self.check()
        last = newest_launch(self._run)
        run_id, lineage = (last.run_id, last.lineage) if last else (find_run_id() or new_id(), {})
        launch = Launch(
            self.launch_id, run_id, socket.gethostname(), os.getpid(), self._started, 0, False, lineage
        )
        self._write(launch)
        for name in self._record.parent.children():  # earlier records, and what lies beside them
            if name == self.scratch.name or (_NAME.match(name) and name < self._record.name):
                with contextlib.suppress(OSError):
                    if _NAME.fullmatch(name):
                        self._in_history(name).write_bytes((self._record.parent / name).read_bytes())
                with contextlib.suppress(OSError):
                    (self._record.parent / name).remove()
        threads.start_service("renewing the lease", self._renew)
        return launch

    def _in_history(self, name: str) -> Location:
        return self._record.parent / HISTORY / name

    def check(self) -> None:
        """Step 3."""
        self._check(self._record.parent.children())

    def _check(self, names: list[str]) -> None:
        records, mine = list(filter(_NAME.fullmatch, names)), self._record.name
        # If our record is gone, someone has removed the folder, and a later launch has begun to count anew.
        replaced = self.launch is not None and mine not in records
        if rivals := [name for name in records if name > mine or replaced]:
            winner = read_record(self._record.parent / rivals[-1]) or f"launch {rivals[-1][9:]}"
            self._lost = SupersededError(
                f"A newer {winner} has taken over {self._run}, so this job stops. To run both, give each "
                "its own run_name or checkpoint_dir."
            )
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Reports what the background has seen, without I/O."""
        if self._lost:
            raise self._lost

    def set_lineage(self, lineage: Lineage) -> None:
        if self.launch and lineage != self.launch.lineage:
            self._update(lineage=lineage)

    def release(self) -> None:
        """The record stays, so that an older job that wakes up later still finds it."""
        self._ended = True
        self._has_news.set()
        end = self._end if self.launch else self.scratch.remove
        with contextlib.suppress(OSError, TimeoutError, SupersededError):  # it expires anyway
            threads.start("ending the lease", end).result(REFRESH_SECONDS)

    def _end(self) -> None:
        try:
            self._update(ended=True)
        except SupersededError:
            if self.launch and (kept := self._in_history(self._record.name)).is_file():
                last = dataclasses.replace(self.launch, ended=True, ledger=dataclasses.asdict(self.ledger))
                kept.write_bytes(json.dumps(vars(last)).encode())

    def _update(self, **changes: object) -> list[str]:
        """Returns the names that it has seen beside the record."""
        with self._writing:
            assert self.launch
            names = self._record.parent.children()
            self._check(names)  # or a record that was removed would come back, above its successor's
            self._write(dataclasses.replace(self.launch, **changes))  # type: ignore[arg-type]
        return names

    def _write(self, launch: Launch) -> None:
        launch = dataclasses.replace(
            launch,
            refreshed=time.time(),
            answers=self.mailbox.answers(),
            ledger=dataclasses.asdict(self.ledger),
        )
        self._record.write_bytes(json.dumps(vars(launch)).encode())
        self.launch = launch

    def _renew(self) -> None:
        while not self._lost:
            # A kill loses the ledger's last moments. But a bucket limits the writes to one object.
            self._has_news.wait(
                _DISK_REFRESH_SECONDS if self._run.capabilities.file_system else REFRESH_SECONDS
            )
            self._has_news.clear()
            if self._ended:
                return
            with contextlib.suppress(OSError, SupersededError):  # the next save reports either
                self.mailbox.collect(self._update())
