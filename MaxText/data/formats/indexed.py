"""Random access to formats that have none, through an index on disk. Memory does not grow with the file."""

import contextlib
import dataclasses
import hashlib
import struct
import zlib
from collections.abc import Iterable

from . import lines
from .records import COPY, Record, RecordFile

_INDEX = "index"
_ENTRY = struct.Struct("<QQII")  # line number, start, length, CRC-32


def build(file: RecordFile, records: Iterable[Record], copy: bool) -> RecordFile:
    """Indexes the lines of the file itself or, with `copy`, a copy of their payloads.

    The digest covers the payloads alone, so it is the same for the same documents in any encoding.
    """
    digest, count = hashlib.sha256(), 0
    with contextlib.ExitStack() as stack:
        index = stack.enter_context(file.caching(_INDEX))
        payloads = stack.enter_context(file.caching(COPY)) if copy else None
        for number, payload, start, raw in records:
            if payloads:
                start, raw = payloads.tell(), payload
                payloads.write(payload)
            index.write(_ENTRY.pack(number, start, len(raw), zlib.crc32(raw)))
            digest.update(len(payload).to_bytes(4, "little"))
            digest.update(payload)
            count += 1
    return dataclasses.replace(file, records=count, digest=digest.hexdigest())


class Reader:
    def __init__(self, file: RecordFile) -> None:
        self._file = file
        with contextlib.ExitStack() as stack:
            self._index = stack.enter_context(open(f"{file.folder}/{_INDEX}", "rb", buffering=0))
            self._data = stack.enter_context(open(file.local_path, "rb", buffering=0))
            self._open = stack.pop_all()

    def read(self, index: int) -> bytes:
        number, start, length, checksum = self._entry(index)
        self._data.seek(start)
        raw = self._data.read(length)
        if len(raw) != length or zlib.crc32(raw) != checksum:
            raise self._file.error(
                number,
                f"the record has changed since it was indexed (if not, delete {self._file.folder})",
            )
        return raw if COPY in self._file.cached else lines.parse(self._file, raw)

    def number(self, index: int) -> int:
        return self._entry(index)[0]

    def close(self) -> None:
        self._open.close()

    def _entry(self, index: int) -> tuple[int, ...]:
        self._index.seek(index * _ENTRY.size)
        return _ENTRY.unpack(self._index.read(_ENTRY.size))
