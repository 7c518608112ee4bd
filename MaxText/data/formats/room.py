"""Whether the cache folder can hold the indexes and copies of a corpus, judged before the work is done."""

from collections.abc import Callable, Iterable, Iterator

from ...runtime.errors import UsageError
from ...runtime.log import format_bytes
from ...runtime.storage import DiskLocation, Location
from .indexed import ENTRY_BYTES
from .records import CONVERT, Record

SAMPLE_BYTES = 32 << 20


class Room:
    """How much a file swells is known only by reading it, so the first records stand for the whole corpus."""

    def __init__(self, cache: DiskLocation, stored_bytes: int) -> None:
        self._cache, self._unread = cache, stored_bytes
        self._read = self._written = 0
        self._is_judged = False

    def watch(
        self, location: Location, records: Iterable[Record], copy: bool, share_read: Callable[[], float]
    ) -> Iterator[Record]:
        """Passes on the records of a file. `share_read` says how far its scan has come, from 0 to 1."""
        for record in records:
            self._written += ENTRY_BYTES + copy * len(record.payload)
            if self._written >= SAMPLE_BYTES and not self._is_judged:
                here = share_read() * location.size()
                self._judge(location, (self._unread - here) * self._written / max(1, self._read + here))
            yield record

    def expect_whole_copies(self, location: Location) -> None:
        if not self._is_judged:
            self._judge(location, self._unread)

    def finish(self, stored_bytes: int, scanned: bool) -> None:
        self._unread -= stored_bytes
        self._read += stored_bytes * scanned

    def refusal(self, location: Location, state: str) -> UsageError:
        return UsageError(
            f"{location} and the files after it need an index or a copy in data_cache_dir={self._cache}, "
            f"which {state}. Choose a folder with more room, or convert them once to ArrayRecord, which is "
            f"read in place from a disk or gs://: {CONVERT}"
        )

    def _judge(self, location: Location, needed: float) -> None:
        self._is_judged = True
        self._cache.make_folder()
        if (free := self._cache.free_bytes()) is not None and needed > free:
            state = f"has {format_bytes(free)} free where about {format_bytes(needed)} are needed"
            raise self.refusal(location, state)
