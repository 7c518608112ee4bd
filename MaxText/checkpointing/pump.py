"""Runs many small reads or writes at once, within a bound on the bytes in transit."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from ..runtime import threads
from ..runtime.agreement import Progress

T = TypeVar("T")

_BATCH_BYTES = 2 * 2**20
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

    def run(self, items: Iterable[tuple[int, T]], job: Callable[[list[T]], Iterable[Any] | None]) -> None:
        """Runs `job` on batches of `items`, which come with their sizes in bytes.

        A job may return futures; its bytes are in transit until these are done, but its thread is free.
        """
        running: collections.deque[tuple[int, Future[Any]]] = collections.deque()
        started, in_transit, done = time.monotonic(), 0, 0

        def window() -> float:
            rate = max(_SLOWEST_BYTES_PER_SECOND, done / (time.monotonic() - started + 1e-6))
            return min(self.memory, rate * self.timeout / 4)

        def finish_oldest() -> None:
            nonlocal in_transit, done
            nbytes, task = running[0]
            for future in task.result() or ():
                future.result()
            running.popleft()
            in_transit, done = in_transit - nbytes, done + nbytes
            self.progress.advance(nbytes)

        try:
            for nbytes, batch in _batches(items, min(_BATCH_BYTES, window())):
                while running and in_transit + nbytes > window():
                    finish_oldest()
                if len(running) >= self.threads:
                    running[-self.threads][1].result()
                self.progress.advance()
                running.append((nbytes, threads.submit(job, batch)))
                in_transit += nbytes
            while running:
                finish_oldest()
        finally:  # nothing may still be writing when the caller cleans up
            for _, task in running:
                for future in () if task.exception() else task.result() or ():
                    with contextlib.suppress(Exception):
                        future.result()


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
