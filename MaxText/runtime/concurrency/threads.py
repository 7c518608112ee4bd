"""One pool of daemon threads for all background work. A thread bears the name of the work that it is doing.

`ThreadPoolExecutor` will not do: Python joins its threads at exit, so one stalled read would hang the
process, and it refuses new work once the main thread has ended, when a last save may still be running.
"""

import collections
import contextlib
import functools
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ..log import logger

T = TypeVar("T")


class _Task(NamedTuple):
    name: str
    future: Future[Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]


_tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
_idle = threading.Semaphore(0)
_bounded_waits = collections.Counter[int]()

IDLE = "maxtext: idle"


def start(name: str, function: Callable[..., T], *args: Any) -> Future[T]:
    """Starts `function(*args)` at once. The caller owns the future, and must look at its outcome."""
    future: Future[T] = Future()
    _tasks.put(_Task(name, future, function, args))
    if not _idle.acquire(blocking=False):
        # Some Python versions start no thread during exit; the task then waits for a spare one.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_serve, daemon=True).start()
    return future


def start_service(name: str, function: Callable[..., object], *args: Any) -> Future[None]:
    """As `start`, for work whose result nobody needs. If it fails, that is logged."""

    def logged() -> None:
        try:
            function(*args)
        except Exception:
            logger.exception("The background thread %r failed.", name)

    return start(name, logged)


def keep_spare(count: int) -> None:
    """Makes sure that the pool has `count` threads beyond those that are busy."""
    together = threading.Barrier(count)
    for future in [start("spare", together.wait) for _ in range(count)]:
        future.result()


@contextlib.contextmanager
def bounded_wait() -> Iterator[None]:
    """Marks a wait that has a deadline of its own, so that a watchdog leaves this thread alone."""
    _bounded_waits[threading.get_ident()] += 1
    try:
        yield
    finally:
        _bounded_waits[threading.get_ident()] -= 1


def is_in_bounded_wait(thread: int) -> bool:
    return _bounded_waits[thread] > 0


def stacks() -> str:
    """Where each thread of this process is, but for the idle ones of the pool."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(ident, ident)!r}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if names.get(ident) != IDLE
    )


def _serve() -> None:
    while True:
        _run(_tasks.get())


def _run(task: _Task) -> None:
    thread = threading.current_thread()
    thread.name = f"maxtext: {task.name}"
    report: Callable[[Any], None]
    try:
        report, outcome = task.future.set_result, task.function(*task.args)
    except BaseException as error:
        report, outcome = task.future.set_exception, error
    thread.name = IDLE
    _idle.release()  # before the caller wakes, or a quick caller would start one more thread
    report(outcome)


def _forget_threads() -> None:
    """A forked child has none of them."""
    global _tasks, _idle
    _tasks, _idle = queue.SimpleQueue(), threading.Semaphore(0)


def after_fork(callback: Callable[[], object]) -> None:
    """Has every forked child call `callback` first. Windows cannot fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


after_fork(_forget_threads)


def once(build: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, which would let racing first calls each build a value of their own."""
    lock, cached = threading.Lock(), functools.cache(build)

    @functools.wraps(build)
    def get() -> T:
        if cached.cache_info().currsize:  # with no lock, which a forked child may find held
            return cached()
        with lock:
            return cached()

    return get
