"""A launch's saves: what may be saved, the pause, and handing the draft to a tier's lane."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future

from ...runtime.concurrency import threads
from ...runtime.errors import StorageError, UsageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ..directory import pins
from ..directory.listing import name_steps
from ..format.manifest import Manifest
from ..run import SharedRun, Step, rewinding
from ..saving.draft import Contents, Draft, take_draft
from ..tiers import LocalTier, Offer, Tier
from .lane import Event, Lane
from .loop import Loop
from .reader import Setup


class Saver:
    """Owns the lanes, and the local tier if there is one.

    Attributes:
        missed: a step whose save to the run's folder a kill has cut off, until another has made up for it.
    """

    def __init__(
        self, channel: Channel, run: SharedRun, setup: Setup, loop: Loop, on_event: Callable[[Event], None]
    ) -> None:
        self._channel, self._run, self._setup, self._loop = channel, run, setup, loop
        self._options = options = setup.options
        self.local = LocalTier(channel, options, run) if options.enable_emergency_checkpoint else None
        self._lane = Lane(run, options, on_event)
        self._local_lane = Lane(self.local, options, on_event) if self.local else None
        self._last_local: int | None = None
        self._planned: dict[int, Step] = {}
        self._had: set[int] = set()
        """The run's steps as the last save began. Unlike the history, no other thread changes it."""
        self._due: int | None = None
        """What `missed` would be, were the last save to the run's folder cut off."""
        self.missed: int | None = None
        threads.keep_spare(16)

    @property
    def running(self) -> Future[None]:
        return self._lane.running

    @property
    def waited(self) -> float:
        return self._lane.waited

    def steps_ahead(self) -> dict[int, Step] | None:
        """Those that the last save will leave, until this process has waited for it."""
        return None if self._lane.step is None else self._planned or None

    def forget_plan(self) -> None:
        self._planned = {}

    def resumed(self, chosen: Offer, manifest: Manifest | None) -> None:
        self._last_local = chosen.step
        self.missed = self._run.history.missed_before(manifest) if chosen.key and manifest else None
        if self.local:
            self.local.complete = chosen if chosen.key else None
        if self.missed is not None and self._channel.is_leader:
            logger.warning(
                "The save of step %d to %s was cut off, so the next step is saved there.",
                self.missed,
                self._run.location,
            )

    def is_due_locally(self, step: int) -> bool:
        """A step that batches are skipped after goes to the run's folder only. Were a launch to resume it
        from here and save it there, that would be with the skip done."""
        is_there = step == self._last_local and self._loop.base in (None, step)
        due = self.local is not None and self.local.is_due(step) and not is_there
        return due and not self._run.history.skips.after(step)

    def save(self, contents: Contents, durably: bool) -> bool:
        """Saves to the local tier if that is due, and `durably` to the run's folder.

        Returns whether it did that.
        """
        called, step, phase = time.perf_counter(), contents.step, f"saving step {contents.step}"
        is_repeat, is_known = step == self._loop.current, step in self._had or step in self._run.history.steps
        if durably and (is_repeat or (is_known and self._setup.conventions.like_orbax)):
            self.relist(phase)  # its save may have failed, or someone may have removed it since
        if is_repeat and step in self._run.history.steps:
            durably = False
        elif self.is_due_locally(step):
            self._save_locally(contents, called, durably)
            called = time.perf_counter()
        if not durably:
            self.poll()
            return False
        with self._channel.preparing(phase):
            self._lane.finish()
            self._run.raise_if_superseded()
            self._require_newest(step)
        draft = self._draft(phase, contents, self._run)
        period, loose = self._options.checkpoint_keep_period, self._run.history.skips.for_step()
        if period and self.missed is not None and self.missed % period == 0 and step % period:
            loose[pins.FILE] = pins.TEXT  # it stands in for a step that was to be kept
        self._planned = self._run.planned(draft.manifest)
        self._had, self._due = {*self._run.history.steps, step}, self._first_unsaved(step)
        self._loop.current, self.missed = step, None
        self._lane.start(dataclasses.replace(draft, loose_files=loose), called)
        if not self._options.async_checkpointing:
            self._lane.finish()
        return True

    def _first_unsaved(self, step: int) -> int:
        return step if self.missed is None else self.missed

    def _save_locally(self, contents: Contents, called: float, also_durably: bool) -> None:
        self._finish_local()
        if not (self.local and self._local_lane) or self.local.is_given_up:
            return
        with self._channel.preparing(phase := f"saving step {contents.step} locally"):
            self._require_newest(contents.step)
        draft = self._draft(phase, contents, self.local)
        draft = draft.stamped(due_step=self._first_unsaved(contents.step) if also_durably else self._due)
        self.local.mirror.add_copies(self._channel, phase, draft.source)
        self._last_local = contents.step
        self._local_lane.start(draft, called)
        if not self._options.async_checkpointing:
            self._finish_local()

    def _draft(self, phase: str, contents: Contents, tier: Tier) -> Draft:
        """A save that is refused stops no other job, and sets no step aside."""
        chunk_bytes, run = tier.location.capabilities.chunk_bytes, self._run
        draft = take_draft(self._channel, phase, contents, self._options, chunk_bytes, tier.writers)
        if tier is self.local and (unfit := list(draft.items.self_saving)):
            raise UsageError(f"The item {unfit[0]} writes its own files, which the local tier cannot hold.")
        if self._loop.base is not None or not run.history.is_growing(run.branch):
            self._branch_off(draft.manifest)
        return run.stamp(draft, resumed_from=self._loop.resumed_from, config=self._setup.config)

    def _branch_off(self, new: Manifest) -> None:
        """The first save since a restore, or since the newest step was taken out."""
        run, loop, channel = self._run, self._loop, self._channel
        self.wait()
        if not loop.knows_the_run:
            self._require_no_other_run(new)
        run.claim(channel)
        self._require_newest(new.step)
        if (base := loop.base) is None:
            base = new.step - 1 if run.branch else -1
        elif base < run.history.newest:
            moved = run.change(
                channel,
                f"going back to step {base}",
                lambda launch, progress: list(rewinding.go_back(launch, base, None, None, progress)),
            )
            if channel.is_leader:
                logger.warning(
                    "This program goes on from step %d, so %s went to set_aside/.", base, name_steps(moved)
                )
        run.begin_branch(base)
        loop.base, loop.knows_the_run, self._due, self._last_local = None, True, None, None

    def _require_no_other_run(self, new: Manifest) -> None:
        offers = self.local.offers(self._channel) if self.local else []
        if offers and new.step <= offers[-1].step and not self._setup.conventions.like_orbax:
            raise UsageError(
                f"Step {new.step} cannot be saved: the local tier already goes up to step {offers[-1].step}. "
                "Restore first, or use another folder."
            )
        self._run.require_related(self._channel, new, self._loop.first_step or 0)

    def _require_newest(self, step: int) -> None:
        base, running = self._loop.base, self._lane.step
        steps = {x for x in self._run.history.steps if base is None or x <= base}
        steps |= set() if running is None else {running}
        if self._setup.conventions.like_orbax and step not in steps:
            return
        if (newest := max(steps, default=-1)) >= step:
            raise UsageError(
                f"Step {step} cannot be saved: {self._run.location} already goes up to step {newest}. "
                "Restore that step first, or set the later ones aside with `python -m MaxText.ckpt rewind`, "
                "or use another folder."
            )

    def relist(self, phase: str) -> None:
        """Waits for the running saves, and takes in what others have done to the folder."""
        with self._channel.preparing(phase):
            self.wait()
        self._run.look(self._channel)

    def poll(self) -> None:
        """Raises what the background has found, without waiting."""
        self._lane.poll()
        self._run.raise_if_superseded()

    def wait(self) -> None:
        """Waits for both tiers, whatever becomes of either."""
        try:
            self._finish_local()
        finally:
            self._lane.finish()

    def settle(self) -> None:
        """As `wait`, for any thread. It raises nothing."""
        for lane in filter(None, (self._local_lane, self._lane)):
            lane.settle()

    def _finish_local(self) -> None:
        if self.local and self._local_lane:
            try:
                with self.local.tolerating_stall():
                    self._local_lane.finish()
            except StorageError as error:
                logger.warning("A local save was skipped. %s", error)
