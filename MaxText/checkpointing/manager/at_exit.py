"""Closing the managers that a program has left open, so that its last save is not lost."""

import os
import sys
from collections.abc import Callable

from ...runtime import private
from ...runtime.concurrency import threads
from ...runtime.errors import explain
from ...runtime.log import logger


@threads.once
def closers() -> set[Callable[[str | None], None]]:
    """What is in this set is called when the program ends, with what it has failed of.

    A forked child starts with none.
    """
    waiting: set[Callable[[str | None], None]] = set()

    def close_all() -> None:
        status, uncaught = 0, getattr(sys, "last_value", None)
        while waiting:
            try:
                waiting.pop()(uncaught and f"failed: {explain(uncaught)}")
            except Exception as error:
                logger.error("%s", explain(error))
                status = explain(error).exit_status
        if status:
            os._exit(status)  # an exception here would still end in status 0, with a save lost

    private.before_exit(close_all)
    threads.after_fork(waiting.clear)
    return waiting
