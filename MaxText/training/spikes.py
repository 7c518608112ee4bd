"""Telling a spike of the loss from its noise. No I/O."""

import collections
import statistics
from collections.abc import Iterable

WINDOW = 64
_LEAST_HISTORY = 10
_DEVIATIONS = 8
_LEAST_RISE = 0.25
_LEAST_RISE_IN_NATS = 0.2  # A loss near zero doubles for no reason.
_DEVIATION_PER_MAD = 1.4826


class Spikes:
    """A spike is a loss far above the median of the last steps: by eight deviations, and by a quarter.

    A checkpoint carries `recent`, so a resumed run finds the same spikes as an undisturbed one.
    """

    def __init__(self, recent: Iterable[float] = ()) -> None:
        self.recent = collections.deque(recent, WINDOW)

    def judge(self, loss: float) -> str | None:
        """Takes the next loss, and says what is wrong with it."""
        problem = None
        if len(self.recent) >= _LEAST_HISTORY:
            usual = statistics.median(self.recent)
            deviation = _DEVIATION_PER_MAD * statistics.median(abs(x - usual) for x in self.recent)
            if loss > usual + max(_DEVIATIONS * deviation, _LEAST_RISE * usual, _LEAST_RISE_IN_NATS):
                problem = f"its loss is {loss:.4f}, after about {usual:.4f}"
        if loss:  # or the batch had no token to predict
            self.recent.append(loss)
        return problem
