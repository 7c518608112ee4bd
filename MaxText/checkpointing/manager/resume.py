"""Finding the newest step that can be restored, in either tier."""

from ...runtime.errors import DamageError, StorageError, UsageError, listing
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ..directory.listing import name_steps
from ..options import Options
from ..restoring.step_reader import Request, Restored, restore
from ..tiers.durable import DurableSteps, DurableTier
from ..tiers.tier import Offer, Source
from .background import Saver

_SETTLE_SECONDS = 5.0


class Resume:
    """One restore by a manager. Without a `saver`, nothing is changed and the local tier is not consulted.

    The folder is claimed only once a step has been read, so a launch that does not fit stops no other job.
    """

    def __init__(
        self, channel: Channel, durable: DurableSteps, saver: Saver | None, options: Options, request: Request
    ) -> None:
        self._channel, self._durable, self._saver = channel, durable, saver
        self._options, self._request = options, request
        self._writer = durable if isinstance(durable, DurableTier) else None
        self._damaged: dict[int, str] = {}
        self._useless: set[Offer] = set()

    def exactly(self, step: int) -> Restored:
        offers = {offer.step: offer for offer in self._durable.offers(self._channel)}
        if step not in offers:
            raise UsageError(
                f"There is no step {step} in {self._durable.location}; it has {name_steps(offers)}."
            )
        try:
            restored = self._restore(self._durable, offers[step], f"step {step}")
        except DamageError as error:
            raise DamageError(f"Step {step} in {self._durable.location} is damaged: {error}") from error
        if self._writer and self._saver:
            self._writer.claim(self._channel)
            self._saver.resumed(restored, None)
        return restored

    def newest(self) -> Restored | None:
        """Sets damaged steps aside only once an older one has proved good, so no restart finds none."""
        restored, chosen = self._newest_good()
        if self._writer and not self._writer.is_claimed:
            self._writer.claim(self._channel)
            if self._best_offer() != chosen:  # the older job has gone on meanwhile
                restored = None
                restored, chosen = self._newest_good()
        for step in self._damaged if restored else ():
            message = f"Falling back to step {restored and restored.step} from the damaged step {step}"
            if self._writer and step in self._writer.steps:
                message += (
                    f", which was set aside as {self._writer.set_aside(self._channel, step, 'damaged')}"
                )
            self._warn(f"{message}.")
        if self._saver:
            self._saver.resumed(restored, chosen[0] if chosen and chosen[1] else None)
        return restored

    def _newest_good(self) -> tuple[Restored | None, tuple[Offer, bool] | None]:
        # Listed anew after each failure: another job's retention may have moved on.
        while best := self._best_offer():
            offer, is_local = best
            for purged in set(self._durable.purged_above(offer.step)) - self._damaged.keys():
                self._note_damage(purged, "it holds no files; a cleaner may have purged them")
            if restored := self._try_local(offer) if is_local else self._try_durable(offer):
                return restored, best
            self._channel.settle(_SETTLE_SECONDS)  # or its readers' memory would add to the next attempt's
        if self._damaged:
            reasons = listing([f"step {step}: {reason}" for step, reason in self._damaged.items()])
            raise DamageError(
                f"Every step in {self._durable.location} is damaged:{reasons}\nNothing was changed. To start "
                "afresh, move them away or use another folder."
            )
        self._durable.require_nothing_saved(self._channel)
        return None, None

    def _best_offer(self) -> tuple[Offer, bool] | None:
        """The newest that has not failed, and whether it is local.

        Of two with one number, the local is nearer.
        """
        offers = [(x, False) for x in self._durable.offers(self._channel) if x.step not in self._damaged]
        if self._saver and self._saver.local:
            with self._saver.tolerating_local_stall():
                offers += [
                    (x, True) for x in self._saver.local.offers(self._channel) if x not in self._useless
                ]
        return max(offers, key=lambda found: (found[0].step, found[1]), default=None)

    def _restore(self, tier: Source, offer: Offer, name: str) -> Restored:
        return restore(
            self._channel, tier.open(self._channel, offer, self._request), self._request, self._options, name
        )

    def _try_durable(self, offer: Offer) -> Restored | None:
        try:
            return self._restore(self._durable, offer, f"step {offer.step}")
        except DamageError as error:
            self._note_damage(offer.step, str(error))
            return None

    def _note_damage(self, step: int, reason: str) -> None:
        message = f"Step {step} in {self._durable.location} is damaged: {reason}"
        if not self._options.checkpoint_fallback:
            raise DamageError(f"{message}\nWith checkpoint_fallback=true, an older step would be tried.")
        self._warn(message)
        self._damaged[step] = reason

    def _try_local(self, offer: Offer) -> Restored | None:
        assert self._saver
        name, open_step = f"local step {offer.step}", None
        try:
            with self._saver.tolerating_local_stall():
                if self._saver.local:
                    open_step = self._saver.local.open(self._channel, offer, self._request)
            if open_step:
                return restore(self._channel, open_step, self._request, self._options, f"the {name}")
        except (DamageError, StorageError) as error:
            self._warn(f"The {name} cannot be used, so falling back to an older one: {error}")
        self._useless.add(offer)
        return None

    def _warn(self, message: str) -> None:
        if self._channel.is_leader:
            logger.warning("%s", message)
