"""A file that only grows, on a disk or in a bucket, made durable in the background."""

import os
import threading
import time

from ..runtime import threads
from ..runtime.log import logger
from ..runtime.storage import Location

_LEAST_REST_SECONDS = 1.0  # a bucket takes one write a second to an object
_REST_FACTOR = 10


class Journal:
    """On a disk each entry is written at once. An object cannot be appended to, so it is uploaded whole, the
    less often the longer that takes. A failure costs a warning, not the run."""

    def __init__(self, location: Location, contents: bytes) -> None:
        """Replaces the file; so a job that we superseded, and that still has it open, no longer
        reaches it."""
        location.write_bytes(contents)
        self.location = location
        self._file = None if location.is_bucket else open(location.path, "ab", buffering=0)  # noqa: SIM115
        self._durable = contents if location.is_bucket else b""
        self._pending: list[bytes] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._warned = False
        self._background = threads.submit(self._keep_up)

    def append(self, entry: bytes) -> None:
        with self._lock:
            self._pending.append(entry)
            if self._file:
                try:
                    self._file.write(entry)
                except OSError as error:
                    self._warn(error)

    def pending(self) -> list[bytes]:
        """The entries that a crash might still lose."""
        with self._lock:
            return list(self._pending)

    def close(self) -> None:
        self._closing.set()
        self._background.result()
        if self._file:
            self._file.close()

    def _keep_up(self) -> None:
        rest, closing = _LEAST_REST_SECONDS, False
        while not closing:
            closing = self._closing.wait(rest)
            started = time.monotonic()
            if entries := self.pending():
                try:
                    self._persist(entries)
                except OSError as error:
                    self._warn(error)
            rest = max(_LEAST_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))

    def _persist(self, entries: list[bytes]) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        else:
            contents = b"".join([self._durable, *entries])
            self.location.write_bytes(contents)
            self._durable = contents
        with self._lock:
            del self._pending[: len(entries)]

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            logger.warning("Could not write to %s: %s", self.location, error)
        self._warned = True
