"""Asking the job that writes to a run's folder to save or to stop. `mailbox` numbers the protocol."""

import contextlib
import time

from ....runtime.concurrency import clock
from ....runtime.errors import CheckpointError, UsageError
from ....runtime.log import logger
from ....runtime.storage import Location
from ...directory import listing
from ...directory.commit import new_id
from . import lease
from .lease import Record
from .mailbox import Answer, Kind, Note

_POLL_SECONDS = 0.5
_REPORT_SECONDS = 30.0


def ask(run: Location, kind: Kind, timeout: float) -> int:
    """Has the running job save its next step, and with "stop" end after it.

    Args:
        run: a run's checkpoint folder.
        kind: what to ask for.
        timeout: how many seconds to wait for a job that is alive. The request stands after that.

    Returns:
        The step, once it is committed and, after "stop", once the job has given up the folder.

    Raises:
        UsageError: no job is running there.
        CheckpointError: the job has ended or failed first, or has not answered in time.
    """
    records = lease.Records(run)
    record = records.folder / "".join(records.tickets[-1:])
    if not (records.tickets and (launch := lease.read_record(record))) or launch.ended:
        raise UsageError(f"No job is running in {run}.{_newest(run)}")
    note = Note(kind, new_id())
    note.beside(record).write_bytes(b"")
    try:
        return _await_answer(run, record, launch, note, timeout)
    except _GoneError as gone:
        with contextlib.suppress(OSError):  # or a job that was only frozen would obey it much later
            note.beside(record).remove_file()
        if gone.seemed_alive:
            raise CheckpointError(f"The {launch} {gone} before it had done as asked.{_newest(run)}") from None
        raise UsageError(f"No job is running in {run}.{_newest(run)}") from None


class _GoneError(Exception):
    def __init__(self, how: str, seemed_alive: bool = True) -> None:
        super().__init__(how)
        self.seemed_alive = seemed_alive


def _await_answer(run: Location, record: Location, launch: Record, note: Note, timeout: float) -> int:
    """A job is alive while its record changes. Its clock may differ from this machine's."""
    started = changed = reported = clock.now()
    seemed_alive, answer = launch.is_alive, None
    while True:
        time.sleep(_POLL_SECONDS)
        before, now = launch, clock.now()
        launch = lease.read_record(record) or launch
        if launch != before:
            changed, seemed_alive = now, True
        answer = launch.answers.get(note.id, answer)
        if answer and answer["problem"]:
            raise CheckpointError(f"At step {answer['step']}: {answer['problem']}")
        if answer and (note.kind == "save" or launch.ended):
            return answer["step"]
        if launch.ended:
            raise _GoneError("has ended")
        if lease.Records(run).tickets[-1:] != [record.name]:
            raise _GoneError("was replaced by a newer one")
        if now - changed > (lease.EXPIRY_SECONDS if seemed_alive else 2 * lease.REFRESH_SECONDS):
            raise _GoneError("stopped renewing its lease", seemed_alive)
        if now - started > timeout:
            raise CheckpointError(
                f"After {timeout:g} s, the {launch} {_state(record, note, answer)}. The request stands."
            )
        if now - reported > _REPORT_SECONDS:
            logger.warning("Still waiting: the job %s.", _state(record, note, answer))
            reported = now


def _state(record: Location, note: Note, answer: Answer | None) -> str:
    if answer:
        return f"has saved step {answer['step']}, but has not ended"
    if note.beside(record).exists():
        return "has not picked up the request"
    return "has the request, but has not saved a step since"


def _newest(run: Location) -> str:
    steps = listing.committed(listing.scan(run))
    return f" The run's newest step is {max(steps)}." if steps else ""
