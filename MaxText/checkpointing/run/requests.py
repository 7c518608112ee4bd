"""What a reader may do to a run beside a job: pin a step, score it, or mark it as damaged.

None of these needs a claim, and none moves or deletes a step. `launches/steering` has `save-now` and `stop`.
"""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import UsageError
from ...runtime.storage import Location
from ..arrays.checksums import checksum
from ..directory import listing, pins, step_info
from ..directory.commit import new_id
from ..directory.listing import State
from .launches import lease

_SETTLE_SECONDS = 2.0
_NOTE = re.compile(r"(scored|damaged)\.(.+)\.([0-9a-f]+)")


def pin(step: Location) -> None:
    """Raises `UsageError` if the job's retention had already chosen the step, and has deleted it."""
    pins.pin(step)
    if lease.Records(step.parent).running():
        time.sleep(_SETTLE_SECONDS)  # the job looks for a pin just before it retires a step
    _require_still_there(step, pins.FILE, "pinned")


def score(step: Location, metrics: Mapping[str, Any]) -> None:
    """The metrics go into the step. A note tells whoever remembers that step to read it again."""
    if not isinstance(step_info.read_info(step).metrics, Mapping | None):
        raise UsageError(f"The metrics of {step} are not a dict, so nothing can be added to them.")
    _require_still_there(step, step_info.add_metrics(step, metrics).name, "scored")
    (step.parent / lease.FOLDER / f"scored.{step.name}.{new_id()}").write_bytes(b"")


def _require_still_there(step: Location, file: str, verb: str) -> None:
    if listing.examine(step, 0).state is not State.COMMITTED:
        (step / file).remove_file()
        if step.exists() and not step.files():  # writing the file has made the folder anew
            step.remove()
        raise UsageError(f"The running job deleted step {step.name} before it could be {verb}.")


def mark_damaged(step: Location) -> None:
    """For a program that asks for the newest step by its number, and so would never get past this one."""
    (step.parent / lease.FOLDER / f"damaged.{step.name}.{_fingerprint(step)}").write_bytes(b"")


def scored(records: lease.Records) -> dict[str, str]:
    """The name of the step, by that of the note."""
    return {note[0]: note[2] for note in notes(records, "scored")}


def marked_damaged(records: lease.Records) -> set[str]:
    """The names of the steps. A mark no longer holds once someone has changed a file of its step."""
    return {note[2] for note in notes(records, "damaged") if note[3] == _fingerprint(records.run / note[2])}


def notes(records: lease.Records, kind: str) -> list[re.Match[str]]:
    return [note for note in map(_NOTE.fullmatch, records.names) if note and note[1] == kind]


def _fingerprint(step: Location) -> str:
    names = sorted(name for name in step.files() if not name.startswith((pins.FILE, step_info.LATER_METRICS)))
    return f"{checksum(json.dumps(for_each(names, lambda name: (step / name).version())).encode()):08x}"
