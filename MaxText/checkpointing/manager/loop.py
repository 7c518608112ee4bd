"""Where the program's loop is, by the steps that it has restored and passed. No I/O."""

from collections.abc import Iterable
from typing import Any

from ..run import Ledger, Skips, base_of
from .skipping import Skipper, iterators_among


class Loop:
    """It is the same on all processes, and outlives a reader that becomes a writer.

    Attributes:
        base: the restored step that the program goes on from, until it first saves.
        in_hand: the steps that it is known to have: the one saved last, and those restored since.
    """

    def __init__(self) -> None:
        self.ledger, self.skipper = Ledger(), Skipper()
        self.base: int | None = None
        self.resumed_from: int | None = None
        self.first_step: int | None = None
        self.in_hand: set[int] = set()
        self.knows_the_run = False
        """Whether it has saved, or asked for a restore."""
        self._last_step: int | None = None
        self._restored: list[int] = []

    def restored(self, step: int, skips: Skips, received: Iterable[Any], is_resume: bool) -> None:
        """A program that has named the step, and left its data where it is, may only be looking at it."""
        iterators = iterators_among(received)
        if is_resume or iterators:
            self._restored, self._last_step = [], None
            self._go_on_from(step)
            self.skipper.after_restore(skips, step, iterators)
        else:
            self._restored.append(step)
        self.in_hand.add(step)

    def reach(self, step: int) -> None:
        """The program has trained `step`, which shows what it has made of its restores."""
        if self._restored:
            own = self.base if self._last_step is None else self._last_step
            base = base_of([*self._restored, *(() if own is None else [own])], step)
            if base != own and base <= step:
                self._go_on_from(base)
                self.skipper.after_restore(Skips(), base, [])
        self._restored, self._last_step = [], step
        self.first_step = step if self.first_step is None else self.first_step
        self.ledger.reach(step)

    def _go_on_from(self, step: int) -> None:
        self.base = self.resumed_from = step
        self.in_hand = {step}
