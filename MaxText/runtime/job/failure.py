"""Ending a whole job, with the real cause, when one process fails.

A process that is blocked in a collective cannot take part in a vote, and one that calls `sys.exit` waits
for it in JAX's shutdown barrier. So every process has a watching thread:

1. The process that fails posts its error, unless another came first, and wakes all watchers. For one that
   has died, its neighbour does so (see `lifeline`).
2. Each watcher logs the error, and lets the saves finish that still can.
3. Each leaves by `os._exit`, the coordinator last.
"""

import concurrent.futures
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, Self

import jax

from .. import errors, private
from ..concurrency import clock, threads
from ..log import logger, print_traceback
from . import agreement, cluster, launcher, lifeline
from .board import ServiceBoard

_FAREWELL_SECONDS = 1.5
_CLEAN_UP_SECONDS = 2.5
_PATIENCE_SECONDS = 5.0
_GLANCE_SECONDS = 0.02

_watch_numbers = itertools.count()
_watches: list["FailureWatch"] = []

unfinished_work: set[Callable[[], None]] = set()
"""Each waits for work that needs no training thread and has a deadline of its own, such as a running save."""
listeners: set[Callable[[errors.CheckpointError], None]] = set()
"""Each is told why the job ends, just before it does."""


class FailureWatch:
    """Makes an exception on one process end all of them within seconds, each printing the cause.

    Enter it on every process, after joining the job:

        checkpointing.initialize_distributed()
        with checkpointing.FailureWatch():
            train()

    An exception or a failing `sys.exit` that leaves the block ends every process by `os._exit`, once running
    saves have finished. So does the death of a process. The status is the error's `exit_status`, or else 1.
    A `CheckpointManager` in a job of several processes does much the same by itself, for exceptions that
    nothing catches.

    Attributes:
        clean_up: runs before the process leaves. In a job of several processes it gets a short while only,
            since it may be waiting for one that has failed.
    """

    def __init__(self) -> None:
        self.clean_up: Callable[[], None] = lambda: None
        self._leaving = threading.Lock()
        self._board, self._key = ServiceBoard(private.coordination_client()), f"failure{next(_watch_numbers)}"
        self._process, self._count, self._pid = jax.process_index(), jax.process_count(), os.getpid()
        self._watcher = (
            threads.start_service("watching for failures", self._watch) if self._count > 1 else None
        )
        _watches.append(self)
        if self._watcher:
            self._watch_neighbour()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if os.getpid() != self._pid:  # a forked child
            return
        if error is not None and is_failure(error):
            self.fail(error)
        self.dismiss()

    def fail(self, error: BaseException, status: int | None = None) -> NoReturn:
        """Reports `error` on all processes, unless another came first, and ends them all."""
        explained = errors.explain(error)
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            status = error.code
        unforeseen = type(explained) is errors.CheckpointError and explained.__cause__
        if unforeseen and self._watcher:  # A collective fails when a peer dies, and that is the better news.
            time.sleep(5 * _GLANCE_SECONDS)
        news = self._announce(explained, status or explained.exit_status)
        if unforeseen and (news["process"], news["message"]) == (self._process, str(explained)):
            print_traceback(unforeseen)
        self._wake_all()
        self._leave(news)

    def dismiss(self) -> None:
        """Ends this process's watch, once it has finished its work."""
        if self in _watches:
            _watches.remove(self)
        if self._watcher and not self._watcher.done():
            with contextlib.suppress(errors.CheckpointError):
                self._board.post(f"{self._key}/wake/{self._process}", False)
            self._watcher.result()

    def _watch_neighbour(self) -> None:
        try:
            self._lifeline = lifeline.Lifeline(cluster.split_address(private.coordinator_address()))
            address: Any = self._lifeline.address
        except (OSError, errors.UsageError):  # then there is still the heartbeat
            address = []
        self._board.post(f"{self._key}/lifelines/{self._process}", address)
        if private.is_coordinator():
            self._board.post(f"{self._key}/lifelines/coordinator", address)
        threads.start_service("watching a neighbour", self._await_death_of, (self._process + 1) % self._count)

    def _await_death_of(self, neighbour: int) -> None:
        with contextlib.suppress(errors.CheckpointError):  # With the coordinator gone, JAX ends this process.
            address = self._board.wait(f"{self._key}/lifelines/{neighbour}")
            launcher.note_coordinator(self._board.wait(f"{self._key}/lifelines/coordinator"))
            if not (address and lifeline.has_died(tuple(address)) and self in _watches):
                return
            if self._board.peek(f"{self._key}/wake/{neighbour}") is False:  # it had finished its work
                return
            self._board.post(f"{self._key}/dead/{neighbour}", True)
            self._board.post(f"{self._key}/gone/{neighbour}", True)
            self.fail(errors.StallError(f"Process {neighbour} has died.").blaming([neighbour], "died"))

    def _announce(self, error: errors.CheckpointError, status: int) -> dict[str, Any]:
        """Returns the first news of the job, which may be another's."""
        news = {
            "process": self._process,
            **errors.to_record(error),
            "named": error.names_process,
            "status": status,
            "stacks": isinstance(error, errors.HangError),
        }
        if self._watcher:
            with contextlib.suppress(errors.CheckpointError):
                self._board.post(f"{self._key}/news", news)
                return self._board.peek(f"{self._key}/news")
        return news

    def _wake_all(self) -> None:
        """Each watcher has a key of its own, so that each can be dismissed alone.

        Only the first news counts.
        """
        with contextlib.suppress(errors.CheckpointError):
            if self._watcher and self._board.peek(f"{self._key}/news")["process"] == self._process:
                for process in range(self._count):
                    self._board.post(f"{self._key}/wake/{process}", True)

    def _watch(self) -> None:
        with contextlib.suppress(errors.CheckpointError):  # the program has shut the service down
            if self._board.wait(f"{self._key}/wake/{self._process}"):
                self._on_news(self._board.peek(f"{self._key}/news"))

    def _on_news(self, news: dict[str, Any]) -> None:
        self._leave(news)

    def _leave(self, news: dict[str, Any]) -> NoReturn:
        self._leaving.acquire()  # never released: a second caller stays here until the process ends
        try:
            named = news["process"] == self._process or news["named"]
            cause = errors.from_record(news, "" if named else f"Process {news['process']} failed: ")
            logger.error("%s", cause)
            if news["stacks"]:
                logger.error("The threads of process %d:\n%s", self._process, threads.stacks().rstrip())
            self._let_saves_finish()
            with contextlib.suppress(TimeoutError):
                cleaning = threads.start("cleaning up after a failure", self._clean_up, cause)
                error = cleaning.exception(_CLEAN_UP_SECONDS if self._watcher else None)
                if error and str(error) not in news["message"]:
                    logger.error("%s", error)
            if self._watcher:
                self._say_farewell()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError):
                    stream.flush()
            os._exit(news["status"])

    def _let_saves_finish(self) -> None:
        """Meanwhile their phases learn who has died. Process 0 ends a phase for all, so it looks most."""
        saves = [threads.start("letting a save finish", wait) for wait in list(unfinished_work)]
        while True:
            with contextlib.suppress(errors.CheckpointError):
                agreement.dead_processes.update(
                    self._board.by_process(f"{self._key}/dead") if self._watcher else ()
                )
            if not concurrent.futures.wait(saves, 1.0 if self._process else _GLANCE_SECONDS).not_done:
                return

    def _clean_up(self, cause: errors.CheckpointError) -> None:
        try:
            for tell in list(listeners):
                tell(cause)
        finally:
            self.clean_up()

    def _say_farewell(self) -> None:
        """The coordinator leaves last: without it, the others would abort before they had said why."""
        self._board.post(f"{self._key}/gone/{self._process}", True)
        if private.is_coordinator():
            self._all_have_posted("gone", _FAREWELL_SECONDS, every=_GLANCE_SECONDS)
            time.sleep(5 * _GLANCE_SECONDS)

    def _all_have_posted(self, folder: str, seconds: float, every: float) -> bool:
        deadline = clock.now() + seconds
        while len(self._board.by_process(f"{self._key}/{folder}")) < self._count:
            if clock.now() > deadline:
                return False
            time.sleep(every)
        return True


class _DefaultWatch(FailureWatch):
    """For programs that asked for none, and so may count on their `finally` blocks and exit handlers.

    It acts only when a process is ending with an error, and forces nobody out if all are ending anyway.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cause: BaseException | None = None
        previous = sys.excepthook

        def note(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self.cause = error
            previous(kind, error, trace)

        sys.excepthook = note
        private.before_exit(self._at_exit)

    def _watch_neighbour(self) -> None:
        """It opens no port that the program has not asked for."""

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or not self._watcher or self._watcher.done():
            return
        with contextlib.suppress(errors.CheckpointError):
            self._board.post(f"{self._key}/ending/{self._process}", True)
            if self.cause is not None:
                self._announce(errors.explain(self.cause), errors.EXIT_FAILURE)
                self._wake_all()
                concurrent.futures.wait([self._watcher], _FAREWELL_SECONDS)
        self.dismiss()

    def _on_news(self, news: dict[str, Any]) -> None:
        for wait in list(unfinished_work):
            wait()
        if not self._all_have_posted("ending", _PATIENCE_SECONDS, every=0.25):
            self._leave(news)


def is_failure(error: BaseException) -> bool:
    """Whether a program that ends with this has failed. A preempted one has not."""
    return not isinstance(error, SystemExit) or error.code not in (None, 0, errors.EXIT_PREEMPTED)


def watch_by_default() -> None:
    """From now until the process ends, unless the program has a watch of its own. All processes call this."""
    if jax.process_count() > 1 and not _watches:
        _DefaultWatch()


def note_exit(error: SystemExit) -> None:
    """Python has no hook for `sys.exit`, so whoever sees one pass tells the default watch."""
    for watch in _watches:
        if isinstance(watch, _DefaultWatch) and is_failure(error):
            watch.cause = error
