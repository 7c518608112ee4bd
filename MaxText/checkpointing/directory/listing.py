"""The step folders of a run: which count, and how one is committed, deleted or set aside.

On a disk a step is written under a temporary name and renamed. Where folders cannot be renamed it is written
in place, between a note that says "unfinished" and Orbax's commit marker. Either way our own leftovers can
be told from everything else, and nothing else is ever cleared away.
"""

import dataclasses
import enum
import json
import re
import time
import uuid
from collections.abc import Callable

from ...runtime.agreement import Progress
from ...runtime.bounded_io import for_each
from ...runtime.storage import DiskLocation, Location
from ..format import manifest
from ..format import orbax_metadata as orbax_format
from ..format.orbax_metadata import MARKER

SET_ASIDE = "set_aside"
_NOTE = "_UNFINISHED"
_TEMPORARY = ".orbax-checkpoint-tmp"  # stock Orbax ignores such folders
_OUR_TEMPORARY = f"{_TEMPORARY}-maxtext-"
_NAME = re.compile(rf"(0|[1-9][0-9]*)({re.escape(_TEMPORARY)}.*)?")


class State(enum.StrEnum):
    COMMITTED = "committed"
    UNFINISHED = "unfinished"
    SET_ASIDE = "set aside"


@dataclasses.dataclass(frozen=True, order=True)
class StepFolder:
    step: int
    location: Location
    state: State
    ours: bool


def scan(run: Location) -> list[StepFolder]:
    """The run's steps, finished or not, oldest first."""
    found = [match for name in run.children() if (match := _NAME.fullmatch(name))]
    return sorted(for_each(found, lambda match: examine(run / match[0], int(match[1]))))


def committed_steps(run: Location) -> list[int]:
    return [folder.step for folder in scan(run) if folder.state is State.COMMITTED]


def scan_set_aside(run: Location) -> list[StepFolder]:
    """Their names are STEP.REASON.TIME. One that is unfinished is a copy that was interrupted."""

    def look(match: re.Match[str]) -> StepFolder:
        location = run / SET_ASIDE / match[0]
        state = State.UNFINISHED if _NOTE in location.children() else State.SET_ASIDE
        return StepFolder(int(match[1]), location, state, ours=True)

    names = (
        re.fullmatch(r"([0-9]+)\.[a-z]+\.[0-9T]+-[0-9a-f]+", name) for name in (run / SET_ASIDE).children()
    )
    return sorted(for_each(filter(None, names), look))


def examine(location: Location, step: int) -> StepFolder:
    names = location.children()
    if is_unfinished(location, names):
        ours = _NOTE in names or _OUR_TEMPORARY in location.name
        return StepFolder(step, location, State.UNFINISHED, ours)
    ours = manifest.FILE in names and not location.is_link  # a link leads to some other run's step
    committed = manifest.FILE in names or MARKER in names or _committed_by_rename(location, names)
    return StepFolder(step, location, State.COMMITTED if committed else State.UNFINISHED, ours)


def is_unfinished(location: Location, names: list[str]) -> bool:
    """Whether a folder with these contents says so itself."""
    return _TEMPORARY in location.name or (_NOTE in names and MARKER not in names)


def name_steps(steps: list[int]) -> str:
    """For messages: the newest few."""
    shown = ", ".join(map(str, steps[-12:]))
    return f"steps {'..., ' * (len(steps) > 12)}{shown}" if steps else "no steps"


def _committed_by_rename(location: Location, names: list[str]) -> bool:
    """Older Orbax leaves no marker on a disk, and so none in a copy of that step in a bucket."""
    if orbax_format.STEP_METADATA not in names:
        trees = (location / name for name in names if not location.is_bucket)
        return any(orbax_format.TREE_METADATA in tree.children() for tree in trees)
    try:
        metadata = json.loads((location / orbax_format.STEP_METADATA).read_bytes())
        return bool(metadata["commit_timestamp_nsecs"])
    except (ValueError, KeyError, TypeError):
        return True  # damaged, which a restore reports; to skip it would be to start afresh in silence


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """One launch's changes to a run's folder. Each leaves whole steps only, wherever it is killed."""

    location: Location
    launch_id: str
    in_place: bool

    def staging(self, step: int) -> Location:
        """Where a step is written."""
        return self.location / (str(step) if self.in_place else f"{step}{_OUR_TEMPORARY}{self.launch_id}")

    def begin(self, step: int, progress: Progress) -> None:
        target = self.location / str(step)
        # What is there is an attempt that failed, or the last word of a job that we superseded.
        if target.children() and target.files():
            found = examine(target, step)
            if found.ours and found.state is State.UNFINISHED:
                self._erase(target, progress)
            else:
                self.set_aside(step, "replaced", progress)
        if self.in_place:
            (target / _NOTE).write_bytes(b"")
        else:
            self.staging(step).remove()
            self.staging(step).make_folder()

    def commit(self, step: int, guard: Callable[[], None]) -> None:
        """Given synced files, syncs their folders and, if `guard` allows, makes the step count."""
        staging = self.staging(step)
        if isinstance(staging, DiskLocation):
            for_each(staging.folders(), DiskLocation.sync)
        if self.in_place:
            guard()
            (staging / MARKER).write_bytes(orbax_format.MARKER_TEXT)
            (staging / _NOTE).remove_file()
        else:
            (staging / MARKER).write_bytes(orbax_format.MARKER_TEXT)
            guard()  # from here on, a newer launch either finds the step whole or makes the rename fail
            _rename(staging, self.location / str(step))

    def discard(self, step: int, progress: Progress) -> None:
        """Gives back the space of a step that was not committed."""
        found = examine(self.staging(step), step)
        if found.ours and found.state is State.UNFINISHED:
            self._erase(found.location, progress)

    def delete(self, step: int, progress: Progress) -> None:
        self._retire(self.location / str(step), progress)

    def set_aside(self, step: int, reason: str, progress: Progress) -> Location:
        """Moves a step out of the run's sight, and returns where it is now."""
        name = f"{step}.{reason}.{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        target = self.location / SET_ASIDE / name
        self.move(self.location / str(step), target, progress)
        return target

    def move(self, source: Location, target: Location, progress: Progress) -> None:
        if not self.in_place:
            target.parent.make_folder()
            _rename(source, target)
            return
        (target / _NOTE).write_bytes(b"")
        names = source.files().keys() - {_NOTE}
        for batch in (names - {MARKER}, names & {MARKER}):
            for_each(batch, lambda name: (source / name).copy_to(target / name), progress)
        (target / _NOTE).remove_file()
        self._retire(source, progress)

    def clear_leftovers(self, progress: Progress) -> list[StepFolder]:
        """Removes what our killed launches left, and returns the committed steps."""
        folders = scan(self.location)
        for folder in folders + scan_set_aside(self.location):
            if folder.ours and folder.state is State.UNFINISHED:
                self._erase(folder.location, progress)
        return [folder for folder in folders if folder.state is State.COMMITTED]

    def _retire(self, folder: Location, progress: Progress) -> None:
        """Erases a committed step, which first stops counting."""
        if self.in_place and not folder.is_link:
            (folder / _NOTE).write_bytes(b"")
            (folder / MARKER).remove_file()
        self._erase(folder, progress)

    def _erase(self, folder: Location, progress: Progress) -> None:
        if folder.is_link:
            folder.remove_file()
            return
        if not self.in_place or (_OUR_TEMPORARY in folder.name and not folder.is_bucket):
            # Under a new name first: the step stops counting at once, and a job that was still writing it
            # cannot commit half of it.
            number = folder.name.partition(".")[0]
            doomed = self.location / f"{number}{_OUR_TEMPORARY}{uuid.uuid4().hex[:16]}"
            try:
                _rename(folder, doomed)
            except FileNotFoundError:
                return
            except OSError:
                if not self.in_place:
                    raise
            else:
                folder = doomed
        for_each(folder.files().keys() - {_NOTE}, lambda name: (folder / name).remove_file(), progress)
        folder.remove()


def _rename(source: Location, target: Location) -> None:
    assert isinstance(source, DiskLocation)
    assert isinstance(target, DiskLocation)
    source.rename(target)
