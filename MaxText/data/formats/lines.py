"""Plain text and JSON Lines: one record a line, blank lines aside."""

import codecs
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from . import records
from .records import BadRecord, Record, RecordFile

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"\xfd7zXZ\0": lzma}
DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY&SY": "compressed with bzip2",
    b"PK\x03\x04": "a zip archive",
}
# UTF-32 first: its little-endian mark begins with that of UTF-16.
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_SNIFF_BYTES = 1 << 16


class _Transcoded(io.RawIOBase):
    """A text file as UTF-8 with Unix line ends."""

    def __init__(self, file: BinaryIO, encoding: str) -> None:
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode(errors="surrogateescape")
        buffer[: len(data)] = data
        return len(data)


def as_utf8(file: BinaryIO) -> BinaryIO:
    """Undoes compression, wide encodings and bare CR line ends. A file with none is returned itself."""
    head = file.read(_SNIFF_BYTES)
    file.seek(0)
    for magic, codec in _COMPRESSIONS.items():
        if head.startswith(magic):
            return as_utf8(codec.open(file))
    encoding = next((name for marks, name in _WIDE_ENCODINGS.items() if head.startswith(marks)), None)
    if encoding or (b"\r" in head and b"\n" not in head):
        return io.BufferedReader(_Transcoded(file, encoding or "utf-8"), _SNIFF_BYTES)
    return file


def scan(file: RecordFile, text: Any) -> Iterator[Record]:
    """Parses every line now, since mending a file in the middle of a run would make it another dataset."""
    end = 0
    for number in itertools.count(1):
        try:
            if number == 1:
                _check_is_text(text.peek(_SNIFF_BYTES))
            line = text.readline(records.MAX_RECORD_BYTES + 2)
            if not line:
                return
            start, end = end, end + len(line)
            if line.startswith(codecs.BOM_UTF8):  # On any line: files get concatenated.
                start, line = start + 3, line[3:]
            raw = line.rstrip(b"\r\n")
            if len(raw) > records.MAX_RECORD_BYTES:
                raise records.too_large()
            if raw and not raw.isspace():
                yield Record(number, parse(file, raw), start, raw)
        except BadRecord as problem:
            raise file.error(number, problem) from None
        except UnicodeError as error:
            raise file.error(number, records.not_unicode(error)) from None


def parse(file: RecordFile, line: bytes) -> bytes:
    """The payload of one line."""
    if file.format == "text":
        return file.column.payload(line)
    try:
        fields = json.loads(line.decode())
    except UnicodeError as error:
        raise records.not_unicode(error) from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"not valid JSON ({reason}); JSON Lines has one whole object on each line") from None
    if not isinstance(fields, dict):
        raise BadRecord(f"{fields!r:.40} is not a JSON object; JSON Lines has one object on each line")
    if file.column.name not in fields:
        raise file.column.missing(fields)
    return file.column.payload(fields[file.column.name])


def _check_is_text(head: bytes) -> None:
    for magic, kind in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise BadRecord(f"the file is {kind}; unpack it, or compress it with gzip")
    if head.count(0) > len(head) / 8:
        raise BadRecord("the file is binary, or UTF-16 with no byte order mark; save it as UTF-8")
