"""A launch's saves: what may be saved, the pause, and handing the draft to a tier's lane."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ...runtime.concurrency import threads
from ...runtime.errors import StallError, StorageError, UsageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ..format.manifest import Manifest
from ..options import Options
from ..restoring.step_reader import Restored
from ..saving.draft import Contents, Draft, take_draft
from ..tiers.conventions import Conventions
from ..tiers.durable import DurableTier
from ..tiers.local import LocalTier
from ..tiers.tier import Offer, Tier
from .lane import Event, Lane


class Saver:
    """Owns the lanes, and the local tier, which it gives up if that hangs."""

    def __init__(
        self,
        channel: Channel,
        durable: DurableTier,
        options: Options,
        conventions: Conventions,
        config: Any,
        on_event: Callable[[Event], None],
    ) -> None:
        self._channel, self._durable, self._options = channel, durable, options
        self._conventions, self._config = conventions, config
        self.local = LocalTier(channel, options, durable) if options.enable_emergency_checkpoint else None
        self._durable_lane = Lane(durable, options, on_event)
        self._local_lane = Lane(self.local, options, on_event) if self.local else None
        self._has_looked = False
        self._resumed_from: int | None = None
        self._at_hand: int | None = None  # the step that the caller is known to have: restored, or saved last
        self._last_local: int | None = None
        self._built_on(None)
        threads.keep_spare(16)

    @property
    def running(self) -> Future[None] | None:
        return self._durable_lane.running

    def resumed(self, restored: Restored | None, local_step: Offer | None) -> None:
        self._has_looked = True
        if restored:
            self._resumed_from = self._at_hand = self._last_local = restored.step
            self._built_on(restored.manifest)
        if self.local:
            self.local.complete = local_step

    def _built_on(self, manifest: Manifest | None) -> None:
        """Once this launch saves, only the older local steps that it built on stay valid."""
        if self._options.enable_emergency_checkpoint:
            earlier: dict[str, int | None] = {manifest.launch_id: manifest.step} if manifest else {}
            self._durable.lineage = earlier | {self._durable.launch_id: None}

    def is_due_locally(self, step: int) -> bool:
        """A step that batches are skipped after goes to the run's folder only. Were a launch to resume it
        from here and save it there, that would be with the skip done."""
        due = self.local is not None and self.local.is_due(step) and step != self._last_local
        return due and not self._durable.skips.after(step)

    def save(self, contents: Contents, durably: bool) -> bool:
        """Saves to the local tier if that is due, and `durably` to the run's folder.

        Returns whether it did that.
        """
        called, step = time.perf_counter(), contents.step
        if not (durably or self.is_due_locally(step)):
            self.poll()
            return False
        if self._conventions.any_order and step in self._durable.steps:  # unless someone has removed it since
            self.relist()
        self._admit(step)
        if self.is_due_locally(step):
            self._save_locally(contents, called)
            called = time.perf_counter()
        if not durably:
            self.poll()
            return False
        with self._channel.preparing(phase := f"saving step {step}"):
            self._durable_lane.finish()
            self._durable.raise_if_superseded()
            if step == self._at_hand and step in self._durable.steps:
                return False
            self._require_newest(step)
        draft = self._draft(phase, contents, self._durable)
        self._at_hand = step
        self._durable_lane.start(draft, called)
        if not self._options.async_checkpointing:
            self._durable_lane.finish()
        return True

    def relist(self) -> None:
        with self._channel.preparing(f"listing {self._durable.location}"):
            self.wait()
        self._durable.offers(self._channel)

    def _admit(self, step: int) -> None:
        """A save that is refused must not stop another job, or void its local steps."""
        if not self._durable.is_claimed:
            self._require_newest(step)
        if not self._has_looked and self.local:
            with self.tolerating_local_stall():
                newest = max((offer.step for offer in self.local.offers(self._channel)), default=-1)
                if step <= newest and not self._conventions.any_order:
                    raise UsageError(
                        f"Step {step} cannot be saved: the local tier already goes up to step {newest}. "
                        "Restore first, or use another folder."
                    )
        self._has_looked = True
        self._durable.claim(self._channel)

    def _require_newest(self, step: int) -> None:
        running = self._durable_lane.step
        steps = {*self._durable.steps, *(() if running is None else [running])}
        if self._conventions.any_order and step not in steps:
            return
        if (newest := max(steps, default=-1)) >= step and not step == newest == self._at_hand:
            raise UsageError(
                f"Step {step} cannot be saved: {self._durable.location} already goes up to step {newest}. "
                "Restore that step first, or set the later ones aside with `python -m MaxText.ckpt rewind`, "
                "or use another folder."
            )

    def _save_locally(self, contents: Contents, called: float) -> None:
        self._finish_local()
        if not (self.local and self._local_lane):
            return
        with self._channel.preparing(phase := f"saving step {contents.step} locally"):
            self._require_newest(contents.step)
        draft = self._draft(phase, contents, self.local)
        if unfit := list(draft.items.self_saving):
            raise UsageError(f"The item {unfit[0]} writes its own files, which the local tier cannot hold.")
        self.local.mirror.add_copies(self._channel, phase, draft.snapshot)
        self._last_local = contents.step
        self._local_lane.start(draft, called)
        if not self._options.async_checkpointing:
            self._finish_local()

    def poll(self) -> None:
        """Raises what the background has found, without waiting."""
        self._durable_lane.poll()
        self._durable.raise_if_superseded()

    def wait(self) -> None:
        """Waits for both tiers, whatever becomes of either."""
        try:
            self._finish_local()
        finally:
            self._durable_lane.finish()

    def settle(self) -> None:
        """As `wait`, for any thread. It raises nothing."""
        for lane in filter(None, (self._local_lane, self._durable_lane)):
            lane.settle()

    @contextlib.contextmanager
    def tolerating_local_stall(self) -> Iterator[None]:
        """A local disk that hangs costs the tier, not the job. One that merely fails is tried again."""
        try:
            yield
        except StallError as error:
            logger.warning("%s This launch goes on without the local tier.", error)
            self.local = None

    def _finish_local(self) -> None:
        try:
            with self.tolerating_local_stall():
                if self._local_lane:
                    self._local_lane.finish()
        except StorageError as error:
            logger.warning("A local save was skipped. %s", error)

    def _draft(self, phase: str, contents: Contents, tier: Tier) -> Draft:
        previous_step, previous_identity = self._durable.newest
        return take_draft(
            self._channel,
            phase,
            contents,
            self._options,
            tier.location.capabilities.chunk_bytes,
            tier.writers,
            run_id=self._durable.run_id,
            launch_id=self._durable.launch_id,
            resumed_from=self._resumed_from,
            previous_step=previous_step,
            previous_identity=previous_identity,
            config=self._config,
            layout=self._conventions.layout,
        )
