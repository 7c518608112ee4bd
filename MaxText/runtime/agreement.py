"""Phases that end in a vote, so that every process gets the same result or the same error.

Votes travel through the coordination service, never through XLA. Each process posts one value and reads
one verdict; only process 0 reads them all.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from . import errors, private, threads
from .board import Board
from .distributed import expected_process_count
from .log import format_bytes, logger

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 10.0
_channel_numbers = itertools.count()


class Progress:
    """How work shows that it is alive, and learns that its phase has failed."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.done_bytes = 0
        self.last_advance = time.monotonic()
        self.cancelled = False

    def advance(self, nbytes: int = 0) -> None:
        if self.cancelled:
            raise concurrent.futures.CancelledError
        self.done_bytes += nbytes
        self.touch()

    def touch(self) -> None:
        """For work that must go on to its end even if the phase fails."""
        self.last_advance = time.monotonic()


Work = Callable[[Progress], Any]


class Channel:
    """A sequence of phases. All processes create their channels, and run phases, in the same order.

    One thread at a time uses a channel. `timeout` bounds silence, not duration: a phase fails when a
    process makes no progress, or does not arrive, for that long.
    """

    def __init__(self, timeout: float, alone: bool = False) -> None:
        """With `alone`, this process is the only member, whatever the job."""
        joined = private.coordination_client() is not None
        if not (alone or joined) and (expected_process_count() > 1 or jax.process_count() > 1):
            raise errors.UsageError(
                "This is one of several processes, but the distributed system is not available. Call "
                "checkpointing.initialize_distributed() before the first use of a JAX device."
            )
        self.timeout = timeout
        self.process = jax.process_index()
        self.members = (self.process,) if alone else tuple(range(jax.process_count()))
        self.process_count = len(self.members)
        self.name = "alone" if alone else f"channel{next(_channel_numbers)}"
        self._board = Board(self.name)
        self._number = 0
        self._cleared = 0
        self._abandoned: list[concurrent.futures.Future[Any]] = []

    @property
    def is_leader(self) -> bool:
        return self.process == self.members[0]

    def run(
        self,
        phase: str,
        work: Work,
        decide: Callable[[list[Any]], Any] = lambda votes: None,
        progress: Progress | None = None,
    ) -> Any:
        """Runs `work` everywhere, and returns what `decide`, on process 0, makes of the results.

        Results and decisions are JSON. `phase` completes "while ..." in messages. The first error of any
        process is raised on all, without waiting for those that are still working.
        """
        current = _Phase(self, self._board, self._number, phase, progress or Progress())
        self._number += 1
        task = threads.submit(work, current.progress)
        try:
            result = current.conclude(task, decide)
        except BaseException:
            current.progress.cancelled = True
            self._abandoned = [earlier for earlier in (*self._abandoned, task) if not earlier.done()]
            raise
        if self.is_leader and self.process_count > 1:
            # Everyone has voted in this phase, so nobody will look at an earlier one again.
            for number in range(self._cleared, self._number - 1):
                self._board.clear(str(number))
            self._cleared = self._number - 1
        return result

    def lead(self, phase: str, work: Work) -> Any:
        """Runs `work` on process 0 alone, and gives all its result."""
        return self.run(phase, work if self.is_leader else lambda _: None, lambda votes: votes[0])

    @contextlib.contextmanager
    def preparing(self, phase: str) -> Iterator[None]:
        """For local work before a phase: an error here takes that phase's place, and so reaches everyone."""
        try:
            yield
        except Exception as error:
            self.run(phase, functools.partial(_fail, error))

    def settle(self, seconds: float) -> None:
        """Waits, for a while, until the work of failed phases has noticed and stopped."""
        concurrent.futures.wait(self._abandoned, seconds)

    def withdraw(self, error: BaseException) -> None:
        """Fails the next phase in advance, for a process that will not attend it."""
        if self.process_count > 1:
            self._board.post(f"{self._number}/verdict", _failure(error, self.process))


def _fail(error: Exception, progress: Progress) -> None:
    raise error


def _failure(error: BaseException, process: int) -> dict[str, Any]:
    return {"error": errors.to_record(error), "process": process}


class _Phase:
    """One process's part in one vote."""

    def __init__(self, channel: Channel, board: Board, number: int, name: str, progress: Progress) -> None:
        self._me, self._count, self._timeout = channel.process, channel.process_count, channel.timeout
        self._board, self._number, self._name = board, number, name
        self.progress = progress
        self._started = self._reported = self._pulsed = time.monotonic()
        self._report_every = min(_REPORT_SECONDS, self._timeout / 3)
        self._pulses: dict[int, tuple[Any, float]] = {}

    def conclude(self, task: concurrent.futures.Future[Any], decide: Callable[[list[Any]], Any]) -> Any:
        try:
            verdict = self._watch(task) or self._vote(task.result(), decide)
        except Exception as error:
            if self._count == 1:
                raise self._error(_failure(error, self._me)) from _cause(error)
            verdict = self._announce(_failure(error, self._me))
            self._board.post(self._key(f"votes/{self._me}"), [])  # wakes process 0
            if verdict.get("process") == self._me:
                raise self._error(verdict) from _cause(error)
        if "error" in verdict:
            raise self._error(verdict)
        return verdict["result"]

    def _watch(self, task: concurrent.futures.Future[Any]) -> Any:
        """Waits for this process's work. Returns a verdict only if another process failed meanwhile."""
        while not concurrent.futures.wait([task], _POLL_SECONDS).done:
            if self._count > 1 and (verdict := self._look()):
                return verdict
            progress = self.progress
            silence = time.monotonic() - max(self._started, progress.last_advance)
            late = f"Process {self._me} has made no progress for {silence:.0f} s while {self._name}"
            if silence > self._timeout:
                raise errors.StallError(f"{late} (checkpoint_timeout_seconds is {self._timeout:g}).")
            if not self._report_due():
                continue
            if silence > self._report_every * 0.9:
                logger.warning("%s.", late)
            elif progress.total_bytes:
                done, total = format_bytes(progress.done_bytes), format_bytes(progress.total_bytes)
                logger.info("Still %s: %s of %s on process %d.", self._name, done, total, self._me)
        return None

    def _vote(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        if self._count == 1:
            return {"result": decide([value])}
        if self._me != 0:
            self._board.post(self._key(f"votes/{self._me}"), [value])
            while (verdict := self._board.wait(self._key("verdict"), _POLL_SECONDS)) is None:
                self._look()
                self._expect([0])
            return verdict
        votes = {0: [value]}
        while missing := [process for process in range(self._count) if process not in votes]:
            vote = self._board.wait(self._key(f"votes/{missing[-1]}"), _POLL_SECONDS)
            if not vote:
                if verdict := self._look():
                    return verdict
                self._expect(missing)
            if vote and len(missing) == 1:
                votes[missing[0]] = vote
            else:
                votes |= {
                    p: found for p, found in self._board.by_process(self._key("votes")).items() if found
                }
        return self._announce({"result": decide([votes[process][0] for process in range(self._count)])})

    def _announce(self, verdict: dict[str, Any]) -> dict[str, Any]:
        """Posts a verdict, and returns the one that was first."""
        self._board.post(self._key("verdict"), verdict)
        return self._board.peek(self._key("verdict"))

    def _look(self) -> Any:
        """Shows the others that this process is in the phase, and returns the verdict if there is one."""
        now = time.monotonic()
        if now - self._pulsed > self._report_every / 3:
            self._pulsed = now
            self._board.post(self._key(f"pulses/{self._me}"), now, replace=True)
        return self._board.peek(self._key("verdict"))

    def _expect(self, processes: list[int]) -> None:
        """Bounds the wait for absent processes. Those that are in the phase time their own work."""
        if not self._report_due():
            return
        now = time.monotonic()
        if self._me == 0:
            pulses = self._board.by_process(self._key("pulses"))
        else:
            pulses = {0: self._board.peek(self._key("pulses/0"))}
        for process in processes:
            if self._pulses.setdefault(process, (None, self._started))[0] != pulses.get(process):
                self._pulses[process] = (pulses.get(process), now)
        if absent := [process for process in processes if now - self._pulses[process][1] > self._timeout]:
            raise errors.StallError(
                f"{name_processes(absent).capitalize()} did not answer for {self._timeout:g} s "
                f"(checkpoint_timeout_seconds) while {self._name}."
            )
        if self._me == 0:
            waited = now - self._started
            logger.warning("Waiting for %s while %s (%.0f s).", name_processes(processes), self._name, waited)

    def _report_due(self) -> bool:
        due = time.monotonic() - self._reported > self._report_every
        if due:
            self._reported = time.monotonic()
        return due

    def _error(self, verdict: dict[str, Any]) -> errors.CheckpointError:
        error = errors.from_record(verdict["error"])
        if isinstance(error, errors.StallError) or (
            self._count == 1 and isinstance(error, errors.UsageError)
        ):
            return error
        who = f"Process {verdict['process']} failed" if self._count > 1 else "Failed"
        return errors.from_record(verdict["error"], f"{who} while {self._name}: ")

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"


def _cause(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, errors.CheckpointError) else error


def name_processes(processes: list[int]) -> str:
    """[1, 3] -> "processes 1, 3"."""
    shown = ", ".join(map(str, processes[:8])) + (f" and {len(processes) - 8} more" * (len(processes) > 8))
    return f"process {shown}" if len(processes) == 1 else f"processes {shown}"
