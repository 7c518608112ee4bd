"""Phases that end in a vote, so that every process gets the same result or the same error.

One phase, on the thread that calls `Channel.run`:

1. Every process starts its work on another thread, and blocks a third on the phase's verdict.
2. When its work is done it posts the result as its vote. If the work fails, or shows no progress for too
   long, it posts the error as the verdict; the first verdict stays.
3. Process 0 waits for all votes, decides, and posts the decision as the verdict.
4. Every process returns the verdict, or raises it.

Votes travel through the coordination service, never through XLA. Nobody polls: a process that waits costs
the coordinator one open request, and four signs of life in each time-out.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from .. import errors, private
from ..concurrency import clock, threads
from ..concurrency.progress import Progress
from ..jax_settings import carrying_settings
from ..log import format_bytes, logger
from .board import Board, ServiceBoard
from .distributed import expected_process_count

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 10.0

Work = Callable[[Progress], Any]

dead_processes: set[int] = set()
"""Those that are known to have died. A phase that needs one of them fails at once."""
_loans: dict[str, threading.Lock] = {}


@dataclasses.dataclass(frozen=True)
class Seat:
    """One process's place in a job, and the board on which it meets the others."""

    process: int
    members: tuple[int, ...]
    board: Board
    channel_numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @staticmethod
    def alone() -> "Seat":
        """This process as the only member, whatever the job."""
        return Seat(jax.process_index(), (jax.process_index(),), ServiceBoard())

    @staticmethod
    @threads.once
    def in_job() -> "Seat":
        if private.coordination_client() is None and (
            expected_process_count() > 1 or jax.process_count() > 1
        ):
            raise errors.UsageError(
                "This is one of several processes, but the distributed system is not available. Call "
                "checkpointing.initialize_distributed() before the first use of a JAX device."
            )
        return Seat(jax.process_index(), tuple(range(jax.process_count())), ServiceBoard())


class Channel:
    """A sequence of phases. All processes create their channels, and run phases, in the same order.

    One thread at a time uses a channel. `timeout` bounds silence, not duration: a phase fails when a
    process makes no progress, or does not arrive, for that long.
    """

    def __init__(self, timeout: float, seat: Seat | None = None) -> None:
        seat = seat or Seat.in_job()
        self.timeout, self.board = timeout, seat.board
        self.process, self.members, self.process_count = seat.process, seat.members, len(seat.members)
        self.name = f"channel{next(seat.channel_numbers)}"
        self._number = 0
        self._cleared = 0
        self._abandoned: list[Future[Any]] = []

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
        return self._run(phase, work, decide, progress or Progress(), is_shared=True)

    @threads.bounded_wait()
    def _run(
        self, phase: str, work: Work, decide: Callable[[list[Any]], Any], progress: Progress, is_shared: bool
    ) -> Any:
        current = _Phase(self, f"{self.name}/{self._number}", phase, progress, is_shared)
        self._number += 1
        task = threads.start(phase, carrying_settings(work), current.progress)
        try:
            result = current.conclude(task, decide)
        except BaseException:
            current.progress.cancelled = True
            self._abandoned = [earlier for earlier in (*self._abandoned, task) if not earlier.done()]
            raise
        if self.is_leader and self.process_count > 1:
            # Everyone has voted in this phase, so nobody will look at an earlier one again.
            for number in range(self._cleared, self._number - 1):
                self.board.clear(f"{self.name}/{number}")
            self._cleared = self._number - 1
        return result

    def lead(self, phase: str, work: Work) -> Any:
        """Runs `work` on process 0 alone, and gives all its result."""
        own = work if self.is_leader else lambda _: None
        return self._run(phase, own, lambda votes: votes[0], Progress(), is_shared=False)

    def pass_around(self, phase: str, offered: Mapping[str, str], wanted: Sequence[str]) -> dict[str, str]:
        """Moves large texts by name, from the processes that offer them to just those that want them."""
        if self.process_count == 1:
            return {name: offered[name] for name in wanted}
        folder, found = f"{self.name}/{self._number + 1}/texts", {}  # cleared with the second phase

        def offer(progress: Progress) -> None:
            for name, text in offered.items():
                self.board.post(f"{folder}/{name}", text)
                progress.advance()

        def take(progress: Progress) -> None:
            for name in wanted:
                found[name] = offered[name] if name in offered else self.board.peek(f"{folder}/{name}")
                progress.advance()

        self.run(phase, offer)
        self.run(phase, take)
        return found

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
        self._abandoned = [task for task in self._abandoned if not task.done()]

    def withdraw(self, error: BaseException) -> None:
        """Fails the next phase in advance, for a process that will not attend it."""
        if self.process_count > 1:
            self.board.post(f"{self.name}/{self._number}/verdict", _failure(error, self.process))


@contextlib.contextmanager
def borrowed_channel(purpose: str, timeout: float) -> Iterator[Channel]:
    """One for all calls with that purpose, since a channel's last keys stay in the coordination service."""
    with _loans.setdefault(purpose, threading.Lock()):
        channel = _channel_for(purpose)
        channel.timeout = timeout
        yield channel


@functools.cache
def _channel_for(purpose: str) -> Channel:
    return Channel(timeout=0)


def _fail(error: Exception, progress: Progress) -> None:
    raise error


def _failure(error: BaseException, process: int) -> dict[str, Any]:
    return {"error": errors.to_record(error), "process": process}


class _Phase:
    """One process's part in one vote."""

    def __init__(self, channel: Channel, key: str, name: str, progress: Progress, is_shared: bool) -> None:
        """Work that `is_shared` is of no use without that of the others. A commit by process 0 is."""
        self._is_shared = is_shared
        self._me, self._count, self._timeout = channel.process, channel.process_count, channel.timeout
        self._board, self._key, self._name = channel.board, key, name
        self.progress = progress
        self._started = clock.now()
        self._report, self._pulse = _Every(min(_REPORT_SECONDS, self._timeout / 3)), _Every(self._timeout / 4)
        self._pulses: dict[int, tuple[Any, float]] = {}
        self._verdict: Future[Any] = Future()
        self._awaited_vote: str | None = None

    def conclude(self, task: Future[Any], decide: Callable[[list[Any]], Any]) -> Any:
        if self._count == 1:
            try:
                self._wait(task, self._watch_own_work)
                return decide([task.result()])
            except Exception as error:
                raise self._error(_failure(error, self._me)) from _cause(error)
        self._verdict = threads.start("awaiting a verdict", self._board.wait, f"{self._key}/verdict")
        try:
            if self._wait(task, self._watch_own_work):
                self._vote(task.result(), decide)
        except BaseException as error:
            self._board.post(f"{self._key}/verdict", _failure(error, self._me))
            verdict = self._verdict.result()
            if not isinstance(error, Exception):
                raise
            if verdict.get("process") == self._me:
                raise self._error(verdict) from _cause(error)
        finally:
            if awaited := self._awaited_vote:
                self._board.post(awaited, [])
        if "error" in (verdict := self._verdict.result()):
            raise self._error(verdict)
        return verdict["result"]

    def _vote(self, value: Any, decide: Callable[[list[Any]], Any]) -> None:
        if self._me != 0:
            self._board.post(f"{self._key}/votes/{self._me}", [value])
            self._wait(self._verdict, self._watch_leader)
            return
        votes = threads.start("collecting votes", self._collect)
        if self._wait(votes, self._watch_voters):
            self._board.post(f"{self._key}/verdict", {"result": decide([value, *votes.result()])})

    def _collect(self) -> list[Any]:
        """The other processes' votes. An empty one only wakes this thread, when the phase has failed."""
        votes: dict[int, list[Any]] = {}
        while missing := [process for process in range(1, self._count) if process not in votes]:
            self._awaited_vote = key = f"{self._key}/votes/{missing[-1]}"
            if self._verdict.done() or not (vote := self._board.wait(key)):
                return []
            votes |= {missing[0]: vote} if len(missing) == 1 else self._board.by_process(f"{self._key}/votes")
        self._awaited_vote = None
        return [votes[process][0] for process in range(1, self._count)]

    def _wait(self, future: Future[Any], watch: Callable[[bool], None]) -> bool:
        """Returns False if the verdict comes first. `watch` is told when this process has given a sign."""
        first = concurrent.futures.FIRST_COMPLETED
        while not concurrent.futures.wait({future, self._verdict}, _TICK_SECONDS, first).done:
            if pulsed := self._count > 1 and self._pulse.is_due():
                self._board.post(f"{self._key}/pulses/{self._me}", clock.now(), replace=True)
            watch(pulsed)
        return not self._verdict.done()

    def _watch_own_work(self, pulsed: bool) -> None:
        if self._is_shared:
            self._require_living()
        progress = self.progress
        silence = clock.now() - max(self._started, progress.last_advance)
        late = f"Process {self._me} has made no progress for {silence:.0f} s while {self._name}"
        if silence > self._timeout:
            error = errors.StallError(f"{late} (checkpoint_timeout_seconds is {self._timeout:g}).")
            raise error.blaming([self._me] if self._is_shared else [], "hung")
        if not self._report.is_due():
            return
        if silence > self._report.seconds * 0.9:
            logger.warning("%s.", late)
        elif progress.total_bytes:
            done, total = format_bytes(progress.done_bytes), format_bytes(progress.total_bytes)
            logger.info("Still %s: %s of %s on process %d.", self._name, done, total, self._me)

    def _require_living(self) -> None:
        for process in sorted(dead_processes) if self._count > 1 else ():
            if self._board.peek(f"{self._key}/votes/{process}") is None:
                raise errors.StallError(f"Process {process} died while {self._name}.").blaming(
                    [process], "died"
                )

    def _watch_leader(self, pulsed: bool) -> None:
        if 0 in dead_processes:
            self._require_living()
        if pulsed:
            self._require_signs([0], {0: self._board.peek(f"{self._key}/pulses/0")})

    def _watch_voters(self, pulsed: bool) -> None:
        self._require_living()
        if not self._report.is_due():
            return
        voted = self._board.by_process(f"{self._key}/votes")
        if missing := [process for process in range(1, self._count) if process not in voted]:
            self._require_signs(missing, self._board.by_process(f"{self._key}/pulses"))
            waited = clock.now() - self._started
            logger.warning("Waiting for %s while %s (%.0f s).", name_processes(missing), self._name, waited)

    def _require_signs(self, processes: list[int], pulses: Mapping[int, Any]) -> None:
        """Bounds the wait for absent processes. Those that are in the phase time their own work."""
        now = clock.now()
        for process in processes:
            if self._pulses.setdefault(process, (None, self._started))[0] != pulses.get(process):
                self._pulses[process] = (pulses.get(process), now)
        if absent := [process for process in processes if now - self._pulses[process][1] > self._timeout]:
            raise errors.HangError(
                f"{name_processes(absent).capitalize()} did not answer for {self._timeout:g} s "
                f"(checkpoint_timeout_seconds) while {self._name}."
            ).blaming(absent, "hung")

    def _error(self, verdict: dict[str, Any]) -> errors.CheckpointError:
        error = errors.from_record(verdict["error"])
        speaks_for_itself = self._count == 1 and isinstance(error, errors.UsageError)
        if not (speaks_for_itself or isinstance(error, errors.StallError)):
            who = f"Process {verdict['process']} failed" if self._count > 1 else "Failed"
            error = errors.from_record(verdict["error"], f"{who} while {self._name}: ")
        error.names_process = True
        return error


class _Every:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._last = seconds, clock.now()

    def is_due(self) -> bool:
        due = clock.now() - self._last > self.seconds
        if due:
            self._last = clock.now()
        return due


def _cause(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, errors.CheckpointError) else error


def name_processes(processes: list[int]) -> str:
    """[1, 3] -> "processes 1, 3"."""
    shown = ", ".join(map(str, processes[:8])) + (f" and {len(processes) - 8} more" * (len(processes) > 8))
    return f"process {shown}" if len(processes) == 1 else f"processes {shown}"
