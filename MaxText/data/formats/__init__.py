"""Random access to the records of a file, whatever its format and wherever it lies.

A file is examined once. What that finds is kept in the cache folder, with an index of the records
where the format has none, and a copy of them where they cannot be read in place.
"""

import contextlib
import errno
import hashlib
import json
from collections.abc import Sequence

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.log import format_bytes, logger
from ...runtime.storage import DiskLocation, Location
from . import arrayrecord, detection, indexed, lines, parquet
from .records import Column, Reader, RecordFile
from .room import Room

__all__ = ["Column", "Reader", "RecordFile", "examine", "open_reader"]

_CACHE_VERSION = 2
_LONG_SCAN_BYTES = 1 << 26


def examine(
    locations: Sequence[Location], file_type: str, column: Column, cache: DiskLocation
) -> dict[Location, RecordFile]:
    """Scans, in the given order, the files of which the cache does not know this version.

    `file_type` is a format, `auto` or `detection.BY_NAME`.

    Raises:
        UsageError: a file is not in a format that is read here, a record is broken, or the cache has no room.
    """
    entries = for_each(locations, lambda location: _folder(location, file_type, column, cache))
    folders = dict(zip(locations, entries, strict=True))
    found = {location: _recall(location, column, folder) for location, folder in folders.items()}
    sizes = {location: location.size() for location, known in found.items() if known is None}
    room = Room(cache, sum(sizes.values()))
    for location, size in sizes.items():
        # A host that shares the cache may have scanned it by now.
        known = _recall(location, column, folders[location])
        if known is None and size >= _LONG_SCAN_BYTES:
            logger.info("Indexing %s (%s) in %s", location, format_bytes(size), cache)
        try:
            found[location] = known or _scan(location, file_type, column, folders[location], room)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise room.refusal(location, "is full") from None
        room.finish(size, scanned=known is None)
    return {location: file for location, file in found.items() if file}


def open_reader(file: RecordFile) -> Reader:
    if file.format != "arrayrecord":
        return indexed.Reader(file)
    return arrayrecord.RemoteReader(file) if file.is_remote else arrayrecord.Reader(file)


def _folder(location: Location, file_type: str, column: Column, cache: DiskLocation) -> DiskLocation:
    key = repr((_CACHE_VERSION, str(location), location.version(), file_type, column))
    return cache / hashlib.sha256(key.encode()).hexdigest()[:32]


def _recall(location: Location, column: Column, folder: DiskLocation) -> RecordFile | None:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        facts = json.loads((folder / "summary.json").read_bytes())
        known = RecordFile(str(location), column, folder.path, **facts)
        if all((folder / name).size() == size for name, size in known.cached.items()):
            return known
    return None


def _scan(location: Location, file_type: str, column: Column, folder: DiskLocation, room: Room) -> RecordFile:
    with location.open() as stored, lines.naming_damage(location):
        kind = detection.detect(stored, location, file_type)
        file = RecordFile(str(location), column, folder.path, kind)
        if kind == "arrayrecord":
            file = arrayrecord.examine(file, stored, room)
        elif kind == "parquet":
            table = parquet.Table(file, stored)
            records = room.watch(location, table.scan(), copy=True, share_read=table.share_read)
            file = indexed.build(file, records, copy=True)
        else:
            text, size = lines.Text(stored), location.size()
            copy = not text.is_as_stored
            records = room.watch(location, lines.scan(file, text), copy, lambda: stored.tell() / size)
            with detection.advising_text(location, kind, file_type):
                file = indexed.build(file, records, copy)
    # The summary comes last: it vouches for everything else in the folder.
    facts = {
        key: getattr(file, key) for key in ("format", "records", "digest", "cached", "checksum", "version")
    }
    (folder / "summary.json").write_bytes(json.dumps(facts).encode())
    return file
