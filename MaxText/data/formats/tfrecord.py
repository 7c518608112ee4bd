"""TFRecord files. They are not trained on, but recognized and converted."""

import itertools
import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

from . import records
from .records import RecordFile

_HEADER = struct.Struct("<QI")  # the record's length, and the checksum of that number
_FOOTER = struct.Struct("<I")  # the record's checksum


def begins(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _checksum(head[:8])


def read(file: RecordFile, stream: BinaryIO) -> Iterator[bytes]:
    for number in itertools.count(1):
        if not (header := stream.read(_HEADER.size)):
            return
        length = _HEADER.unpack(header)[0] if begins(header) else 0
        if length > records.MAX_RECORD_BYTES:
            raise file.error(number, records.too_large())
        record = stream.read(length)
        if not begins(header) or stream.read(_FOOTER.size) != _FOOTER.pack(_checksum(record)):
            raise file.error(number, "the file is cut short or damaged")
        yield record


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
