"""One pool of daemon threads for all background work.

`ThreadPoolExecutor` will not do: Python joins its threads at exit, so one stalled read would hang the
process, and it refuses new work once the main thread has ended, when a last save may still be running.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = queue.SimpleQueue()
_idle = threading.Semaphore(0)


def submit(function: Callable[..., T], *args: Any) -> Future[T]:
    """Starts `function(*args)` at once, on an idle thread or a new one."""
    future: Future[T] = Future()
    _tasks.put((future, function, args))
    if not _idle.acquire(blocking=False):
        # Some Python versions start no thread during exit; the task then waits for a spare one.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_serve, name="maxtext-worker", daemon=True).start()
    return future


def keep_spare(count: int) -> None:
    """Makes sure that the pool has `count` threads beyond those that are busy."""
    together = threading.Barrier(count)
    for future in [submit(together.wait) for _ in range(count)]:
        future.result()


def _serve() -> None:
    while True:
        _run(*_tasks.get())


def _run(future: Future[Any], function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # The thread counts as idle before the caller wakes, or a quick caller would start one more.
    try:
        result = function(*args)
    except BaseException as error:
        _idle.release()
        future.set_exception(error)
    else:
        _idle.release()
        future.set_result(result)
