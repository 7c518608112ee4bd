"""A file that only grows, on a disk or in a bucket, written in the background."""

import os
import threading
import time

from .concurrency import clock, threads
from .log import logger
from .storage import Location

_LEAST_REST_SECONDS = 1.0  # a bucket takes one write a second to an object
_REST_FACTOR = 10
_MOST_LAG_SECONDS = 30.0
_GROWTH = 1 / 4


class Journal:
    """On a disk each entry is written at once, and synced soon. A failed write is tried again.

    In a bucket each addition makes a new object, so entries are gathered until they add a quarter to the
    file, or for half a minute.
    """

    def __init__(self, location: Location, contents: bytes) -> None:
        """Replaces the file, so that a superseded job that still has it open no longer reaches it."""
        location.write_bytes(contents)
        self.location = location
        self._file = open(location.path, "ab", buffering=0) if location.capabilities.file_system else None  # noqa: SIM115
        self._size = len(contents)  # of what is durable
        self._pending: list[bytes] = []
        self._written = 0  # bytes of the pending entries, to the file
        self._wake = threading.Event()
        self._closing = self._warned = False
        self._background = threads.start_service("writing metrics", self._keep_up)

    def append(self, entry: bytes) -> None:
        self._pending.append(entry)
        self._wake.set()

    def pending(self) -> list[bytes]:
        """The entries that a crash might still lose. After `close`, those that could not be written."""
        return list(self._pending)

    def abandon(self) -> None:
        """For a job whose file now belongs to a newer one."""
        self._pending = []

    def close(self, timeout: float) -> None:
        if self._closing:
            return
        self._closing = True
        self._wake.set()
        if clock.finishes(self._background, timeout):
            self._background.result()
        else:
            logger.warning("Writing the last of %s made no progress for %g s.", self.location, timeout)

    def _keep_up(self) -> None:
        last, rest, closing = time.monotonic(), _LEAST_REST_SECONDS, False
        while not closing:
            self._wake.wait(_LEAST_REST_SECONDS)
            self._wake.clear()
            closing, entries, started = self._closing, self.pending(), time.monotonic()
            try:
                while self._file and (unwritten := b"".join(entries)[self._written :]):
                    self._written += self._file.write(unwritten)  # A disk that fills up takes only a part.
                if entries and (closing or (started - last > rest and self._is_due(entries, started - last))):
                    last = started
                    self._make_durable(entries)
                    rest = max(_LEAST_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            except OSError as error:
                self._warn(error)
        if self._file:
            self._file.close()

    def _is_due(self, entries: list[bytes], lag: float) -> bool:
        return bool(self._file) or lag > _MOST_LAG_SECONDS or sum(map(len, entries)) >= _GROWTH * self._size

    def _make_durable(self, entries: list[bytes]) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        else:
            self._upload(b"".join(entries))
        del self._pending[: len(entries)]
        self._written = 0

    def _upload(self, data: bytes) -> None:
        try:
            landed = self.location.size() - self._size  # a try that seemed to fail may have succeeded
        except FileNotFoundError:
            landed = -1
        if not 0 <= landed <= len(data) or (landed and not self._ends_with(data[:landed])):
            self._warn("someone else has replaced or removed it, so it is left alone.")
            return
        if landed < len(data):
            self.location.append(data[landed:])
        self._size += len(data)

    def _ends_with(self, data: bytes) -> bool:
        return self.location.read_range(self._size, len(data)) == data

    def _warn(self, problem: object) -> None:
        if not self._warned:
            logger.warning("Could not write to %s: %s", self.location, problem)
        self._warned = True
