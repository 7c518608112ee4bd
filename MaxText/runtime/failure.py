"""Ending a whole job, with the real cause, when one process fails.

A process that is blocked in a collective cannot take part in a vote, and one that calls `sys.exit` waits
for it in JAX's shutdown barrier. So a thread on every process waits for news of a failure, prints it and
leaves by `os._exit`.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax

from . import errors, private, threads
from .board import Board
from .log import logger

_FAREWELL_SECONDS = 1.5
_CLEAN_UP_SECONDS = 2.5


class FailureWatch:
    """Create one on every process, right after joining the job; end with `fail` or `dismiss`.

    `clean_up` runs before the process leaves. In a job of several processes it gets a short while only,
    since it may be waiting for one that has failed.
    """

    def __init__(self) -> None:
        self.clean_up: Callable[[], None] = lambda: None
        self._leaving = threading.Lock()
        self._board = Board("failure")
        self._process, self._count = jax.process_index(), jax.process_count()
        self._watcher = threads.submit(self._watch) if self._count > 1 else None

    def fail(self, error: BaseException) -> NoReturn:
        """Reports `error` on all processes, unless another came first, and ends them all."""
        explained = errors.explain(error)
        news = {"process": self._process, "message": str(explained), "status": explained.exit_status}
        if self._watcher:
            with contextlib.suppress(errors.CheckpointError):
                self._board.post("news", news)
                news = self._board.peek("news") or news
        unforeseen = type(explained) is errors.CheckpointError and explained.__cause__
        if unforeseen and news["process"] == self._process:
            traceback.print_exception(explained.__cause__)
        self._leave(news)

    @contextlib.contextmanager
    def deadline(self, seconds: float, message: str) -> Iterator[None]:
        """Fails the job if the block takes longer."""
        done = threading.Event()
        threads.submit(lambda: done.wait(seconds) or self.fail(errors.StallError(message)))
        try:
            yield
        finally:
            done.set()

    def dismiss(self) -> None:
        """Ends the watch, once all processes have finished their work."""
        if self._watcher:
            self._board.post("news", {})
            self._watcher.result()

    def _watch(self) -> None:
        if news := self._board.wait("news"):
            self._leave(news)

    def _leave(self, news: dict[str, Any]) -> NoReturn:
        self._leaving.acquire()  # never released: a second caller stays here until the process ends
        try:
            named = news["process"] == self._process or news["message"].startswith("Process")
            logger.error("%s%s", "" if named else f"Process {news['process']} failed: ", news["message"])
            with contextlib.suppress(TimeoutError):
                error = threads.submit(self.clean_up).exception(_CLEAN_UP_SECONDS if self._watcher else None)
                if error and str(error) not in news["message"]:
                    logger.error("%s", error)
            if self._watcher:
                self._say_farewell()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError):
                    stream.flush()
            os._exit(news["status"])

    def _say_farewell(self) -> None:
        """The coordinator leaves last: without it, the others would abort before they had said why."""
        self._board.post(f"gone/{self._process}", True)
        if private.is_coordinator():
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while len(self._board.by_process("gone")) < self._count and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(0.2)
