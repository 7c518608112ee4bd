"""Which launch may write to a run's folder: the newest that has claimed it.

1. A launch draws a ticket when it opens the run: a number above all in the folder, and its id, which begins
   with the time. That writes nothing, and the time only orders launches that have drawn the same number.
2. Once it knows that it can go on, it claims the folder: it writes a record that is named by its ticket.
3. Before every change, and every few seconds, a writer looks for a record with a higher ticket.

A launch writes only files under its own ticket, so the rule needs no lock and no conditional write, and a
dead job holds nobody up. The regular look also finds the notes of `save-now` and `stop`; see `mailbox`.
A record carries its launch's `ledger`, and the next claim moves it to `history/`.
"""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from ....runtime.concurrency import threads
from ....runtime.concurrency.bounded_io import for_each
from ....runtime.errors import SupersededError
from ....runtime.storage import Location
from .ledger import Ledger
from .mailbox import Answer, Mailbox

FOLDER = "_launches"
HISTORY = "history"
REFRESH_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_DISK_REFRESH_SECONDS = 1.0
_TICKET = re.compile(r"[0-9]{8}\.[0-9a-f]{16}")
_STEPS = ".steps"
UNJOINED = ".unjoined"


@dataclasses.dataclass(frozen=True)
class Record:
    launch_id: str
    run_id: str
    host: str
    pid: int
    started: float
    refreshed: float = 0
    ended: bool = False
    lineage: dict[str, int | None] | None = None
    """Formats 1 and 2 kept the history's branches here, each with its last step."""
    answers: dict[str, Answer] = dataclasses.field(default_factory=dict)
    ledger: dict[str, Any] | None = None
    before: dict[str, Any] | None = None
    """The sums over all earlier launches; see `status`."""

    @property
    def is_alive(self) -> bool:
        return not self.ended and time.time() - self.refreshed < EXPIRY_SECONDS

    def __str__(self) -> str:
        started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.started))
        return f"launch {self.launch_id} (pid {self.pid} on {self.host}, started {started})"


class Records:
    """One listing of a run's `_launches/`."""

    def __init__(self, run: Location) -> None:
        self.run, self.folder = run, run / FOLDER
        self.names = self.folder.entries()
        self.tickets = list(filter(_TICKET.fullmatch, self.names))
        """Of those that have claimed the run, oldest first."""

    def newest_first(self) -> Iterator[Record]:
        return filter(None, (read_record(self.folder / ticket) for ticket in reversed(self.tickets)))

    def newest(self) -> Record | None:
        return next(self.newest_first(), None)

    def running(self) -> Record | None:
        return record if (record := self.newest()) and record.is_alive else None

    def history_file(self) -> Location | None:
        names = [name for ticket in self.tickets if (name := ticket + _STEPS) in self.names]
        return self.folder / names[-1] if names else None

    def draw(self) -> str:
        """Step 1."""
        number = max((int(name[:8]) for name in self.names if _TICKET.match(name)), default=0) + 1
        return f"{number:08d}.{time.time_ns() // 1000:013x}{secrets.randbelow(2**11):03x}"


def launch_id(ticket: str) -> str:
    return ticket.partition(".")[2]


def scratch(run: Location, ticket: str) -> Location:
    """For trials before the claim."""
    return run / FOLDER / f"{ticket}.trial"


def ticket_after(ticket: str) -> str:
    """It supersedes that launch, and none that has opened the run since."""
    return f"{ticket[:9]}{int(ticket[9:], 16) + 1:016x}"


def all_records(run: Location) -> list[Record]:
    """Of every launch that has claimed the folder, oldest first. Each rollback begins one more."""
    folders = (run / FOLDER / HISTORY, run / FOLDER)
    files = {
        name: folder / name for folder in folders for name in folder.children() if _TICKET.fullmatch(name)
    }
    found = filter(None, for_each([files[name] for name in sorted(files)], read_record))
    return [part for record in found for part in split(record)]


def split(record: Record) -> list[Record]:
    """One for each of its ledgers."""
    earlier = (record.ledger or {}).get("earlier", [])
    return [*(dataclasses.replace(record, ledger=each, ended=True) for each in earlier), record]


def read_record(file: Location) -> Record | None:
    try:
        content = json.loads(file.read_bytes())
        return Record(**{x.name: content[x.name] for x in dataclasses.fields(Record) if x.name in content})
    except (FileNotFoundError, ValueError, TypeError):
        return None


class Lease:
    """One launch's hold on a run's folder."""

    def __init__(self, run: Location, ticket: str, ledger: Ledger) -> None:
        self.launch_id, self._run, self._started = launch_id(ticket), run, time.time()
        self._file, self.history_file = run / FOLDER / ticket, run / FOLDER / (ticket + _STEPS)
        self.scratch = scratch(run, ticket)
        self.record: Record | None = None
        self.ledger = ledger
        self._writing, self._has_news, self._ended = threading.Lock(), threading.Event(), False
        self.mailbox = Mailbox(self._file, self._has_news.set)
        self._lost: SupersededError | None = None

    def claim(self, run_id: str, before: dict[str, Any]) -> None:
        """Step 2, once `check` has passed."""
        host = socket.gethostname()
        self._write(Record(self.launch_id, run_id, host, os.getpid(), self._started, before=before))
        threads.start_service("renewing the lease", self._renew)

    def clear_earlier(self, records: Records) -> None:
        """Moves the earlier records to `history/`, and removes what lies beside them."""

        def clear(name: str) -> None:
            with contextlib.suppress(OSError):
                is_record = _TICKET.fullmatch(name.removesuffix(UNJOINED))
                if is_record and (content := (records.folder / name).read_bytes()):
                    (records.folder / HISTORY / name).write_bytes(content)
            with contextlib.suppress(OSError):
                file = records.folder / name
                file.remove() if name.endswith(".trial") else file.remove_file()

        earlier = [name for name in records.names if _TICKET.match(name) and name < self._file.name]
        for_each([*earlier, self.scratch.name], clear)

    def check(self, records: Records | None = None) -> Records:
        """Step 3."""
        records, mine = records or Records(self._run), self._file.name
        # If our record is gone, someone has removed the folder, and a later launch has begun to count anew.
        replaced = self.record is not None and mine not in records.tickets
        if rivals := [ticket for ticket in records.tickets if ticket > mine or replaced]:
            winner = read_record(records.folder / rivals[-1])
            self._lost = SupersededError(
                f"A newer {winner} has taken over {self._run}, so this job stops. To run both, give each its "
                "own run_name or checkpoint_dir."
                if winner
                else f"`maxtext-ckpt prune` has taken over {self._run}, since this job had been silent for "
                f"{EXPIRY_SECONDS:.0f} s. Launch it again to continue."
            )
        self.raise_if_lost()
        return records

    def raise_if_lost(self) -> None:
        """Reports what the background has seen, without I/O."""
        if self._lost:
            raise self._lost

    def release(self) -> None:
        """The record stays, so that an older job that wakes up later still finds it."""
        self._ended = True
        self._has_news.set()
        end = self._end if self.record else self.scratch.remove
        with contextlib.suppress(OSError, TimeoutError, SupersededError):  # it expires anyway
            threads.start("ending the lease", end).result(REFRESH_SECONDS)

    def _end(self) -> None:
        try:
            self._update()
        except SupersededError:
            if self.record and (kept := self._file.parent / HISTORY / self._file.name).is_file():
                self._file = kept
                self._write(self.record)

    def _update(self) -> list[str]:
        """Returns the names that it has seen beside the record."""
        with self._writing:
            assert self.record
            records = self.check()  # or a record that was removed would come back, above its successor's
            self._write(self.record)
        return records.names

    def _write(self, record: Record) -> None:
        record = dataclasses.replace(
            record,
            refreshed=time.time(),
            ended=self._ended,
            answers=self.mailbox.answers(),
            ledger=dataclasses.asdict(self.ledger),
        )
        self._file.write_bytes(json.dumps(vars(record)).encode())
        self.record = record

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
