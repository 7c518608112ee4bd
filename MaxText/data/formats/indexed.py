"""Random access to formats that have none, through an index on disk. Memory does not grow with the file."""

import contextlib
import dataclasses
import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable

from ...runtime.errors import DamageError
from ...runtime.storage import locate
from . import lines
from .records import COPY, Record, RecordFile

_INDEX = "index"
_ENTRY = struct.Struct("<QQII")  # line number, start, length, CRC-32
ENTRY_BYTES = _ENTRY.size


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
            self._data = None if file.is_remote else stack.enter_context(open(file.path, "rb", buffering=0))
            self._open = stack.pop_all()

    def read(self, index: int) -> bytes:
        if self._data is None:
            return self.fetcher(index)()
        number, start, length, checksum = self._entry(index)
        self._data.seek(start)
        return self._payload(self._data.read(length), number, length, checksum)

    def fetcher(self, index: int) -> Callable[[], bytes]:
        number, start, length, checksum = self._entry(index)

        def fetch() -> bytes:
            raw = b""
            with contextlib.suppress(DamageError):  # The file has become shorter.
                raw = bytes(locate(self._file.path).read_range(start, length))
            return self._payload(raw, number, length, checksum)

        return fetch

    def number(self, index: int) -> int:
        return self._entry(index)[0]

    def close(self) -> None:
        self._open.close()

    def _payload(self, raw: bytes, number: int, length: int, checksum: int) -> bytes:
        if len(raw) != length or zlib.crc32(raw) != checksum:
            problem = f"the record has changed since it was indexed (if not, delete {self._file.folder})"
            raise self._file.error(number, problem)
        return raw if COPY in self._file.cached else lines.parse(self._file, raw)

    def _entry(self, index: int) -> tuple[int, ...]:
        self._index.seek(index * _ENTRY.size)
        return _ENTRY.unpack(self._index.read(_ENTRY.size))
