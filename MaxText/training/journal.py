"""A file that only grows, on a disk or in a bucket, written in the background."""

import os
import threading
import time

from ..runtime import threads
from ..runtime.log import logger
from ..runtime.storage import Location

_LEAST_REST_SECONDS = 1.0  # a bucket takes one write a second to an object
_REST_FACTOR = 10


class Journal:
    """On a disk each entry is written at once, and synced soon. An object cannot be appended to, so it is
    uploaded whole, the less often the longer that takes. Storage that fails or hangs costs a warning."""

    def __init__(self, location: Location, contents: bytes) -> None:
        """Replaces the file, so that a superseded job that still has it open no longer reaches it."""
        location.write_bytes(contents)
        self.location = location
        self._file = open(location.path, "ab", buffering=0) if location.capabilities.file_system else None  # noqa: SIM115
        self._uploaded = b"" if self._file else contents
        self._pending: list[bytes] = []
        self._written = 0  # of the pending entries, to the file
        self._wake = threading.Event()
        self._closing = self._warned = False
        self._background = threads.start_service("writing metrics", self._keep_up)

    def append(self, entry: bytes) -> None:
        self._pending.append(entry)
        self._wake.set()

    def pending(self) -> list[bytes]:
        """The entries that a crash might still lose."""
        return list(self._pending)

    def abandon(self) -> None:
        """For a job whose file now belongs to a newer one."""
        self._pending = []

    def close(self, timeout: float) -> None:
        self._closing = True
        self._wake.set()
        try:
            self._background.result(timeout)
        except TimeoutError:
            logger.warning("Writing the last of %s made no progress for %g s.", self.location, timeout)

    def _keep_up(self) -> None:
        due, closing = time.monotonic() + _LEAST_REST_SECONDS, False
        while not closing:
            self._wake.wait(_LEAST_REST_SECONDS)
            self._wake.clear()
            closing, entries, started = self._closing, self.pending(), time.monotonic()
            try:
                if self._file:
                    self._file.write(b"".join(entries[self._written :]))
                    self._written = len(entries)
                if entries and (closing or started > due):
                    self._make_durable(entries)
                    due = started + max(_LEAST_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            except OSError as error:
                if not self._warned:
                    logger.warning("Could not write to %s: %s", self.location, error)
                self._warned = True
        if self._file:
            self._file.close()

    def _make_durable(self, entries: list[bytes]) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        else:
            contents = b"".join([self._uploaded, *entries])
            self.location.write_bytes(contents)
            self._uploaded = contents
        del self._pending[: len(entries)]
        self._written = 0
