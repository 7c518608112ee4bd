"""Finding the newest step that can be restored, in either tier. It changes nothing."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

from ...runtime.errors import DamageError, StorageError, listing
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory.finding import open_folder
from ..directory.listing import require_among
from ..format.checkpoint import Checkpoint
from ..options import Options
from ..restoring.step_reader import Request, Restored, restore
from ..run import History, view
from ..tiers import LocalTier, Offer

_SETTLE_SECONDS = 5.0


@dataclasses.dataclass
class Resume:
    """One restore by a manager.

    Attributes:
        look: lists the run anew, and gives all processes the same history.
        chosen: the step that was restored.
        damaged: why each newer step in the run's folder was not.
    """

    channel: Channel
    run: Location
    look: Callable[[], History]
    request: Request
    options: Options
    local: LocalTier | None = None
    history: History = dataclasses.field(default_factory=History)
    chosen: Offer | None = None
    damaged: dict[int, str] = dataclasses.field(default_factory=dict)
    _useless: set[Offer] = dataclasses.field(default_factory=set)

    def exactly(self, step: int) -> Restored:
        self.history = self.look()
        if step not in self.history.steps and self.local:
            for offer in self.local.offers(self.channel):
                if offer.step == step and (restored := self._try_local(self.local, offer)):
                    return restored
        require_among(step, self.history.steps, self.run)
        try:
            return self._restore(step)
        except DamageError as error:
            if self._has_gone(step):
                raise StorageError(
                    f"Step {step} in {self.run} was deleted while it was being read."
                ) from error
            raise DamageError(f"Step {step} in {self.run} is damaged: {error}") from error

    def newest(self) -> Restored | None:
        while offer := self.best_offer():
            for purged in set(view.purged_above(self.run, self.history, offer.step)) - self.damaged.keys():
                self._note_damage(purged, "it holds no files; a cleaner may have purged them")
            if (
                restored := self._try_local(self.local, offer)
                if self.local and offer.key
                else self._try(offer)
            ):
                return restored
            self.channel.settle(_SETTLE_SECONDS)  # or its readers' memory would add to the next attempt's
        if self.damaged:
            reasons = listing([f"step {step}: {reason}" for step, reason in self.damaged.items()])
            raise DamageError(
                f"Every step in {self.run} is damaged:{reasons}\nNothing was changed. To start afresh, move "
                "them away or use another folder."
            )
        self.channel.lead(f"listing {self.run}", lambda _: view.require_nothing_saved(self.run))
        return None

    def best_offer(self, history: History | None = None) -> Offer | None:
        """The newest that has not failed. Of two with one number, the local one is nearer."""
        self.history = history or self.look()
        offers = {Offer(step) for step in self.history.steps if step not in self.damaged}
        local = self.local.offers(self.channel) if self.local else ()
        return max(offers.union(local) - self._useless, default=None)

    def _restore(self, step: int) -> Restored:
        source = functools.partial(open_step, self.run, self.history, step)
        restored = restore(self.channel, source, self.request, self.options, f"step {step}")
        self.chosen = Offer(step)
        return restored

    def _try(self, offer: Offer) -> Restored | None:
        try:
            return self._restore(offer.step)
        except DamageError as error:
            if not self._has_gone(offer.step):
                self._note_damage(offer.step, str(error))
            return None

    def _has_gone(self, step: int) -> bool:
        """Another job's retention or rewind may have taken it, and may have saved its number again."""
        now = self.look().steps.get(step)
        return now is None or now.info.author not in (None, self.history.steps[step].info.author)

    def _note_damage(self, step: int, reason: str) -> None:
        message = f"Step {step} in {self.run} is damaged: {reason}"
        if not self.options.checkpoint_fallback:
            raise DamageError(f"{message}\nWith checkpoint_fallback=true, an older step would be tried.")
        self.warn(message)
        self.damaged[step] = reason

    def newest_local(self) -> Checkpoint | None:
        while (offer := self.best_offer()) and self.local and offer.step > self.history.newest:
            if gathered := self._gather(self.local, offer):
                return gathered
        return None

    def _gather(self, local: LocalTier, offer: Offer) -> Checkpoint | None:
        with self._giving_up(offer), local.tolerating_stall():
            gathered = local.open(self.channel, offer, self.request)
            if objection := self.history.objection_to(gathered.manifest):
                raise DamageError(objection)
            return gathered
        self._useless.add(offer)
        return None

    def _try_local(self, local: LocalTier, offer: Offer) -> Restored | None:
        if gathered := self._gather(local, offer):
            with self._giving_up(offer):
                name = f"the local step {offer.step}"
                restored = restore(self.channel, lambda: gathered, self.request, self.options, name)
                self.chosen = offer
                return restored
        return None

    @contextlib.contextmanager
    def _giving_up(self, offer: Offer) -> Iterator[None]:
        try:
            yield
        except (DamageError, StorageError) as error:
            self.warn(f"The local step {offer.step} cannot be used, so falling back to an older one: {error}")
            self._useless.add(offer)

    def warn(self, message: str) -> None:
        if self.channel.is_leader:
            logger.warning("%s", message)


def open_step(run: Location, history: History, step: int) -> Checkpoint:
    source = open_folder(run / history.steps[step].name)
    if source.step != step:
        raise DamageError(f"its manifest is that of step {source.step}")
    return source
