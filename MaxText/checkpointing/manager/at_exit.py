"""Closing the managers that a program has left open, so that its last save is not lost."""

import functools
import os
from collections.abc import Callable

from ...runtime import private, threads
from ...runtime.errors import explain
from ...runtime.log import logger


@functools.cache
def closers() -> set[Callable[[], None]]:
    """What is in this set is called when the program ends. A forked child starts with none."""
    waiting: set[Callable[[], None]] = set()

    def close_all() -> None:
        status = 0
        for close in list(waiting):
            try:
                close()
            except Exception as error:
                logger.error("%s", explain(error))
                status = explain(error).exit_status
        if status:
            os._exit(status)  # an exception here would still end in status 0, with a save lost

    private.before_exit(close_all)
    threads.after_fork(waiting.clear)
    return waiting
