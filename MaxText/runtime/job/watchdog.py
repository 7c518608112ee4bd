"""Ending a job whose loop has stopped, and never one that is only slow.

On every process:

1. The loop says what it begins: a step, a batch, an evaluation. All processes say the same things in turn.
2. A thread counts the seconds since then. It starts over while the loop waits for a save or a restore, which
   has its own deadline, and while the process is at work compiling or starting up.
3. After a quarter of the limit, or half a minute, it posts where the loop is. Quick steps post nothing.
4. At the limit it reads the others' posts. If one is compiling, or is behind and within its own limit, it
   waits on. Otherwise it fails the job, and names those that are behind.
"""

import contextlib
import faulthandler
import math
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ..concurrency import clock, threads
from ..errors import CheckpointError, HangError, UsageError
from .agreement import name_processes
from .failure import FailureWatch

_UNMEASURED_SECONDS = 1800.0
_LEAST_SECONDS = 120.0
_TIMES_THE_SLOWEST = 10
_MOST_WORK_SECONDS = 4 * 3600.0
_WORKING_SHARE_OF_A_CORE = 0.05
_LAST_RESORT_SECONDS = 900.0
_COMPILING = "/jax/core/compile/"
_HELPER = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
lines, dumps = [], 0
for line in sys.stdin.buffer:
    if line == b"alive\\n":
        lines, dumps = [], 0
    elif (dumps := dumps + line.startswith(b"Timeout")) == 1:
        lines.append(line)
    elif dumps == 3:
        try:
            os.write(2, b"ERROR: Native code hangs with Python's lock held. " + b"".join(lines))
        finally:
            os.kill(int(sys.argv[1]), 9)
"""


class _Task(NamedTuple):
    number: int
    what: str
    began: float
    seconds: float | None
    is_start_up: bool
    is_unknown: bool = False


class Watchdog(FailureWatch):
    """A `FailureWatch` that also ends the job when its loop hangs, inside XLA or anywhere else.

        with checkpointing.Watchdog() as watchdog:
            state = restore_or_create()
            for step in range(start, steps):
                watchdog.begin(f"step {step}")
                state = train_step(state, next(batches))

    The job then says which process is late, prints every thread's stack, and ends with status 1. The time
    until the first `begin` counts as start-up. Compiling and start-up are not cut short while the process
    uses its CPU, for up to four hours. Waiting for a save or a restore does not count.

    Args:
        timeout_seconds: the most that may pass between two calls of `begin`. With None it is ten times the
            longest so far, at least 2 minutes, and half an hour until the first is measured. 0 is off.

    Raises:
        UsageError: `timeout_seconds` is negative.
    """

    def __init__(self, timeout_seconds: float | None = None) -> None:
        if timeout_seconds is not None and not timeout_seconds >= 0:
            raise UsageError(f"timeout_seconds must be None, or 0 or more, not {timeout_seconds!r}.")
        super().__init__()
        self._timeout, self._loop = timeout_seconds, threading.get_ident()
        self._task = _Task(0, "the start-up", clock.now(), None, True)
        self._slowest: dict[str, float] = {}
        self._excused = 0.0  # of the present task's seconds
        self._compiling, self._dismissed = 0, threading.Event()
        self._counter = threads.start_service("watchdog", self._guard) if timeout_seconds != 0 else None

    def begin(self, what: str = "a step", *, seconds: float | None = None, start_up: bool = False) -> None:
        """Starts the count anew. It costs no I/O. All processes make the same calls.

        Args:
            what: names the work in a message. Work whose names differ only in their numbers is of one kind,
                and the first of a kind counts as not measured.
            seconds: a limit for this work alone, in place of the general one.
            start_up: whether it is like a start-up: not measured, and in order while it uses the CPU.
        """
        last, now = self._task, clock.now()
        if not last.is_start_up:
            kind = _kind(last.what)
            self._slowest[kind] = max(self._slowest.get(kind, 0), now - last.began - self._excused)
        self._loop, self._excused = threading.get_ident(), 0
        self._task = _Task(last.number + 1, what, now, seconds, start_up)

    def pulse(self, what: str) -> None:
        """`begin`, for a program that says nothing of its work, which may be a step or hours of evaluation.

        Without a time-out of the user's, only half an hour with no sign of work is a hang.
        """
        self.begin(what, start_up=self._task.number == 0)
        self._task = self._task._replace(is_unknown=not self._timeout)

    def dismiss(self) -> None:
        self._dismissed.set()
        if self._counter:
            self._counter.result()
        super().dismiss()

    def _limit(self, task: _Task) -> float:
        if self._timeout:
            return self._timeout
        if task.is_start_up or _kind(task.what) not in self._slowest:
            return _UNMEASURED_SECONDS
        least = _UNMEASURED_SECONDS if task.is_unknown else _LEAST_SECONDS
        return max(least, _TIMES_THE_SLOWEST * max(self._slowest.copy().values()))

    def _guard(self) -> None:
        # The error is that of a coordinator that is gone.
        with self._noticing_compiles(), contextlib.suppress(CheckpointError):
            with _last_resort() as renew:  # which must not cut short a save that is left to finish
                verdict = self._count_seconds(renew)
            if verdict:
                self.fail(verdict)

    def _count_seconds(self, renew_last_resort: Callable[[float], None]) -> HangError | None:
        """Returns what has hung, or None once it is dismissed."""
        tick = min(0.5, (self._timeout or math.inf) / 8)
        task, age, silence, posted, cpu = self._task, 0.0, 0.0, -math.inf, time.process_time()
        place: list[tuple[str, int]] = []
        # Ticks are counted, and not the clock: a job that was suspended as a whole has not hung.
        while not self._dismissed.wait(tick):
            clock.now()  # which `begin` goes by, and which runs only while it is read
            limit = self._limit(self._task)
            renew_last_resort((self._task.seconds or limit) + _LAST_RESORT_SECONDS)
            if task is not self._task:
                if posted > 0:
                    self._post(None)
                task, age, silence, posted = self._task, 0.0, 0.0, -math.inf
                continue
            cpu, used = time.process_time(), time.process_time() - cpu
            may_work = (self._compiling or task.is_start_up or task.is_unknown) and age < _MOST_WORK_SECONDS
            works = bool(may_work) and used > _WORKING_SHARE_OF_A_CORE * tick
            if task.is_unknown:
                place, last_place = _place_of(self._loop), place
                works = works or place != last_place or "subprocess" in (module for module, _ in place)
            age, silence = age + tick, silence + tick
            if works or threads.is_in_bounded_wait(self._loop):
                silence, self._excused = 0, self._excused + tick
            patient = silence <= (task.seconds or limit)
            soonest = min(limit, task.seconds or limit, _LEAST_SECONDS)
            if age < soonest / 4 or age - posted < soonest / 8:
                continue
            posted, mine = (
                age,
                {"number": task.number, "what": task.what, "patient": patient, "works": works},
            )
            self._post(mine)
            if not patient and (verdict := self._verdict(mine, silence)):
                return verdict
        return None

    def _post(self, place: dict[str, Any] | None) -> None:
        if self._count > 1:
            self._board.post(f"{self._key}/places/{self._process}", place, replace=True)

    def _verdict(self, mine: dict[str, Any], seconds: float) -> HangError | None:
        posts = self._board.by_process(f"{self._key}/places") if self._count > 1 else {}
        places = {process: place for process, place in (posts | {self._process: mine}).items() if place}
        if any(x["works"] or (x["patient"] and x["number"] < mine["number"]) for x in places.values()):
            return None
        first = min(places.values(), key=lambda place: place["number"])
        late = sorted(process for process, place in places.items() if place["number"] == first["number"])
        text = f"{name_processes(late).capitalize()} made no progress in {first['what']}"
        text += f" (given up after {seconds:.0f} s; see step_timeout_seconds)."
        if ahead := sorted(places.keys() - set(late)):
            text += f" Waiting further on: {name_processes(ahead)}."
        if silent := sorted(set(range(self._count)) - places.keys()):
            text += f" No word from {name_processes(silent)}, which may be frozen."
        return HangError(text).blaming(silent or (late if ahead else []), "hung")

    @contextlib.contextmanager
    def _noticing_compiles(self) -> Iterator[None]:
        """JAX reports the start of tracing, lowering or compiling as a scalar, and its end as a duration."""
        lock = threading.RLock()

        def listener(change: int) -> Any:
            def listen(event: str, value: float, **details: Any) -> None:
                with lock:
                    self._compiling = max(0, self._compiling + change * event.startswith(_COMPILING))

            return listen

        jax.monitoring.register_scalar_listener(began := listener(1))
        jax.monitoring.register_event_duration_secs_listener(ended := listener(-1))
        try:
            yield
        finally:
            with contextlib.suppress(AssertionError, ValueError):  # The program has cleared JAX's listeners.
                jax.monitoring.unregister_scalar_listener(began)
            with contextlib.suppress(AssertionError, ValueError):
                jax.monitoring.unregister_event_duration_listener(ended)


def _place_of(thread: int) -> list[tuple[str, int]]:
    """The module and the line of each of its frames."""
    frame = sys._current_frames().get(thread)
    return (
        [(x.f_globals.get("__name__", ""), line) for x, line in traceback.walk_stack(frame)] if frame else []
    )


def _kind(what: str) -> str:
    return "".join(char for char in what if not char.isdigit())


@contextlib.contextmanager
def _last_resort() -> Iterator[Callable[[float], None]]:
    """For native code that hangs with Python's lock held, when no thread of ours can run.

    Yields a function that says that Python runs, and for how many seconds it may not. faulthandler's timer
    needs no lock, but counts a suspension. However long that was, it yields one dump of the stacks. So the
    dumps go to a helper process, which kills this one at the third in a row.
    """
    command = [sys.executable, "-I", "-S", "-c", _HELPER, str(os.getpid())]
    helper = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    pipe: Any = helper.stdin

    def renew(seconds: float) -> None:
        if os.getpid() == 1:  # Nothing inside a container can kill its first process.
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
            return
        faulthandler.dump_traceback_later(seconds / 3, repeat=True, file=pipe)
        with contextlib.suppress(OSError):  # someone has killed the helper
            pipe.write(b"alive\n")

    with helper:
        try:
            yield renew
        finally:
            faulthandler.cancel_dump_traceback_later()
            helper.kill()  # A forked child may hold the pipe open.
