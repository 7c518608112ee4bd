"""What a run's folder holds, from listings and small files alone."""

import dataclasses
import math

from ..checkpointing.directory import listing, pins, space
from ..checkpointing.directory.listing import State, StepFolder
from ..checkpointing.directory.step_info import StepInfo, read_info
from ..checkpointing.run import Conventions, View, lease, retention, view
from ..runtime.concurrency.bounded_io import for_each
from ..runtime.errors import DamageError, UsageError
from ..runtime.storage import Location, locate

_OURS = {listing.SET_ASIDE, lease.FOLDER}


@dataclasses.dataclass(frozen=True)
class StepSummary:
    step: int
    state: str
    """good, damaged, unfinished or set aside. "good" is committed, with sound metadata; no array is read."""
    path: Location
    bytes: int
    added_bytes: int
    """Without the files that it shares with a step listed before it."""
    time: float | None
    loss: float | None
    pinned: bool
    note: str


def find_run(path: str) -> Location:
    """The folder of the steps: `path`, or the `checkpoints` in it."""
    location = locate(path)
    for run in (location / "checkpoints", location):
        if (run / lease.FOLDER).entries() or listing.scan(run) or _OURS & set(run.children()):
            return run
    raise UsageError(f"There are no steps in {location}. Name a run's folder, or its checkpoint_dir.")


def find_job(path: str) -> Location:
    """As `find_run`, for the commands that need a job there."""
    try:
        return find_run(path)
    except UsageError as error:
        raise UsageError(f"No job is running there. {error}") from None


def newest_step(records: lease.Records) -> tuple[int, float | None] | None:
    """Its number and time. The run is listed only if the recorded history has no step that is still there."""
    history = view.recorded(records)
    step = history.steps.get(history.newest)
    if not step or listing.examine(records.run / step.name, history.newest).state is not State.COMMITTED:
        history = View(records.run, Conventions()).history
    return history.last_saved


def summarize(run: Location) -> list[StepSummary]:
    folders = [folder for folder in listing.scan(run) if folder.state is not State.OTHER]
    folders += listing.scan_set_aside(run)
    spaces = space.taken_by([folder.location for folder in folders])
    return for_each(zip(folders, spaces, strict=True), lambda pair: _summarize(*pair))


def _summarize(folder: StepFolder, taken: space.Space) -> StepSummary:
    location = folder.location
    state = "good" if folder.state is State.COMMITTED else str(folder.state)
    note = "" if location.name == str(folder.step) else location.name
    info = StepInfo()
    try:
        info = read_info(location)
    except DamageError as error:
        if state == "good":
            state, note = "damaged", str(error)
    except UsageError as error:  # of a later format
        note = str(error)
    if state == "good" and not folder.ours:
        note = f"{note} written by Orbax or MaxText".lstrip()
    loss = retention.score(info.metrics, "loss")
    loss = loss if loss is not None and math.isfinite(loss) else None
    return StepSummary(folder.step, state, location, *taken, info.time, loss, pins.is_pinned(location), note)
