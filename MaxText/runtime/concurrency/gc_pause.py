"""Keeping Python's cycle collector out of the way."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from . import threads

_lock = threading.Lock()
_pauses = 0
_was_enabled = False


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For a burst of short-lived objects, a few for each shard, none of them in a cycle.

    They would set off full collections, which walk the trainer's whole heap and free nothing. With many
    leaves that was a third of the pause. The collector is one for all threads, so the last pause to end
    switches it on again.
    """
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses = max(0, _pauses - 1)
            if not _pauses and _was_enabled:
                gc.enable()


def _end_pauses() -> None:
    """The threads that paused the collector do not exist in a forked child."""
    global _lock, _pauses
    if _pauses and _was_enabled:
        gc.enable()
    _lock, _pauses = threading.Lock(), 0


threads.after_fork(_end_pauses)
