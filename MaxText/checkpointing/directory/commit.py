"""How a step comes to count, and stops counting: by renaming its folder, or by a marker file.

Either way, a kill at any moment leaves whole steps only, and our own leftovers can be told from everything
else. Nothing else is ever erased.
"""

import abc
import dataclasses
import secrets
import time
from collections.abc import Callable
from typing import ClassVar

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import SupersededError, UsageError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..format import manifest
from ..format.orbax_metadata import MARKER, MARKER_TEXT, STEP_METADATA
from . import listing
from .listing import NOTE, OUR_TEMPORARY, SET_ASIDE, State, StepFolder, StepNames

Guard = Callable[[], None]
"""Raises if the run's folder is no longer this launch's."""


def new_id() -> str:
    return secrets.token_hex(8)


@dataclasses.dataclass(frozen=True)
class Commit(abc.ABC):
    """One launch's changes to a run's folder. Every process knows `staging`; process 0 does all the rest.

    A save calls `begin`, has all processes write into `staging`, and calls `commit` or `discard`.
    """

    run: Location
    launch_id: str
    names: StepNames = dataclasses.field(default_factory=StepNames)
    _begun: set[int] = dataclasses.field(default_factory=set, compare=False)
    retires_at_once: ClassVar[bool] = True
    """Whether `retire` is too quick to hold a save up."""

    def target(self, step: int) -> Location:
        """Where a step is once it counts."""
        return self.run / self.names.of(step)

    @abc.abstractmethod
    def staging(self, step: int) -> Location:
        """Where it is written."""

    def begin(self, step: int, progress: Progress, mode: int | None = None) -> None:
        """Makes room for a step, and creates its staging folder."""
        found = listing.examine(self.target(step), step)
        if found.state in (State.OTHER, State.DANGLING):
            raise UsageError(f"Step {step} cannot be saved: {in_the_way(found)}")
        if found.state is State.EMPTY:
            if found.location.capabilities.file_system:
                found.location.remove()
        elif found.ours and found.state is State.UNFINISHED:
            self.erase(found.location, progress)
        else:  # another writer's attempt, or what an older job committed as we took the run over
            moved = self.set_aside(found, "replaced", progress)
            logger.warning(
                "%s was in the way of step %d, and was set aside as %s.", found.location, step, moved
            )
        self._open(self.staging(step), mode)
        self._begun.add(step)

    @abc.abstractmethod
    def _open(self, staging: Location, mode: int | None) -> None: ...

    @abc.abstractmethod
    def commit(self, step: int, guard: Guard) -> None:
        """Given synced files, syncs their folders and, if `guard` allows, makes the step count."""

    @abc.abstractmethod
    def discard(self, step: int, guard: Guard, progress: Progress) -> None:
        """Gives back the space of a step that was not committed. Raises what `guard` does."""

    @abc.abstractmethod
    def retire(self, folder: Location) -> Location:
        """Makes a committed step stop counting, and returns the leftover to `erase`."""

    def put_back(self, moved: Location, folder: Location) -> None:
        """Undoes `retire` or `move`, unless another step has taken the place."""
        if not folder.files():
            self.move(moved, folder, Progress())

    def erase(self, folder: Location, progress: Progress) -> None:
        """Deletes a leftover of ours. Its note goes last."""
        folder.remove_files(folder.files().keys() - {NOTE}, progress)
        folder.remove()

    def set_aside(self, folder: StepFolder, reason: str, progress: Progress) -> Location:
        """Moves a step out of the run's sight, and returns where it is now."""
        when = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        target = self.run / SET_ASIDE / f"{folder.step}.{reason}.{when}-{new_id()[:4]}"
        self.move(folder.location, target, progress)
        return target

    def move(self, source: Location, target: Location, progress: Progress) -> None:
        target.parent.make_folder()
        source.rename(target)

    def leftovers(self, folders: list[StepFolder]) -> list[Location]:
        """What our killed launches left, among the run's `folders` and what was set aside."""
        everything = folders + listing.scan_set_aside(self.run)
        return [folder.location for folder in everything if folder.ours and folder.state is State.UNFINISHED]

    def disarm(self, leftover: Location) -> Location:
        """Makes sure that a job which is still writing a leftover cannot commit half of it while it is
        erased."""
        return leftover


def in_the_way(folder: StepFolder) -> str:
    return f"{folder.location} is {folder.state}, and is not ours to move. Rename it, or use another folder."


class ByRename(Commit):
    """A step is written under a temporary name, and renamed."""

    def staging(self, step: int) -> Location:
        return self.run / f"{self.names.of(step)}{OUR_TEMPORARY}{self.launch_id}"

    def _open(self, staging: Location, mode: int | None) -> None:
        staging.remove()
        staging.make_folder(mode)

    def commit(self, step: int, guard: Guard) -> None:
        staging = self.staging(step)
        (staging / MARKER).create([MARKER_TEXT])
        staging.sync_folders()
        guard()  # from here on, a newer launch either finds the step whole or makes the rename fail
        staging.rename(self.target(step))

    def discard(self, step: int, guard: Guard, progress: Progress) -> None:
        self.erase(self.staging(step), progress)
        guard()

    def retire(self, folder: Location) -> Location:
        name = self.names.of(listing.number_in(folder.name) or 0)
        leftover = self.run / f"{name}{OUR_TEMPORARY}{new_id()}"
        folder.rename(leftover)
        return leftover

    def disarm(self, leftover: Location) -> Location:
        return self.retire(leftover)


class ByMarker(Commit):
    """A step is written in place, between a note that says "unfinished" and Orbax's commit marker."""

    retires_at_once = False

    def staging(self, step: int) -> Location:
        return self.target(step)

    def _open(self, staging: Location, mode: int | None) -> None:
        staging.make_folder(mode)
        (staging / NOTE).write_bytes(self.launch_id.encode())

    def commit(self, step: int, guard: Guard) -> None:
        staging = self.staging(step)
        staging.sync_folders()
        guard()
        (staging / MARKER).write_bytes(MARKER_TEXT)
        (staging / NOTE).remove_file()

    def discard(self, step: int, guard: Guard, progress: Progress) -> None:
        try:
            guard()  # a newer launch may be writing the same step
        except SupersededError:
            # It may have erased our note. What we have written since then must not pass for a step.
            names = set(self.staging(step).children())
            if step in self._begun and names and not {NOTE, MARKER} & names:
                self._open(self.staging(step), None)
            raise
        found = listing.examine(self.staging(step), step)
        if found.ours and found.state is State.UNFINISHED:
            # The note stays until the next launch, so that an upload which arrives late makes no step.
            found.location.remove_files([manifest.FILE, manifest.TREE_FILE])
            found.location.remove_files(found.location.files().keys() - {NOTE}, progress)

    def retire(self, folder: Location) -> Location:
        (folder / NOTE).write_bytes(self.launch_id.encode())
        (folder / MARKER).remove_file()
        return folder

    def put_back(self, moved: Location, folder: Location) -> None:
        if moved != folder:
            super().put_back(moved, folder)
        elif signs := {manifest.FILE, STEP_METADATA} & set(folder.entries()):
            (folder / MARKER).write_bytes(MARKER_TEXT if manifest.FILE in signs else b"")
            (folder / NOTE).remove_file()

    def move(self, source: Location, target: Location, progress: Progress) -> None:
        """By a copy, which is whole and durable before any of the original goes."""
        if source.is_link or source.is_file():
            super().move(source, target, progress)
            return
        (target / NOTE).write_bytes(self.launch_id.encode())
        names = source.files().keys() - {NOTE}
        for batch in (names - {MARKER}, names & {MARKER}):
            for_each(batch, lambda name: (source / name).copy_to(target / name), progress)
            target.sync_folders()
        (target / NOTE).remove_file()
        target.sync_folders()
        self.erase(self.retire(source), progress)


def strategy(renames_folders: bool) -> type[Commit]:
    return ByRename if renames_folders else ByMarker
