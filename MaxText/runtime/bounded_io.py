"""Runs many small reads or writes at once, within a bound on the bytes in transit."""

import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from . import threads
from .agreement import Progress

T = TypeVar("T")
Job = Callable[[list[T]], Iterable[Any] | None]

_BATCH_BYTES = 4 * 2**20
_BATCH_ITEMS = 512
_SLOWEST_BYTES_PER_SECOND = 2**20


@dataclasses.dataclass(frozen=True)
class Pump:
    """The limits on one stream of jobs."""

    memory: int
    """Bytes in transit. One job may always run, however large."""
    threads: int
    timeout: float
    """Jobs in transit tend to finish together, so on slow storage fewer are started: progress must show
    well within this time."""
    progress: Progress

    def run(self, items: Iterable[tuple[int, T]], job: Job[T]) -> None:
        """Runs `job` on batches of `items`, which come with their sizes in bytes.

        A job may return futures; its bytes are in transit until these are done, but its thread is free.
        The first error ends the stream, and is raised once nothing is running any more.
        """
        _Stream(self, items, job).run()


class _Stream(Generic[T]):
    """Each thread fetches its own next batch. To hand them out from one thread leaves the cores idle."""

    def __init__(self, pump: Pump, items: Iterable[tuple[int, T]], job: Job[T]) -> None:
        self._pump, self._job = pump, job
        self._started, self._in_transit, self._done = time.monotonic(), 0, 0
        self._batches = _batches(items, min(_BATCH_BYTES, self._window()))
        self._turn, self._room = threading.Lock(), threading.Condition()
        self._errors: list[BaseException] = []
        # The size and the futures of a job, or None from a thread that has ended.
        self._unfinished: queue.SimpleQueue[tuple[int, Iterable[Any]] | None] = queue.SimpleQueue()

    def run(self) -> None:
        working = self._pump.threads
        for _ in range(working):
            threads.submit(self._work)
        try:
            while working:
                if unfinished := self._unfinished.get():
                    self._finish(*unfinished)
                else:
                    working -= 1
        except BaseException as interrupt:
            self._fail(interrupt)
            raise
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        try:
            while self._run_next():
                pass
        except BaseException as error:
            self._fail(error)
        self._unfinished.put(None)

    def _run_next(self) -> bool:
        with self._turn:
            if self._errors or not (found := next(self._batches, None)) or not self._admit(found[0]):
                return False
        nbytes, batch = found
        if futures := self._job(batch):
            self._unfinished.put((nbytes, futures))
        else:
            self._finish(nbytes, ())
        return True

    def _window(self) -> float:
        rate = max(_SLOWEST_BYTES_PER_SECOND, self._done / (time.monotonic() - self._started + 1e-6))
        return min(self._pump.memory, rate * self._pump.timeout / 4)

    def _admit(self, nbytes: int) -> bool:
        with self._room:
            while self._in_transit and self._in_transit + nbytes > self._window() and not self._errors:
                self._room.wait()
            self._in_transit += nbytes
            self._pump.progress.advance()
            return not self._errors

    def _finish(self, nbytes: int, futures: Iterable[Any]) -> None:
        for future in futures:
            self._attempt(future.result)
        with self._room:
            self._in_transit, self._done = self._in_transit - nbytes, self._done + nbytes
            self._attempt(self._pump.progress.advance, nbytes)
            self._room.notify()

    def _attempt(self, function: Callable[..., object], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self._room:
            self._errors.append(error)
            self._room.notify()


def _batches(items: Iterable[tuple[int, T]], most: float) -> Iterator[tuple[int, list[T]]]:
    batch: list[T] = []
    total = 0
    for nbytes, item in items:
        if batch and (total + nbytes > most or len(batch) == _BATCH_ITEMS):
            yield total, batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield total, batch


def for_each(items: Iterable[T], function: Callable[[T], Any], progress: Progress | None = None) -> list[Any]:
    """`map`, with enough requests in flight to hide a bucket's latency."""
    running: list[Future[Any]] = []
    for item in items:
        if len(running) >= 16:
            running[-16].result()
            if progress:
                progress.advance()
        running.append(threads.submit(function, item))
    return [future.result() for future in running]
