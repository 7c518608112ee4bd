"""Process 0's part in a run's folder: it holds the lease, and makes every change but writing chunks."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import CheckpointError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import commit, listing, pins
from ..directory.janitor import Janitor
from ..directory.launches import lease
from ..directory.launches.lease import Launch, Lease
from ..directory.listing import State, StepFolder, StepNames
from ..directory.step_info import StepInfo
from ..format.native import read_manifest
from . import last_finite, preflight
from .conventions import Conventions
from .retention import Candidate, Keep


class Keeper:
    """Creating it draws the launch's number and tries the storage.

    Nothing of the run changes before `claim`.
    """

    def __init__(self, run: Location, conventions: Conventions, timeout: float) -> None:
        self._run, self._conventions, self._timeout = run, conventions, timeout
        self._known: dict[str, StepFolder] = {}
        self._spared: set[Location] = set()
        try:
            self.lease = Lease(run)
        except OSError as error:
            raise preflight.refusal(run, error) from error
        self._janitor = Janitor(self.lease.check)
        try:
            (self.lease.scratch / "storage").check_for_run()
            self.renames_folders = (self.lease.scratch / "rename").renames_folders()
        except OSError as error:
            self.lease.release()
            raise preflight.refusal(run, error) from error
        self.commit = commit.strategy(self.renames_folders)(run, self.lease.launch_id, conventions.names)

    def claim(self) -> Launch:
        """Stops any older job, and begins to clear what killed launches have left."""
        try:
            launch = self.lease.claim(self._stored_run_id)
        except OSError as error:
            raise preflight.refusal(self._run, error) from error
        folders = listing.scan(self._run, self.commit.names)
        leftovers = self.commit.leftovers(folders)
        self.lease.check()  # so they are not a newer launch's, which would have written its record first
        for leftover in leftovers:
            with self._tolerating(leftover):
                self._erase_later(self.commit.disarm(leftover))
        newest = max(listing.committed(folders), default=-1)
        for folder in folders:
            if (
                folder.state is State.OTHER
                and folder.step > newest
                and folder.location == self.commit.target(folder.step)
            ):
                logger.warning("Step %d will not be saved: %s", folder.step, commit.in_the_way(folder))
        return launch

    def _stored_run_id(self) -> str | None:
        """For a folder whose steps were copied without the record of their launches."""
        for folder in reversed(listing.committed(listing.scan(self._run, self.commit.names)).values()):
            if folder.ours:
                with contextlib.suppress(CheckpointError):
                    return read_manifest(folder.location).run_id
        return None

    def scan(self) -> list[StepFolder]:
        """The folders as they are now, without those that are on their way out."""
        going = self._janitor.pending()
        found = [
            folder for folder in listing.scan(self._run, self.commit.names) if folder.location not in going
        ]
        self._known = {folder.location.name: folder for folder in listing.committed(found).values()}
        return found

    def prepare(self, step: int, nbytes: int, progress: Progress) -> None:
        """Before a step is begun. It waits for deletions only if it needs their name or their space."""
        pending = self._janitor.pending()
        short = bool(pending) and (free := self._run.free_bytes()) is not None and free < 2 * nbytes
        if short or self.commit.target(step) in pending:
            self._janitor.wait(self._timeout, progress)

    def retain(self, saved: int, keep: Keep, info: Callable[[int], StepInfo]) -> dict[int, str]:
        """Lets go of the steps that `keep` does not name, and returns the names of those that are left."""
        going, names = {folder.name for folder in self._janitor.pending()}, set(self._run.children())
        present = names - going
        known = {name: folder for name, folder in self._known.items() if name in present}
        name = self.commit.names.of(saved)
        known[name] = StepFolder(saved, self._run / name, State.COMMITTED, ours=True)
        if unknown := {x for x in present - known.keys() if listing.number_in(x) is not None}:
            found = listing.scan(self._run, self.commit.names, skip=names - unknown)
            known |= {x.location.name: x for x in found if self._conventions.any_order or x.step < saved}
        steps = listing.committed(known.values())
        kept = keep([Candidate(x.step, x.ours, functools.partial(info, x.step)) for x in steps.values()])
        folders = {step: folder.location for step, folder in steps.items()}
        if (finite := last_finite.step_to_keep(folders, steps.keys() - set(kept))) is not None:
            kept = {*kept, finite}
        doomed = [
            x for x in steps.values() if x.ours and x.step not in kept and x.location not in self._spared
        ]
        gone = [folder for folder, free in zip(doomed, for_each(doomed, self._may_go), strict=True) if free]
        for folder in gone:
            with self._tolerating(folder.location):
                self.delete(folder.location)
                del steps[folder.step]
        if self._conventions.sets_others_aside:
            for folder in [x for x in steps.values() if not x.ours and x.step not in kept]:
                self._janitor.add(folder.location, functools.partial(self._set_other_aside, folder))
                del steps[folder.step]
        self._known = {folder.location.name: folder for folder in steps.values()}
        return {step: folder.location.name for step, folder in steps.items()}

    def _set_other_aside(self, folder: StepFolder, progress: Progress) -> None:
        if trash := self._conventions.trash:
            self._move_into(trash, folder.location, progress)
        else:
            moved = self.commit.set_aside(folder, "deleted", progress)
            logger.warning(
                "Step %d was not written by this package, so it was only moved to %s.", folder.step, moved
            )

    def _may_go(self, folder: StepFolder) -> bool:
        """By what the folder is now: someone may have replaced or protected it since we last looked."""
        if pins.is_pinned(folder.location):
            return False
        now = listing.examine(folder.location, folder.step)
        if now.ours and now.location.is_write_protected:
            logger.warning("%s is write-protected, so it is kept.", now.location)
            self._spared.add(now.location)
            return False
        return now.ours and now.state is State.COMMITTED

    def delete(self, step: Location) -> None:
        if trash := self._conventions.trash:
            self._janitor.add(step, functools.partial(self._move_into, trash, step))
        elif self.commit.retires_at_once:
            self.lease.check()
            self._erase_later(self.commit.retire(step))
        else:
            self._janitor.add(step, functools.partial(self._retire_and_erase, step))

    def _retire_and_erase(self, step: Location, progress: Progress) -> None:
        if not pins.is_pinned(step):  # while it waited for the janitor
            self.commit.erase(self.commit.retire(step), progress)

    def _move_into(self, trash: Location, step: Location, progress: Progress) -> None:
        name = f"{step.name}-{lease.new_id()}" if (trash / step.name).exists() else step.name
        self.commit.move(step, trash / name, progress)

    def _erase_later(self, leftover: Location) -> None:
        def erase(progress: Progress) -> None:
            # In place, the job that we superseded may have committed it after all.
            if leftover.parent != self._run or listing.is_unfinished(leftover, leftover.children()):
                self.commit.erase(leftover, progress)

        self._janitor.add(leftover, erase)

    def set_aside(self, step: int, name: str, reason: str, progress: Progress) -> Location:
        self.lease.check()
        self._known.pop(name, None)
        return self.commit.set_aside(listing.examine(self._run / name, step), reason, progress)

    def wait_for_deletions(self, progress: Progress | None = None, most: float = float("inf")) -> None:
        self._janitor.wait(self._timeout, progress, most)

    def close(self) -> None:
        self._janitor.stop()
        self.lease.release()

    @contextlib.contextmanager
    def _tolerating(self, folder: Location) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # someone else has removed it, or a superseded job has just committed it
            pass
        except OSError as error:
            logger.warning("%s could not be deleted, and stays for now: %s", folder, error)


def make_room(run: Location, names: StepNames, progress: Progress) -> bool:
    """For a disk that is too full to claim. Returns whether a killed save's leftovers were there to erase."""
    eraser = commit.ByMarker(run, "", names)
    leftovers, deadline = eraser.leftovers(listing.scan(run, names)), time.monotonic() + lease.EXPIRY_SECONDS
    while leftovers and (holder := lease.newest_launch(run)) and holder.is_alive:
        if time.monotonic() > deadline:  # they are a running job's
            return False
        time.sleep(0.5)
        progress.advance()
    for leftover in leftovers:
        eraser.erase(leftover, progress)
    return bool(leftovers)
