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
_LEAST_FILL_IN_HISTORY = 0.5


class Spikes:
    """A spike is a loss far above the median of the last steps: by eight deviations, and by a quarter.

    A batch with less than the usual weight, as at the end of the data, has its loss scaled down with it.
    Its mean may be that of one hard document, but leaving rows out cannot raise the sum.

    A checkpoint carries `losses` and `weights`, so a resumed run finds the same spikes as an undisturbed one.
    """

    def __init__(self, losses: Iterable[float] = (), weights: Iterable[float] = ()) -> None:
        self.losses, self.weights = collections.deque(losses, WINDOW), collections.deque(weights, WINDOW)

    def judge(self, loss: float, weight: float = 1.0) -> str | None:
        """Takes the next mean loss and the number of targets behind it, and says what is wrong with it."""
        if not weight:
            return None
        fill, problem = min(1.0, weight / statistics.median(self.weights or [weight])), None
        if len(self.losses) >= _LEAST_HISTORY:
            usual = statistics.median(self.losses)
            deviation = _DEVIATION_PER_MAD * statistics.median(abs(x - usual) for x in self.losses)
            limit = usual + max(_DEVIATIONS * deviation, _LEAST_RISE * abs(usual), _LEAST_RISE_IN_NATS)
            if loss > limit and loss * fill > limit:
                problem = f"its loss is {loss:.4f}, after about {usual:.4f}"
        if fill >= _LEAST_FILL_IN_HISTORY:
            self.losses.append(loss)
            self.weights.append(weight)
        return problem
