"""Which launch may write to a run's folder: the newest.

Each launch writes a numbered record of its own and never another's, so the rule needs no lock and no
conditional write, and a dead job holds nobody up. A writer looks for a newer record before every change.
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

from ...runtime import threads
from ...runtime.errors import SupersededError
from ...runtime.storage import Location

FOLDER = "_launches"
REFRESH_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_NAME = re.compile(r"[0-9]{8}\.[0-9a-f]{16}")

Lineage = dict[str, int | None]
"""The launches whose local steps lead to the run's present, each with the last such step (None: all)."""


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

    @property
    def is_alive(self) -> bool:
        return not self.ended and time.time() - self.refreshed < EXPIRY_SECONDS

    def __str__(self) -> str:
        started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.started))
        return f"launch {self.launch_id} (pid {self.pid} on {self.host}, started {started})"


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def newest_launch(run: Location) -> Launch | None:
    names = _records(run)
    return _read(run / FOLDER / names[-1]) if names else None


def scratch(record: Location) -> Location:
    """A folder for a launch's trials, which the next launch clears."""
    return record.parent / f"{record.name}.trial"


def _records(run: Location) -> list[str]:
    return [name for name in (run / FOLDER).children() if _NAME.fullmatch(name)]


def _read(record: Location) -> Launch | None:
    try:
        return Launch(**json.loads(record.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


class Lease:
    """Claims the folder. From then on it shows, in the background, that this launch is alive."""

    def __init__(
        self, run: Location, launch_id: str, find_run_id: Callable[[], str | None] = lambda: None
    ) -> None:
        """The run's id is the previous launch's; failing that, what `find_run_id` gives, or a new one."""
        earlier = _records(run)
        last = _read(run / FOLDER / earlier[-1]) if earlier else None
        number = int(earlier[-1][:8]) + 1 if earlier else 1
        self._run = run
        self.record = run / FOLDER / f"{number:08d}.{launch_id}"
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._lost: SupersededError | None = None
        run_id, lineage = (last.run_id, last.lineage) if last else (find_run_id() or new_id(), {})
        self.launch = Launch(
            launch_id, run_id, socket.gethostname(), os.getpid(), time.time(), 0, False, lineage
        )
        self._update()
        for name in self.record.parent.children():  # earlier records, and what lies beside them
            if _NAME.match(name) and name < self.record.name:
                with contextlib.suppress(OSError):
                    (self.record.parent / name).remove()
        threads.submit(self._refresh)

    def check(self) -> None:
        """Asks storage whether this is still the newest launch."""
        if newer := [name for name in _records(self._run) if name > self.record.name]:
            winner = _read(self.record.parent / newer[-1]) or f"launch {newer[-1][9:]}"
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
        if lineage != self.launch.lineage:
            self._update(lineage=lineage)

    def release(self) -> None:
        """The record stays, so that an older job that wakes up later still finds it."""
        self._ended.set()
        if not self._lost:
            with contextlib.suppress(OSError, TimeoutError):  # it expires anyway
                threads.submit(lambda: self._update(ended=True)).result(REFRESH_SECONDS)

    def _update(self, **changes: object) -> None:
        with self._writing:
            launch = dataclasses.replace(self.launch, refreshed=time.time(), **changes)  # type: ignore[arg-type]
            self.record.write_bytes(json.dumps(vars(launch)).encode())
            self.launch = launch

    def _refresh(self) -> None:
        while not self._lost and not self._ended.wait(REFRESH_SECONDS):
            with contextlib.suppress(OSError, SupersededError):  # the next save reports either
                self.check()
                self._update()
