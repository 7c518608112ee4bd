"""A run as the processes of a job share it: process 0's `Launch` changes it, and all have the same `History`.

It is also the tier that outlives the hosts.
"""

import contextlib
import itertools
import platform
from collections.abc import Callable
from typing import Any, Literal

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import StallError, StorageError, UsageError, WriteRefusedError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import commit, pins
from ..directory.finding import open_folder
from ..directory.step_info import StepInfo
from ..format.manifest import Manifest
from ..options import Options
from ..saving.draft import Draft
from ..saving.reuse import Donors
from ..saving.step_writer import Hooks, write_step
from ..tiers import Offer, Tier, branch_prefix
from . import preflight, pruning, retention
from .conventions import Conventions
from .history import History, Step
from .launch import Launch
from .launches import lease
from .launches.ledger import Ledger


class SharedRun(Tier):
    """All processes make the same calls. Creating it proves the folder with a tiny save.

    It claims the folder at once if no job can be running there, and otherwise leaves that to `claim`, so that
    a launch which does not fit stops nobody.

    Attributes:
        launch: process 0's; None on the others.
    """

    event: Literal["save"] = "save"
    writers = None

    def __init__(
        self,
        channel: Channel,
        location: Location,
        options: Options,
        conventions: Conventions,
        ticket: str | None,
        ledger: Ledger,
    ) -> None:
        """`ticket` is the one that process 0 drew when it opened the run, if that was earlier.

        Its `ledger` is stored with the lease.
        """
        self.location, self._options, self._conventions = location, options, conventions
        self.keep = conventions.keep or retention.by_flags(options)
        self.launch: Launch | None = None
        self.history, self._ledger = History(), ledger
        self.run_id = self.branch = ""
        self._branches = self._saved_last = 0
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            try:
                self._start(channel, ticket)
            except WriteRefusedError as error:
                self.close()
                self._start_with_more_room(channel, ticket, error)
            failure.pop_all()

    def _start_with_more_room(self, channel: Channel, ticket: str | None, error: Exception) -> None:
        if channel.lead(f"making room in {self.location}", lambda p: pruning.make_room(self.location, p)):
            with contextlib.suppress(WriteRefusedError):
                return self._start(channel, None)
        raise UsageError(str(error)) from error

    def _start(self, channel: Channel, ticket: str | None) -> None:
        def open_run(progress: Progress) -> tuple[str, bool, bool]:
            try:
                records = lease.Records(self.location)
            except OSError as error:
                raise preflight.refusal(self.location, error) from error
            drawn, holder = ticket or records.draw(), records.newest()
            hold = lease.Lease(self.location, drawn, self._ledger)
            self.launch = Launch(self.location, self._conventions, hold, channel.timeout)
            return drawn, self.launch.renames_folders, not holder or holder.ended

        self.ticket, renames_folders, is_free = channel.lead(f"opening {self.location}", open_run)
        self.launch_id, scratch = lease.launch_id(self.ticket), lease.scratch(self.location, self.ticket)
        strategy = commit.strategy(renames_folders)
        self._commit = strategy(self.location, self.launch_id, self._conventions.names)
        channel.run("naming the hosts", lambda _: platform.node(), self._ledger.joined)
        preflight.check_shared(channel, self.location, scratch / preflight.TOKEN, self.launch_id)
        preflight.rehearse(channel, strategy(scratch, self.launch_id), self._options)
        self.claim(channel) if is_free else self.look(channel)

    def change(self, channel: Channel, phase: str, action: Callable[[Launch, Progress], Any]) -> Any:
        """Has process 0 do something, and gives all its result and the history that it leaves."""

        def lead(progress: Progress) -> list[Any]:
            assert self.launch
            return [action(self.launch, progress), self.launch.history.encode()]

        result, history = channel.lead(phase, lead)
        self.history = History.decode(history)
        return result

    def look(self, channel: Channel) -> History:
        self.change(channel, f"listing {self.location}", lambda launch, progress: bool(launch.look(progress)))
        return self.history

    def claim(self, channel: Channel) -> None:
        """Takes the folder over from any older job."""
        if not self.run_id:
            self.run_id = self.change(
                channel, f"claiming {self.location}", lambda launch, progress: launch.claim(progress)
            )

    def begin_branch(self, base: int) -> None:
        """While no save is running. The next one stores it, before it writes."""
        self._branches += 1
        self.branch = f"{branch_prefix(self.location)}{self.launch_id}{self._branches:x}"
        self._apply(lambda history: history.branching(self.branch, base))

    def stamp(self, draft: Draft, **origin: Any) -> Draft:
        """Ties a draft to this launch, and to the newest step."""
        history = self.history
        newest = history.steps.get(history.newest)
        return draft.stamped(
            run_id=self.run_id,
            launch_id=self.launch_id,
            branch=self.branch,
            previous_step=newest and history.newest,
            previous_identity=newest and newest.info.author,
            layout="orbax" if self._conventions.like_orbax else "native",
            **origin,
        )

    def require_related(self, channel: Channel, new: Manifest, first_step: int) -> None:
        """For a program that has restored nothing: its retention must not delete another run's steps."""
        steps, like_orbax = self.history.steps, self._conventions.like_orbax
        if not (
            self.keep
            and (newest := max((x for x in steps if steps[x].ours or like_orbax), default=None)) is not None
        ):
            return

        def holds_another_tree(progress: Progress) -> bool:
            with contextlib.suppress(UsageError):
                stored = open_folder(self.location / steps[newest].name)
                trees = [stored.tree(name).values() for name in stored.trees]
                theirs, ours = (
                    {(x.label, x.shape) for x in each if x.has_chunks}
                    for each in (itertools.chain(*trees), new.leaves)
                )
                return not (theirs <= ours or ours <= theirs)
            return False

        if channel.lead(f"looking at step {newest}", holds_another_tree):
            reason = "it holds another tree"
        elif first_step <= newest and not like_orbax:  # Orbax programs offer steps that they have saved
            reason = f"this program began at step {first_step}"
        else:
            return
        raise UsageError(
            f"Step {new.step} cannot be saved: {self.location} has step {newest} of another run ({reason}), "
            "which retention would delete. Restore that step first, or use another folder."
        )

    def sort_steps(self) -> None:
        """While no save is running. As in Orbax, a reload ends the order in which they were saved."""
        self._apply(History.in_order)

    def _apply(self, event: Callable[[History], History]) -> None:
        """For what all processes know without being told."""
        self.history = event(self.history)
        if self.launch:
            self.launch.history = event(self.launch.history)

    def planned(self, new: Manifest) -> dict[int, Step]:
        """The steps that retention will leave once this one is committed, with no regard to pins."""
        steps = self.history.with_step(new.step, self._described(new)).steps
        kept = set(self.keep(steps)) if self.keep else steps.keys()
        return {number: step for number, step in steps.items() if number in kept}

    def _described(self, new: Manifest) -> Step:
        return Step(self._conventions.names.of(new.step), True, StepInfo.of(new))

    def check_space(self, channel: Channel, step_bytes: int) -> None:
        def check(launch: Launch, progress: Progress) -> None:
            have, free = len(launch.history.steps), self.location.free_bytes()
            if free is not None and free < preflight.room_needed(step_bytes, have, self._options)[1]:
                launch.wait_for_deletions(progress)
            preflight.check_space(self.location, step_bytes, have, self._options)

        self.change(channel, "checking the free space", check)

    def holds(self, local: Offer) -> bool:
        return self.history.holds(local.key, local.step)

    # As a tier

    def is_due(self, step: int) -> bool:
        period = self._options.checkpoint_period
        return self._options.save_checkpoint_on_start if step == 0 else period > 0 and step % period == 0

    def staging(self, step: int) -> Location:
        return self._commit.staging(step)

    def write(self, channel: Channel, draft: Draft) -> bool:
        new = draft.manifest

        def prepare(progress: Progress) -> None:
            assert self.launch
            self.launch.prepare(new.step, sum(leaf.nbytes for leaf in new.leaves), progress)

        donors = self._donors(channel, new) if self._options.checkpoint_reuse_unchanged else None
        hooks = Hooks(
            self.check_lease, prepare, donors, self._ledger.written, folder_mode=self._conventions.folder_mode
        )
        write_step(channel, self._commit, draft, self._options, hooks)
        self._saved_last = new.step
        self._apply(lambda history: history.with_step(new.step, self._described(new)))
        return True

    def _donors(self, channel: Channel, new: Manifest) -> Donors:
        """The fallback is the newest step that retention will leave, and the source is the newest other one.
        So a run that keeps two steps or more has two lines of descent, which share no file."""

        def choose(progress: Progress) -> list[str | None]:
            names = {number: step.name for number, step in self.history.steps.items()}
            staying = names.keys() & self.planned(new).keys()
            if (newest := self.history.newest) in names.keys() - staying:
                staying |= {newest} if pins.is_pinned(self.location / names[newest]) else set()
            fallback = max(staying, default=-1)
            return [names.get(max(names.keys() - {fallback}, default=-1)), names.get(fallback)]

        chosen = channel.lead(f"saving step {new.step}", choose)
        return Donors(*(self.location / name if name else None for name in chosen))

    def tidy(self, channel: Channel) -> None:
        try:
            self.change(
                channel, "deleting old steps", lambda launch, p: launch.retain(self._saved_last, self.keep, p)
            )
        except (StorageError, StallError) as error:
            logger.warning("%s The next save will try again.", error)

    # These do nothing on any process but 0.

    def check_lease(self) -> None:
        if self.launch:
            self.launch.lease.check()

    def store_history(self) -> None:
        if self.launch:
            self.launch.store()

    def raise_if_superseded(self) -> None:
        """By what the background has seen, without I/O."""
        if self.launch:
            self.launch.lease.raise_if_lost()

    def wait_for_deletions(self, most: float) -> None:
        if self.launch:
            self.launch.wait_for_deletions(most=most)

    def close(self) -> None:
        if self.launch:
            self.launch.close()
