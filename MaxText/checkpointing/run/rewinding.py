"""Going back to an earlier step of a run, reversibly."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import DamageError, UsageError
from ...runtime.log import logger
from ...runtime.storage import Location, PathLike, locate
from ..directory import listing
from ..directory.finding import open_folder
from ..directory.listing import State, StepFolder
from ..format.manifest import ItemKind
from ..restoring.verify import first_damage
from .conventions import Conventions
from .launch import Launch
from .launches import lease
from .launches.ledger import Ledger
from .launches.skips import Skips

_PATIENCE_SECONDS = 600
_NOTES = "rewinds.json"


@dataclasses.dataclass(frozen=True)
class _Rewind:
    """Noted before anything moves, so that one that was interrupted can be undone too."""

    step: int
    had: list[str]
    """The identities of all steps that the run had."""
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    """By identity: the names of those whose folder is not just called by their number."""
    skips: list[tuple[int, int]] | None = None
    """Those that the run had. None in a note of format 1."""
    branches: dict[str, tuple[int, int | None]] = dataclasses.field(default_factory=dict)
    released: int = -1


def rewind(
    directory: PathLike, step: int, skip: int | None = None, *, skip_after: int | None = None
) -> dict[int, Location]:
    """Sets aside the steps after `step`, so that the next launch continues from it.

        rewind("runs/demo/checkpoints", 300, skip=50)

    Args:
        directory: a run's checkpoint folder. Call this from one process, while no job runs there.
        step: one of its steps. It is read first, and must be good.
        skip: how many of the batches that followed it are never to be trained on. They add to earlier skips,
            except that a repeat of the last rewind, with no save since, replaces its number.
        skip_after: that step or a later one, after which the skipped batches begin. With it, they always add.

    Returns:
        Where each later step went. `undo_rewind` brings them back.

    Raises:
        UsageError: there is no such step, a job is writing there, or the step has no data to skip.
        DamageError: the step is damaged.
    """
    run = locate(directory)
    target = require_step(run, step, skip, skip_after)
    _require_idle(run)
    require_good(target, step, Progress())
    with _claimed(run, f"rewound to step {step}" + f", skipping {skip} batches" * bool(skip)) as launch:
        require_step(run, step, skip, skip_after)  # a job may have come and gone meanwhile
        return go_back(launch, step, skip, skip_after, Progress())


def go_back(
    launch: Launch, step: int, skip: int | None, skip_after: int | None, progress: Progress
) -> dict[int, Location]:
    """`rewind`, for one who holds the run. `step` may be a local one."""
    view = launch.look(progress)
    found = [x for x in view.folders if x.state is State.COMMITTED and x not in view.damaged]
    later, had = [folder for folder in found if folder.step > step], _by_identity(found)
    notes, skipped = _read_notes(launch.run), launch.history.skips
    names = {each: x.location.name for each, x in had.items() if x.location.name != str(x.step)}
    noted = _Rewind(
        step, list(had), names, list(skipped.ranges), launch.history.branches, launch.history.released
    )
    if notes and notes[-1].step == step and set(noted.had) <= set(notes[-1].had):  # a repeat
        noted = notes[-1]
    elif later or skip:
        _write_notes(launch.run, [*notes, noted])
    moved = launch.cut_at(step, later, progress)
    if skip is not None:  # last, since the later steps have trained on those batches
        before = Skips.of(noted.skips) if skip_after is None and noted.skips is not None else skipped
        launch.set_skips(before.adding(step if skip_after is None else skip_after, skip))
    return moved


def require_step(run: Location, step: int, skip: int | None, skip_after: int | None) -> Location:
    """The folder of a step that the run can be rewound to."""
    listing.require_among(step, found := listing.committed(listing.scan(run)), run)
    if skip is not None:
        _require_skippable(found[step], skip, step if skip_after is None else skip_after)
    return found[step].location


def require_good(folder: Location, step: int, progress: Progress) -> None:
    if damage := first_damage(folder, progress.advance):
        raise DamageError(
            f"Step {step} in {folder.parent} is damaged: {damage}\nNothing was changed. Choose another step."
        )


def _require_skippable(folder: StepFolder, count: int, after: int) -> None:
    if count < 0 or after < folder.step:
        raise UsageError(f"{count} batches after step {after} cannot be skipped from step {folder.step} on.")
    items = open_folder(folder.location).items.values()
    if (positions := sum(item.kind is ItemKind.ITERATOR for item in items)) != 1:
        raise UsageError(
            f"Batches can be skipped in a run with one data iterator, but {folder.location} has the "
            f"positions of {positions}. Nothing was changed."
        )


def undo_rewind(directory: PathLike) -> list[int]:
    """Brings back the steps of the last rewind, and the batches that it skipped.

        undo_rewind("runs/demo/checkpoints")

    Args:
        directory: a run's checkpoint folder.

    Returns:
        The steps that came back.

    Raises:
        UsageError: there is no rewind to undo, the run has saved since, or a job is writing there.
    """
    run = locate(directory)
    _require_idle(run)
    notes = _read_notes(run)
    if not notes:
        raise UsageError(f"There is no rewind to undo in {run}.")
    last = notes.pop()
    present = _by_identity(_committed(run))
    if others := [folder.step for each, folder in present.items() if each not in last.had]:
        raise UsageError(
            f"{run} has saved {listing.name_steps(others)} since it was rewound to step {last.step}, and two "
            "histories must not mix. Nothing was changed. To train on from a step that was set aside, start "
            "another run with load_full_state_path."
        )
    aside = _by_identity(
        [folder for folder in listing.scan_set_aside(run) if folder.state is State.SET_ASIDE]
    )
    away = [each for each in last.had if each not in present and _step_of(each) > last.step]
    if lost := [_step_of(each) for each in away if each not in aside]:
        logger.warning("%s no longer holds %s.", run / listing.SET_ASIDE, listing.name_steps(lost))
    returning = [aside[each] for each in away if each in aside]
    with _claimed(run, f"undid the rewind to step {last.step}") as launch:
        launch.history = dataclasses.replace(launch.history, branches=last.branches, released=last.released)
        launch.store()
        if last.skips is not None and Skips.of(last.skips) != launch.history.skips:
            launch.set_skips(Skips.of(last.skips))
        for folder in reversed(returning):  # the newest first, so that the run never continues from another
            launch.lease.check()
            if (target := run / last.names.get(_identity(folder), str(folder.step))).files():
                raise UsageError(f"{target} is in the way of {folder.location}. Move it, and undo again.")
            target.remove()  # it holds no file
            launch.commit.move(folder.location, target, Progress())
        _write_notes(run, notes)
    return [folder.step for folder in returning]


def _require_idle(run: Location) -> None:
    if record := lease.Records(run).running():
        raise UsageError(
            f"A job is writing to {run}: {record}. Stop it first. If it was killed, its lease ends "
            f"{lease.EXPIRY_SECONDS:.0f} s later."
        )


@contextlib.contextmanager
def _claimed(run: Location, cause: str) -> Iterator[Launch]:
    hold = lease.Lease(run, lease.Records(run).draw(), Ledger())
    _require_idle(run)
    with contextlib.closing(Launch(run, Conventions(), hold, _PATIENCE_SECONDS)) as launch:
        launch.claim(Progress())
        launch.wait_for_deletions()
        yield launch
        hold.ledger.end(cause)


def _committed(run: Location) -> list[StepFolder]:
    return [folder for folder in listing.scan(run) if folder.state is State.COMMITTED]


def _step_of(identified: str) -> int:
    return int(identified.partition(":")[0])


def _identity(folder: StepFolder) -> str:
    return listing.identity(folder.step, folder.location)


def _by_identity(folders: list[StepFolder]) -> dict[str, StepFolder]:
    return dict(zip(for_each(folders, _identity), folders, strict=True))


def _read_notes(run: Location) -> list[_Rewind]:
    file = run / listing.SET_ASIDE / _NOTES
    try:
        return [_Rewind(**entry) for entry in json.loads(file.read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError) as error:
        raise DamageError(f"{file} is damaged ({error}). Remove it; only undoing needs it.") from None


def _write_notes(run: Location, notes: list[_Rewind]) -> None:
    (run / listing.SET_ASIDE / _NOTES).write_bytes(json.dumps([vars(entry) for entry in notes]).encode())
