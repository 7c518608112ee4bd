"""Where the program's loop is, by the steps that it has restored and passed. No I/O."""

from collections.abc import Iterable
from typing import Any

from ..run import Ledger, Skips
from .skipping import Skipper, iterators_among


class Loop:
    """It is the same on all processes, and outlives a reader that becomes a writer.

    Attributes:
        base: the restored step that the program goes on from, until it first saves.
        current: the step that it has saved to the run's folder or restored last. Saving it again is skipped.
    """

    def __init__(self) -> None:
        self.ledger, self.skipper = Ledger(), Skipper()
        self.base: int | None = None
        self.resumed_from: int | None = None
        self.first_step: int | None = None
        self.current: int | None = None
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
        self.current = step

    def reach(self, step: int) -> None:
        """The program has trained `step`, which shows what it has made of its restores.

        One that only looks at an older step, and goes on counting where it was, has not gone back.
        """
        if self._restored:
            own = self.base if self._last_step is None else self._last_step
            base = max((x for x in (*self._restored, own) if x is not None and x <= step), default=None)
            if base is not None and base != own:
                self._go_on_from(base)
                self.skipper.after_restore(Skips(), base, [])
        self._restored, self._last_step = [], step
        self.first_step = step if self.first_step is None else self.first_step
        self.ledger.reach(step)

    def _go_on_from(self, step: int) -> None:
        self.base = self.resumed_from = step
