"""How long work shows that it is alive, and learns that it is no longer wanted."""

import concurrent.futures

from . import clock


class Progress:
    """Shared between the threads that do a piece of work and the one that watches it."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self.done_bytes = 0
        self.last_advance = clock.now()
        self.cancelled = False

    def advance(self, nbytes: int = 0) -> None:
        """Raises `CancelledError` once the work is no longer wanted."""
        if self.cancelled:
            raise concurrent.futures.CancelledError
        self.done_bytes += nbytes
        self.touch()

    def touch(self) -> None:
        """For work that must go on to its end even then."""
        self.last_advance = clock.now()
