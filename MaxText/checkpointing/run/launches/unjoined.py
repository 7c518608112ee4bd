"""Launches that failed before their processes had joined, and so never came to claim the run.

Each leaves a record beside the lease, under a name that takes nothing over. Any process may write it, since
process 0's host may be the one that is missing. Those that write at once draw one number, and count once.
"""

import contextlib
import dataclasses
import json
import os
import socket
import time
from collections.abc import Iterable

from ....runtime.concurrency import threads
from ....runtime.concurrency.bounded_io import for_each
from ....runtime.errors import CheckpointError
from ....runtime.storage import Location
from . import lease
from .lease import Record
from .ledger import Ledger

_PATIENCE_SECONDS = 10.0


def record(run: Location, error: CheckpointError) -> None:
    """It is silent if the storage fails too: `error` is what the user must see."""

    def write() -> None:
        records, ledger = lease.Records(run), Ledger()
        if (last := newest(records)) and last.refreshed > ledger.began:  # by another process of this launch
            return
        ledger.end(f"failed while joining: {error}")
        ticket, host = records.draw(), socket.gethostname()
        launch = Record(lease.launch_id(ticket), "", host, os.getpid(), ledger.began, time.time(), ended=True)
        content = vars(launch) | {"ledger": dataclasses.asdict(ledger)}
        (records.folder / (ticket + lease.UNJOINED)).write_bytes(json.dumps(content).encode())

    with contextlib.suppress(OSError, CheckpointError):
        threads.start("recording a failed launch", write).result(_PATIENCE_SECONDS)


def _among(names: Iterable[str]) -> list[str]:
    """One name for each launch, oldest first."""
    found = sorted(name for name in names if name.endswith(lease.UNJOINED))
    return list({name.partition(".")[0]: name for name in found}.values())


def since_claim(records: lease.Records) -> list[str]:
    """The names of those that have failed since the run was last claimed."""
    return [name for name in _among(records.names) if name > max(records.tickets, default="")]


def newest(records: lease.Records) -> Record | None:
    names = since_claim(records)
    return lease.read_record(records.folder / names[-1]) if names else None


def all_records(run: Location) -> list[Record]:
    folders = (run / lease.FOLDER / lease.HISTORY, run / lease.FOLDER)
    files = {name: folder / name for folder in folders for name in folder.children()}
    return list(filter(None, for_each([files[name] for name in _among(files)], lease.read_record)))
