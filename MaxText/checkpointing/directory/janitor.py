"""Erasing what a run no longer needs, on one thread of its own, so that no save waits for it."""

import concurrent.futures
import threading
from collections.abc import Callable

from ...runtime.concurrency import clock, threads
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import SupersededError
from ...runtime.log import logger
from ...runtime.storage import Location

_TICK_SECONDS = 0.25


class Janitor:
    """Does one job after another.

    What cannot be erased costs a warning, and is tried again by the next launch.
    """

    def __init__(self, guard: Callable[[], object]) -> None:
        """`guard` raises if the folder is no longer this launch's."""
        self._guard, self._progress = guard, Progress()
        self._jobs: dict[Location, Callable[[Progress], object]] = {}
        self._changed = threading.Condition()

    def add(self, folder: Location, erase: Callable[[Progress], object]) -> None:
        with self._changed:
            if not self._jobs:
                threads.start_service("erasing old steps", self._work)
            self._jobs.setdefault(folder, erase)

    def _work(self) -> None:
        while True:
            with self._changed:
                folder, erase = next(iter(self._jobs.items()))
            try:
                self._progress.advance()
                self._guard()
                erase(self._progress)
            except (SupersededError, concurrent.futures.CancelledError):
                pass  # it is the next launch's to clear
            except Exception as error:
                logger.warning("%s could not be deleted, and stays for now: %s", folder, error)
            with self._changed:
                del self._jobs[folder]
                if not self._jobs:
                    self._changed.notify_all()
                    return

    def pending(self) -> list[Location]:
        with self._changed:
            return list(self._jobs)

    @threads.bounded_wait()
    def wait(self, silence: float, progress: Progress | None = None, most: float = float("inf")) -> None:
        """Waits until all is erased, nothing has moved for `silence` seconds, or `most` have passed."""
        started = clock.now()
        with self._changed:
            while not self._changed.wait_for(lambda: not self._jobs, min(most, _TICK_SECONDS)):
                if progress:
                    progress.advance()
                if clock.now() - started >= most:
                    return
                if clock.now() - max(started, self._progress.last_advance) > silence:
                    logger.warning("Deleting old steps has made no progress for %g s.", silence)
                    return

    def stop(self) -> None:
        self._progress.cancelled = True
