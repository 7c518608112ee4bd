"""What a run's folder holds, from listings and small files alone."""

import contextlib
import dataclasses
import json

from ..checkpointing.directory import lease
from ..checkpointing.directory import listing as steps
from ..checkpointing.directory.listing import State, StepFolder
from ..checkpointing.format import manifest
from ..checkpointing.format import orbax_metadata as orbax_format
from ..checkpointing.format.native import read_manifest, read_small_file
from ..checkpointing.tiers import retention
from ..runtime.bounded_io import for_each
from ..runtime.errors import DamageError, UsageError
from ..runtime.storage import Location, locate


@dataclasses.dataclass(frozen=True)
class StepSummary:
    step: int
    state: str
    """good, damaged, unfinished or set aside. "good" is committed, with sound metadata; no array is read."""
    path: Location
    bytes: int
    time: float | None
    loss: float | None
    note: str


def find_run(path: str) -> Location:
    """The folder of the steps: `path`, or the `checkpoints` in it."""
    location = locate(path)
    for run in (location / "checkpoints", location):
        if steps.scan(run) or {steps.SET_ASIDE, lease.FOLDER} & set(run.children()):
            return run
    raise UsageError(f"There are no steps in {location}. Name a run's folder, or its checkpoint_dir.")


def summarize(run: Location) -> list[StepSummary]:
    return for_each(steps.scan(run) + steps.scan_set_aside(run), _summarize)


def _summarize(folder: StepFolder) -> StepSummary:
    location, files = folder.location, folder.location.files()
    state = "good" if folder.state is State.COMMITTED else str(folder.state)
    note = "" if location.name == str(folder.step) else location.name
    time = loss = None
    try:
        if manifest.FILE in files:
            found = read_manifest(location)
            time, loss = found.time, retention.loss_of(found.metrics)
        elif orbax_format.STEP_METADATA in files:
            time, loss = _orbax_summary(location)
    except DamageError as error:
        if state == "good":
            state, note = "damaged", str(error)
    except UsageError as error:  # of a later format
        note = str(error)
    if state == "good" and not folder.ours:
        note = "written by Orbax or MaxText"
    return StepSummary(folder.step, state, location, sum(files.values()), time, loss, note)


def _orbax_summary(step: Location) -> tuple[float | None, float | None]:
    content = read_small_file(step, orbax_format.STEP_METADATA)
    if orbax_format.OUR_TAG.encode() in content:
        raise DamageError(f"{manifest.FILE} is missing")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        metadata = json.loads(content)
        return metadata["init_timestamp_nsecs"] / 1e9, retention.loss_of(metadata.get("metrics"))
    return None, None
