"""The clock for time-outs. It stands still while this process is suspended, which is no hang.

No clock of the system does that. This one counts the time between two readings, by whichever threads, up to
a second. So whoever waits on it must read it more often than that.
"""

import concurrent.futures
import time
from typing import Any

_LONGEST_GAP_SECONDS = 1.0
_TICK_SECONDS = 0.25

_last = (time.monotonic(), 0.0)


def now() -> float:
    """Seconds for which this process was seen to run. It takes no lock: a race can only lose a gap."""
    global _last
    (then, seconds), present = _last, time.monotonic()
    seconds += min(present - then, _LONGEST_GAP_SECONDS)
    _last = (present, seconds)
    return seconds


def finishes(future: concurrent.futures.Future[Any], seconds: float) -> bool:
    """Waits for `future`, and returns whether it was done within `seconds`."""
    deadline = now() + seconds
    while not future.done() and (left := deadline - now()) > 0:
        concurrent.futures.wait([future], min(left, _TICK_SECONDS))
    return future.done()
