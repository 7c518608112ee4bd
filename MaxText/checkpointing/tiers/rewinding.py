"""Going back to an earlier step of a run, reversibly."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

from ...runtime.agreement import Progress
from ...runtime.bounded_io import for_each
from ...runtime.errors import DamageError, UsageError
from ...runtime.log import logger
from ...runtime.storage import Location, locate
from ..directory import lease
from ..directory import listing as steps
from ..directory.listing import RunFolder, State, StepFolder
from ..format import orbax_metadata as orbax_format
from ..format import zarr
from ..restoring.loading import PathLike
from . import preflight as probe

_HISTORY = "rewinds.json"


@dataclasses.dataclass(frozen=True)
class _Rewind:
    """Noted before anything moves, so that one that was interrupted can be undone too."""

    step: int
    had: list[str]
    """The identities of all steps that the run had."""


def rewind(directory: PathLike, step: int) -> dict[int, Location]:
    """Sets aside the steps after `step`, so that the next launch continues from it; returns where each went.

    `undo_rewind` brings them back. Local steps are given up.
    """
    run = locate(directory)
    found = _committed(run)
    if step not in (numbers := [folder.step for folder in found]):
        raise UsageError(f"There is no step {step} in {run}; it has {steps.name_steps(numbers)}.")
    later = [folder for folder in found if folder.step > step]
    _require_idle(run)
    history = _read_history(run)
    with _claimed(run) as (claim, folders):
        noted = _Rewind(step, for_each(found, _identity))
        resumes = history and history[-1].step == step and set(noted.had) <= set(history[-1].had)
        if later and not resumes:
            _write_history(run, [*history, noted])
        moved = {}
        # The oldest goes first, so that an interrupted rewind has not changed where the run continues.
        for folder in later:
            claim.check()
            moved[folder.step] = folders.set_aside(folder.step, "rewound", Progress())
        return moved


def undo_rewind(directory: PathLike) -> list[int]:
    """Brings back the steps of the last rewind, and returns them. The run must have saved nothing since."""
    run = locate(directory)
    _require_idle(run)
    history = _read_history(run)
    if not history:
        raise UsageError(f"There is no rewind to undo in {run}.")
    last = history.pop()
    present = _by_identity(_committed(run))
    if others := [folder.step for identity, folder in present.items() if identity not in last.had]:
        raise UsageError(
            f"{run} has saved {steps.name_steps(others)} since it was rewound to step {last.step}, and two "
            "histories must not mix. Nothing was changed. To train on from a step that was set aside, start "
            "another run with load_full_state_path."
        )
    aside = _by_identity([folder for folder in steps.scan_set_aside(run) if folder.state is State.SET_ASIDE])
    away = [each for each in last.had if each not in present and _step_of(each) > last.step]
    if lost := [_step_of(each) for each in away if each not in aside]:
        logger.warning("%s no longer holds %s.", run / steps.SET_ASIDE, steps.name_steps(lost))
    returning = [aside[each] for each in away if each in aside]
    with _claimed(run) as (claim, folders):
        for folder in reversed(returning):  # the newest first, so that the run never continues from another
            claim.check()
            if (target := run / str(folder.step)).files():
                raise UsageError(f"{target} is in the way of {folder.location}. Move it, and undo again.")
            folders.move(folder.location, target, Progress())
        _write_history(run, history)
    return [folder.step for folder in returning]


def _require_idle(run: Location) -> None:
    if (launch := lease.newest_launch(run)) and launch.is_alive:
        raise UsageError(
            f"A job is writing to {run}: {launch}. Stop it first. If it was killed, its lease ends "
            f"{lease.EXPIRY_SECONDS:.0f} s later."
        )


@contextlib.contextmanager
def _claimed(run: Location) -> Iterator[tuple[lease.Lease, RunFolder]]:
    try:
        claim = lease.Lease(run, lease.new_id())
    except OSError as error:
        raise probe.refusal(run, error) from error
    try:
        claim.set_lineage({})  # or the next launch would find a local step of the history that is left
        in_place = probe.must_commit_in_place(lease.scratch(claim.record))
        folders = RunFolder(run, claim.launch.launch_id, in_place)
        folders.clear_leftovers(Progress())
        yield claim, folders
    finally:
        claim.release()


def _committed(run: Location) -> list[StepFolder]:
    return [folder for folder in steps.scan(run) if folder.state is State.COMMITTED]


def _identity(folder: StepFolder) -> str:
    """Tells two steps of one number apart, MaxText's too: this file holds the time of the save."""
    file = folder.location / orbax_format.STEP_METADATA
    return f"{folder.step}:{zarr.checksum(file.read_bytes() if file.exists() else b''):08x}"


def _step_of(identity: str) -> int:
    return int(identity.partition(":")[0])


def _by_identity(folders: list[StepFolder]) -> dict[str, StepFolder]:
    return dict(zip(for_each(folders, _identity), folders, strict=True))


def _read_history(run: Location) -> list[_Rewind]:
    file = run / steps.SET_ASIDE / _HISTORY
    try:
        return [_Rewind(**entry) for entry in json.loads(file.read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError) as error:
        raise DamageError(f"{file} is damaged ({error}). Remove it; only undoing needs it.") from None


def _write_history(run: Location, history: list[_Rewind]) -> None:
    (run / steps.SET_ASIDE / _HISTORY).write_bytes(json.dumps([vars(entry) for entry in history]).encode())
