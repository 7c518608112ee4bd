"""Erasing what a run no longer needs, on a thread of its own, so that no save waits for it."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future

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

    def __init__(self, guard: Callable[[], None]) -> None:
        """`guard` raises if the folder is no longer this launch's."""
        self._guard, self._progress = guard, Progress()
        self._jobs: dict[Location, Future[None]] = {}

    def add(self, folder: Location, erase: Callable[[Progress], None]) -> None:
        self._jobs = {other: job for other, job in self._jobs.items() if not job.done()}
        before = list(self._jobs.values())[-1:]
        self._jobs[folder] = threads.start_service("erasing old steps", self._run, before, folder, erase)

    def _run(self, before: list[Future[None]], folder: Location, erase: Callable[[Progress], None]) -> None:
        concurrent.futures.wait(before)
        try:
            self._progress.advance()
            self._guard()
            erase(self._progress)
        except (SupersededError, concurrent.futures.CancelledError):
            pass  # it is the next launch's to clear
        except OSError as error:
            logger.warning("%s could not be deleted, and stays for now: %s", folder, error)

    def pending(self) -> list[Location]:
        return [folder for folder, job in self._jobs.items() if not job.done()]

    @threads.bounded_wait()
    def wait(self, silence: float, progress: Progress | None = None, most: float = float("inf")) -> None:
        """Waits until all is erased, nothing has moved for `silence` seconds, or `most` have passed."""
        started = clock.now()
        while concurrent.futures.wait(self._jobs.values(), min(most, _TICK_SECONDS)).not_done:
            if progress:
                progress.advance()
            if clock.now() - started >= most:
                return
            if clock.now() - max(started, self._progress.last_advance) > silence:
                logger.warning("Deleting old steps has made no progress for %g s.", silence)
                return

    def stop(self) -> None:
        self._progress.cancelled = True
