"""Keeping Python's cycle collector out of the way."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a burst of short-lived objects, a few for each shard, none of them in a cycle.

    They would set off full collections, which walk the trainer's whole heap and free nothing. With many
    leaves that was a third of the pause, and made the cost grow faster than their number.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
