"""What a run's folder holds: its steps, whoever wrote and named them, and what only looks like one."""

import dataclasses
import enum
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import UsageError
from ...runtime.storage import Location
from ..arrays.checksums import checksum
from ..arrays.tree import STATE_NAMES
from ..format import manifest, ocdbt_writer
from ..format.orbax_metadata import MARKER, STEP_METADATA, TEMPORARY, TREE_METADATA
from ..format.stock import old_layouts
from ..format.stock.checkpoint import ARRAY_FILES

SET_ASIDE = "set_aside"
OVERTAKEN = "overtaken"
"""Why the run's last steps were set aside: for a job that goes on from one which the folder does not hold."""
NOTE = "_UNFINISHED"
"""In a folder that is being written or erased in place. It holds the id of the launch that does so."""
OUR_TEMPORARY = f"{TEMPORARY}-maxtext-"

_USUAL_PREFIX = r"(?i:(?:\w+[_.-])??(?:checkpoint|ckpt|chkpt|step|iter|iteration)[_.=-]?)"
_NAME = re.compile(rf"(|{_USUAL_PREFIX}|.+?[_-])([0-9]+)({re.escape(TEMPORARY)}.*)?")
_WEIGHTS = re.compile(r".*\.(safetensors|pt|pth|ckpt|distcp|npz|msgpack|pkl|eqx|h5|index)")
_NAMED_AS_CHECKPOINT = re.compile(
    rf"{_USUAL_PREFIX}[0-9].*|(?i:checkpoints?|ckpts?|latest|last)(\..*)?|.*[0-9]\.\w+"
)
_SET_ASIDE_NAME = re.compile(r"([0-9]+)\.[a-z]+\.[0-9T]+-[0-9a-f]+")
_FLAX_FILE = re.compile(r".+[_-][0-9]+")
_TREE_FILES = {TREE_METADATA, ocdbt_writer.MANIFEST, old_layouts.FILE}


class State(enum.StrEnum):
    COMMITTED = "committed"
    UNFINISHED = "unfinished"
    SET_ASIDE = "set aside"
    EMPTY = "empty"
    """It holds no file: a cleaner has purged a step, or someone has made the folder."""
    DANGLING = "a link to nowhere"
    OTHER = "not a step"


@dataclasses.dataclass(frozen=True, order=True)
class StepFolder:
    step: int
    location: Location
    state: State
    ours: bool
    """Whether this package wrote it. A link leads to some other run's step, and is not."""


@dataclasses.dataclass(frozen=True)
class StepNames:
    """How a writer names its steps: `100`, or with Orbax's options `checkpoint_100` or `000100`."""

    prefix: str = ""
    width: int = 0

    def of(self, step: int) -> str:
        return f"{self.prefix}{step:0{self.width}d}"


def number_in(name: str) -> int | None:
    """The step that a folder's name stands for."""
    return int(found[2]) if (found := _NAME.fullmatch(name)) else None


def scan(run: Location, names: StepNames | None = None) -> list[StepFolder]:
    """The run's numbered folders, oldest first."""
    return sort_out(run.entries(), names or StepNames(), lambda name, step: examine(run / name, step), {})


def sort_out(
    listed: Iterable[str],
    names: StepNames,
    look: Callable[[str, int], StepFolder],
    known: Mapping[str, StepFolder],
) -> list[StepFolder]:
    """As `scan`, for one who has the listing, and need not `look` at the folders that are `known`.

    With a writer's `names`, and no other prefix, its steps count. So do those with no prefix or a usual one,
    unless the writer has a prefix itself. Steps with any other prefix, such as `best_100`, count only if
    there are no others; and so do copies of our own steps that someone has given a prefix.
    """
    own, numbered = names.prefix, list(filter(None, map(_NAME.fullmatch, listed)))

    def prefixes_of(wanted: list[re.Match[str]]) -> dict[StepFolder, str]:
        unknown = [x for x in wanted if x[0] not in known]
        found = for_each(unknown, lambda name: (look(name[0], int(name[2])), name[1]))
        found += [(known[x[0]], x[1]) for x in wanted if x[0] in known]
        # A bucket has no empty folders, though some servers go on listing them.
        return {x: y for x, y in found if x.location.capabilities.file_system or x.state is not State.EMPTY}

    usual = prefixes_of(
        [x for x in numbered if x[1] == own or (not own and re.fullmatch(_USUAL_PREFIX, x[1]))]
    )
    counted = [folder for folder, prefix in usual.items() if prefix == own or not folder.ours]
    if own or any(folder.state is State.COMMITTED for folder in counted):
        return sorted(counted)
    every = usual | prefixes_of([x for x in numbered if x[1] and not re.fullmatch(_USUAL_PREFIX, x[1])])
    prefixes = {prefix for folder, prefix in every.items() if folder.state is State.COMMITTED}
    others = {folder for folder, prefix in every.items() if prefixes == {prefix}}
    return sorted({*counted, *others})


def committed(folders: Iterable[StepFolder]) -> dict[int, StepFolder]:
    """By step, oldest first. Of two with one number, ours or else the one with the shorter name counts."""
    ranked = sorted(folders, key=lambda folder: (folder.step, folder.ours, -len(folder.location.name)))
    return {folder.step: folder for folder in ranked if folder.state is State.COMMITTED}


def set_aside_in(run: Location) -> list[StepFolder]:
    """By their names alone, which are STEP.REASON.TIME."""
    found = filter(None, map(_SET_ASIDE_NAME.fullmatch, (run / SET_ASIDE).entries()))
    return sorted(StepFolder(int(x[1]), run / SET_ASIDE / x[0], State.SET_ASIDE, ours=True) for x in found)


def scan_set_aside(run: Location) -> list[StepFolder]:
    """One that is unfinished is a copy that was interrupted."""

    def look(folder: StepFolder) -> StepFolder:
        noted = any(name.startswith(NOTE) for name in folder.location.entries())
        return dataclasses.replace(folder, state=State.UNFINISHED) if noted else folder

    return for_each(set_aside_in(run), look)


def examine(
    location: Location, step: int, was_committed: bool = False, names: list[str] | None = None
) -> StepFolder:
    """A step that `was_committed` and has lost its marker still counts, so that a restore reports damage."""
    names = location.entries() if names is None else names
    if is_unfinished(location, names):
        ours = OUR_TEMPORARY in location.name or any(name.startswith(NOTE) for name in names)
        return StepFolder(step, location, State.UNFINISHED, ours)
    # On a disk, its name proves that it was committed. In a bucket, a failed save's upload may arrive late.
    is_proved = was_committed or location.capabilities.file_system
    state = _state(location, names, State.COMMITTED if is_proved else State.UNFINISHED)
    ours = state is State.COMMITTED and manifest.FILE in names and not location.is_link
    return StepFolder(step, location, state, ours)


def is_unfinished(location: Location, names: list[str]) -> bool:
    """Whether a folder with these contents says so itself. A kill may have left the note half written.

    The marker outweighs the note, unless it is that of a failed save, and has arrived after the clean-up.
    """
    noted = NOTE in names or (len(names) == 1 and names[0].startswith(NOTE))
    is_whole = MARKER in names and (manifest.FILE in names or manifest.TREE_FILE in names)
    return TEMPORARY in location.name or (noted and not is_whole)


def _state(location: Location, names: list[str], unproved: State) -> State:
    if MARKER in names:
        return unproved if names == [MARKER] else State.COMMITTED
    if manifest.FILE in names:
        return unproved
    if STEP_METADATA in names:
        return State.COMMITTED if _has_commit_time(location) else State.UNFINISHED
    if location.is_link and not location.exists():
        return State.DANGLING
    if location.is_file():
        is_flaxs = _FLAX_FILE.fullmatch(location.name) and old_layouts.is_packed_tree(location)
        return State.COMMITTED if is_flaxs else State.OTHER
    # Older Orbax leaves no marker on a disk, and so none in a copy of that step in a bucket.
    if _TREE_FILES & set(names) or any(
        (_TREE_FILES | ARRAY_FILES) & set((location / name).children()) for name in names[:16]
    ):
        return State.COMMITTED
    if not (names and location.files()):
        return State.EMPTY
    # What a cleaner has left of a step counts, so that a restore reports its damage.
    remains = {*STATE_NAMES, manifest.ITERATOR} & set(names)
    return unproved if any((location / name).children() for name in remains) else State.OTHER


def _has_commit_time(location: Location) -> bool:
    try:
        return bool(json.loads((location / STEP_METADATA).read_bytes())["commit_timestamp_nsecs"])
    except FileNotFoundError:  # it is being deleted
        return False
    except (ValueError, KeyError, TypeError):
        return True  # damaged, which a restore reports; to skip it would be to start afresh in silence


def lookalikes(run: Location) -> list[str]:
    """For a folder with no step to resume from: whatever suggests that something was saved there all the
    same."""
    names = run.children()
    if {manifest.FILE, manifest.TREE_FILE, STEP_METADATA, TREE_METADATA} & set(names):
        return [f"{run} is itself a checkpoint; name the folder above it"]
    found = for_each(names, lambda name: _lookalike(run / name))
    aside = {x.location: x.location.name.split(".")[1] for x in set_aside_in(run)}
    found += [f"{x} was set aside as {why}" for x, why in aside.items() if why in ("damaged", OVERTAKEN)]
    return list(filter(None, found))


def _lookalike(location: Location) -> str | None:
    name, numbered = location.name, _NAME.fullmatch(location.name)
    if not (numbered or _NAMED_AS_CHECKPOINT.fullmatch(name)):
        return None
    state = examine(location, 0).state
    if state is State.COMMITTED:
        return f"{location} is a checkpoint, but not named as this run's steps are"
    # Any folder of the user's may have a number at its end, so these need a name that a step could have.
    as_step = numbered and (not numbered[1] or re.fullmatch(_USUAL_PREFIX, numbered[1]))
    if state is State.DANGLING or (state is State.EMPTY and as_step):
        return f"{location} is {state}" + "; a cleaner may have purged its files" * (state is State.EMPTY)
    if state is State.UNFINISHED and manifest.FILE in (names := location.entries()):
        return None if is_unfinished(location, names) else f"{location} lacks {MARKER}; was it copied whole?"
    if state is not State.OTHER:
        return None
    if not numbered and committed(scan(location)):
        return f"{location} holds steps; name that folder"
    weights = any(map(_WEIGHTS.fullmatch, (name, *location.children())))
    if weights or (as_step and numbered and numbered[1] and location.is_file()):
        return f"{location} is in a format that cannot be resumed from"
    return None


def identity(step: int, folder: Location) -> str:
    """Tells two steps of one number apart, other writers' too: this file holds the time of the save."""
    file = folder / STEP_METADATA
    return f"{step}:{checksum(file.read_bytes() if file.exists() else b''):08x}"


def require_among(step: int, steps: Collection[int], run: Location) -> None:
    if step not in steps:
        raise UsageError(f"There is no step {step} in {run}; it has {name_steps(steps)}.")


def name_steps(steps: Iterable[int]) -> str:
    """For messages: the newest few."""
    steps = sorted(steps)
    shown = ", ".join(map(str, steps[-12:]))
    return f"steps {'..., ' * (len(steps) > 12)}{shown}" if steps else "no steps"
