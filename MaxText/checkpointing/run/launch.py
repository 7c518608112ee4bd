"""The only thing that changes a run. It lives on one process: a job's process 0, or that of `rewind`.

Every change keeps one order: the history is stored, the lease is checked, and only then does a step stop
counting. The lease is checked once more before the step is erased. So no reader believes in a step that is
being erased, and a launch that was superseded deletes none.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Collection, Iterator

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import SupersededError, UsageError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import commit, listing, pins, space
from ..directory.janitor import Janitor
from ..directory.listing import State, StepFolder
from . import last_finite, preflight, pruning, requests
from .conventions import Conventions
from .history import History
from .launches import lease, sealed, skips, status
from .retention import Keep
from .view import View

_RECHECKED = 4  # spared folders at each save, so that its cost does not grow with their number


class Launch:
    """Creating it tries the storage, in a scratch folder. Nothing of the run changes before `claim`."""

    def __init__(self, run: Location, conventions: Conventions, hold: lease.Lease, timeout: float) -> None:
        self.run, self._conventions, self._timeout = run, conventions, timeout
        self.lease, self.history = hold, History()
        self._stored, self._storing = History(), threading.Lock()
        self._spared: list[Location] = []
        """Folders that retention had to keep, such as pinned ones. They are looked at again in this order."""
        self._janitor = Janitor(self.lease.check)
        try:
            (self.lease.scratch / preflight.TOKEN).write_bytes(self.lease.launch_id.encode())
            (self.lease.scratch / "storage").check_for_run()
            self.renames_folders = (self.lease.scratch / "rename").renames_folders()
        except OSError as error:
            self.close()
            raise preflight.refusal(run, error) from error
        self.commit = commit.strategy(self.renames_folders)(run, self.lease.launch_id, conventions.names)

    def claim(self, progress: Progress) -> str:
        """Stops any older job, and begins to clear what killed launches have left. Returns the run's id."""
        try:
            last = (records := self.lease.check()).newest()
            before = status.carried(records, last, self.lease.ledger.began)
            self.lease.claim(run_id := last.run_id if last else self._stored_run_id(), before)
            view = View(self.run, self._conventions)  # after the claim, so no older job adds to it unseen
            leftovers = self.commit.leftovers(view.folders)
            self.history = view.history
            self.store()
            self.lease.clear_earlier(self.lease.check())  # so the leftovers are not a newer launch's
            if self.history.skips.ranges and skips.FILE not in view.records.names:  # a copied step's
                (view.records.folder / skips.FILE).write_bytes(self.history.skips.encode())
        except OSError as error:
            raise preflight.refusal(self.run, error) from error
        for leftover in leftovers:
            with self._tolerating(leftover):
                self._erase_later(self.commit.disarm(leftover))
        self._clear_marks(view, progress)
        for x in view.folders:
            if (
                x.state is State.OTHER
                and x.step > self.history.newest
                and x.location == self.commit.target(x.step)
            ):
                logger.warning("Step %d will not be saved: %s", x.step, commit.in_the_way(x))
        return run_id

    def _stored_run_id(self) -> str:
        """For a folder whose steps were copied without the record of their launches."""
        steps = View(self.run, self._conventions).history.steps.values()
        authors = [step.info.author for step in steps if step.ours and step.info.author]
        return authors[-1].partition(".")[0] if authors else commit.new_id()

    def look(self, progress: Progress) -> View:
        """Takes in what others have done to the folder."""
        own, going = self.history if self.lease.record else None, [x.name for x in self._janitor.pending()]
        view = View(self.run, self._conventions, own, going)
        progress.advance()  # if this has stalled and was given up, the job has gone on, and the view is stale
        self.history = view.history.in_order(list(own.steps) if own and self._conventions.like_orbax else ())
        if own:
            self._clear_marks(view, progress)
        return view

    def _clear_marks(self, view: View, progress: Progress) -> None:
        for folder in view.damaged:
            self.history = self.history.releasing([folder.step])
            self._record_removal()
            moved = self.commit.set_aside(folder, "damaged", progress)
            self.lease.ledger.damaged += 1
            logger.warning("The damaged step %d was set aside as %s.", folder.step, moved)
            self._separate_newest(progress)
        for note in requests.notes(view.records, "damaged") if self._conventions.like_orbax else ():
            (view.records.folder / note[0]).remove_file()

    def store(self) -> None:
        """Writes the history, if it has changed. Any thread may call this."""
        with self._storing:
            if (history := self.history) is not self._stored:
                self.lease.history_file.write_bytes(sealed.encode("history", history.encode()))
                self._stored = history

    def _record_removal(self) -> None:
        """Precedes the removal of the steps that the history no longer has."""
        self.store()
        self.lease.check()

    # Saving

    def prepare(self, step: int, nbytes: int, progress: Progress) -> None:
        """Before a step is begun. It waits for deletions only if it needs their name or their space."""
        self.store()
        pending = self._janitor.pending()
        short = bool(pending) and (free := self.run.free_bytes()) is not None and free < 2 * nbytes
        if short or self.commit.target(step) in pending:
            self.wait_for_deletions(progress)

    def retain(self, saved: int, keep: Keep | None, progress: Progress) -> None:
        """After a commit: lets go of the steps that `keep` does not name, but for those that must stay."""
        known = self.history.steps
        view = self.look(progress)
        if not self._conventions.like_orbax:  # a later step can only be a superseded job's, or a person's
            self.history = self.history.hiding(
                [x for x in self.history.steps if x > saved and x not in known]
            )
        folders = {number: self.run / step.name for number, step in self.history.steps.items()}
        going = folders.keys() - set(keep(self.history.steps)) if keep else set()
        going -= {last_finite.step_to_keep(folders, going)}
        del self._spared[:_RECHECKED]
        unwanted = sorted(step for step in going if folders[step] not in self._spared)
        free = for_each(unwanted, lambda step: self._may_go(folders[step]), progress)
        gone = list(itertools.compress(unwanted, free))
        self.history = self.history.releasing(gone)
        self._record_removal()
        for_each([folders[step] for step in gone], lambda step: self._expire(step, progress))
        view.records.folder.remove_files(view.scored)
        if keep and listing.SET_ASIDE in view.names:
            self._bound_set_aside(saved)

    def _may_go(self, step: Location) -> bool:
        """By what the folder is now: someone may have replaced or protected it since we last looked."""
        if pins.is_pinned(step):
            self._spared.append(step)
            return False
        now = listing.examine(step, 0, was_committed=True)
        if now.state is not State.COMMITTED or not (now.ours or self._conventions.like_orbax):
            return False
        if not step.is_link and step.is_write_protected:
            _warn_of_protection(step)
            self._spared.append(step)
            return False
        return True

    def _bound_set_aside(self, saved: int) -> None:
        """Of the steps that the run has saved past, only the one that was set aside last stays."""
        passed = [x for x in listing.set_aside_in(self.run) if x.step <= saved]
        for folder in sorted(passed, key=lambda x: (x.location.name.split(".")[2][:15], x.step))[:-1]:
            if folder.location in self._spared:
                continue
            if pruning.reason_to_keep(folder):
                self._spared.append(folder.location)
            else:
                self._janitor.add(folder.location, functools.partial(pruning.erase, folder.location))

    # Taking steps out

    def delete(self, step: int, progress: Progress) -> None:
        if pins.is_pinned(folder := self.run / self.history.steps[step].name):
            raise UsageError(f"{folder} is pinned. `maxtext-ckpt pin RUN {step} --undo` releases it.")
        if not (self.history.steps[step].ours or self._conventions.like_orbax):
            moved = self.set_aside(step, "deleted", progress)
            logger.warning(
                "Step %d was not written by this package, so it was only moved to %s.", step, moved
            )
            return
        self.history = self.history.without(step)
        self._record_removal()
        self._delete(folder)
        self.wait_for_deletions(progress)
        self._separate_newest(progress)

    def _expire(self, step: Location, progress: Progress) -> None:
        with self._tolerating(step):
            if not pins.is_pinned(step):  # once more, since storing the history may have taken long
                progress.advance()
                self._delete(step, may_wait=True)

    def _delete(self, step: Location, may_wait: bool = False) -> None:
        if trash := self._conventions.trash:
            name = f"{step.name}-{commit.new_id()}" if (trash / step.name).exists() else step.name
            self._janitor.add(step, functools.partial(self._move_to_trash, step, trash / name))
        elif step.is_link or (step.capabilities.file_system and step.is_file()):
            step.remove_file()
        elif may_wait and not self.commit.retires_at_once:
            self._janitor.add(step, functools.partial(self._retire_and_erase, step))
        else:
            self._erase_later(self._confirmed(self.commit.retire(step), step))

    def _move_to_trash(self, step: Location, target: Location, progress: Progress) -> None:
        self.commit.move(step, target, progress)
        self._confirmed(target, step)

    def _retire_and_erase(self, step: Location, progress: Progress) -> None:
        if not pins.is_pinned(step):
            self.commit.erase(self._confirmed(self.commit.retire(step), step), progress)

    def _confirmed(self, moved: Location, step: Location) -> Location:
        """The job may have been suspended since it last checked, and the run rewound to this very step."""
        try:
            self.lease.check()
        except SupersededError:
            with contextlib.suppress(FileNotFoundError):  # the newer launch has cleared it away
                self.commit.put_back(moved, step)
            raise
        return moved

    def _erase_later(self, leftover: Location) -> None:
        def erase(progress: Progress) -> None:
            # In place, the job that we superseded may have committed it after all.
            if leftover.parent != self.run or listing.is_unfinished(leftover, leftover.entries()):
                self.commit.erase(leftover, progress)

        self._janitor.add(leftover, erase)

    def set_aside(self, step: int, reason: str, progress: Progress) -> Location:
        """Moves a step out of the run's sight, and returns where it went."""
        folder, self.history = self._folder(step), self.history.without(step)
        self._record_removal()
        moved = self.commit.set_aside(folder, reason, progress)
        self.lease.ledger.damaged += reason == "damaged"
        self._separate_newest(progress)
        return moved

    def cut_at(self, step: int, later: Collection[StepFolder], progress: Progress) -> dict[int, Location]:
        """Sets aside the `later` steps, the oldest first: until the last has gone, the run is at that."""
        self.history = self.history.cut_at(step).hiding([folder.step for folder in later])
        moved, reason = {}, "rewound" if self.history.steps else listing.OVERTAKEN
        for folder in sorted(later):
            self._record_removal()
            moved[folder.step] = self.commit.set_aside(folder, reason, progress)
        self._record_removal()
        self._separate_newest(progress)
        return moved

    def set_skips(self, skipped: skips.Skips) -> None:
        def copy_into(step: Location) -> None:
            with contextlib.suppress(PermissionError):
                (step / skips.IN_STEP).write_bytes(skipped.encode())

        self.history = dataclasses.replace(self.history, skips=skipped)
        self._record_removal()
        (self.run / lease.FOLDER / skips.FILE).write_bytes(skipped.encode())
        for_each([self.run / step.name for step in self.history.steps.values() if step.ours], copy_into)

    def _folder(self, step: int) -> StepFolder:
        found = self.history.steps[step]
        return StepFolder(step, self.run / found.name, State.COMMITTED, found.ours)

    def _separate_newest(self, progress: Progress) -> None:
        """With reuse, the two steps that are now the newest may share a file, whose rot would spoil both."""
        if len(newest := sorted(self.history.steps)[-2:]) == 2 and self.history.steps[newest[1]].ours:
            try:
                space.unshare(self._folder(newest[0]).location, self._folder(newest[1]).location, progress)
            except OSError as error:
                logger.warning("Steps %d and %d still share files: %s", *newest, error)

    def hold(self, steps: Collection[int]) -> None:
        self.lease.check()
        pins.hold({number: self.run / step.name for number, step in self.history.steps.items()}, steps)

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


@functools.cache
def _warn_of_protection(step: Location) -> None:
    logger.warning("%s is write-protected, so it is kept.", step)
