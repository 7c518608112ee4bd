"""Running many reads or writes at once, within a bound on the bytes in transit."""

import concurrent.futures
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from . import threads
from .progress import Progress

T = TypeVar("T")
R = TypeVar("R")

_BATCH_ITEMS = 512
_SLOWEST_BYTES_PER_SECOND = 2**20
_MARGIN_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class BoundedIO:
    """The limits on one stream of work."""

    name: str
    """For its threads."""
    memory: int
    """Bytes in transit. One batch may always run, however large."""
    threads: int
    timeout: float = math.inf
    """Batches in transit tend to finish together, so on slow storage fewer are started: progress must show
    well within this time."""
    progress: Progress = dataclasses.field(default_factory=Progress)
    batch_bytes: int = 4 * 2**20

    def run(self, items: Iterable[tuple[int, T]], work: Callable[[list[T]], object]) -> None:
        """Runs `work` on batches of `items`, which come with their sizes in bytes.

        The first error ends the stream, and is raised once nothing is running any more.
        """
        _Stream(self, items, work).run()


class _Stream(Generic[T]):
    """Each thread fetches its own next batch. To hand them out from one thread leaves the cores idle."""

    def __init__(
        self, limits: BoundedIO, items: Iterable[tuple[int, T]], work: Callable[[list[T]], object]
    ) -> None:
        self._limits, self._work = limits, work
        self._started, self._in_transit, self._done = time.monotonic(), 0, 0
        self._batches = _batches(items, self._batch_bytes)
        self._turn, self._room = threading.Lock(), threading.Condition()
        self._errors: list[BaseException] = []
        self._workers: list[concurrent.futures.Future[None]] = []

    def run(self) -> None:
        self._serve()
        try:
            for worker in self._workers:  # which grows while there are batches left
                worker.result()
        except BaseException as interrupt:
            self._fail(interrupt)
            raise
        if self._errors:
            raise self._errors[0]

    def _serve(self) -> None:
        try:
            while self._run_next():
                pass
        except BaseException as error:
            self._fail(error)

    def _run_next(self) -> bool:
        with self._turn:
            if self._errors or not (found := next(self._batches, None)) or not self._admit(found[0]):
                return False
            if len(self._workers) + 1 < self._limits.threads:
                self._workers.append(threads.start(self._limits.name, self._serve))
        nbytes, batch = found
        self._work(batch)
        with self._room:
            self._in_transit, self._done = self._in_transit - nbytes, self._done + nbytes
            self._limits.progress.advance(nbytes)
            self._room.notify()
        return True

    def _window(self) -> float:
        """What the storage has shown that it can move in a quarter of the time-out, or the slowest that we
        expect could move in good time."""
        timeout, rate = self._limits.timeout, self._done / (time.monotonic() - self._started + 1e-6)
        at_least = _SLOWEST_BYTES_PER_SECOND * max(timeout / 4, timeout - _MARGIN_SECONDS)
        return min(self._limits.memory, max(at_least, rate * timeout / 4 if rate else 0))

    def _batch_bytes(self) -> float:
        """While the window is narrow, batches are small, so that every thread can still have one."""
        return min(self._limits.batch_bytes, self._window() / self._limits.threads)

    def _admit(self, nbytes: int) -> bool:
        with self._room:
            while self._in_transit and self._in_transit + nbytes > self._window() and not self._errors:
                self._room.wait()
            self._in_transit += nbytes
            self._limits.progress.advance()
            return not self._errors

    def _fail(self, error: BaseException) -> None:
        with self._room:
            self._errors.append(error)
            self._room.notify()


def _batches(items: Iterable[tuple[int, T]], most: Callable[[], float]) -> Iterator[tuple[int, list[T]]]:
    batch: list[T] = []
    total, limit = 0, most()
    for nbytes, item in items:
        if batch and (total + nbytes > limit or len(batch) == _BATCH_ITEMS):
            yield total, batch
            batch, total, limit = [], 0, most()
        batch.append(item)
        total += nbytes
    if batch:
        yield total, batch


def for_each(items: Iterable[T], function: Callable[[T], R], progress: Progress | None = None) -> list[R]:
    """`map`, with enough requests in flight to hide a bucket's latency."""
    results: dict[int, Any] = {}

    def work(batch: list[tuple[int, T]]) -> None:
        for number, item in batch:
            results[number] = function(item)
            if progress:
                progress.advance()

    requests = BoundedIO("requests", memory=16, threads=16, batch_bytes=1)
    requests.run(((1, entry) for entry in enumerate(items)), work)
    return [results[number] for number in range(len(results))]
