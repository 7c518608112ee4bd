"""Plain text and JSON Lines: one record a line, blank lines aside."""

import codecs
import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from xopen import xopen

from ...runtime.errors import UsageError
from . import records
from .records import BadRecord, Record, RecordFile

_HEAD_BYTES = 1 << 16


class _Buffer(io.BufferedReader):
    """Gives any stream `peek` and a bounded `readline`, and leaves it open."""

    name = ""  # So xopen goes by the content: browsers unpack a download and keep its name.

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, _HEAD_BYTES)

    def close(self) -> None:
        pass


class Text:
    """The lines of a file in UTF-8, whatever its compression and encoding. `head` is the unpacked start."""

    def __init__(self, stored: BinaryIO) -> None:
        stored.seek(0)
        raw: Any = _Buffer(stored)
        self.unpacked: Any = raw
        for _ in range(2):  # A server may have compressed a compressed file.
            if (inner := xopen(self.unpacked, "rb", threads=0)) is not self.unpacked:
                self.unpacked = _Buffer(inner)
        self.head: bytes = self.unpacked.peek(_HEAD_BYTES)
        encoding, self._decoded = json.detect_encoding(self.head), None
        self.is_wide = encoding in ("utf-16", "utf-32")  # These names mean that there is a byte order mark.
        if self.is_wide:
            self._decoded = io.TextIOWrapper(self.unpacked, encoding, "surrogatepass")
        elif b"\r" in self.head and b"\n" not in self.head:  # Elsewhere, a bare CR is part of its line.
            self._decoded = io.TextIOWrapper(self.unpacked, "utf-8", "surrogatepass")
        self.is_as_stored = self.unpacked is raw and self._decoded is None

    def readline(self, most: int) -> bytes:
        if self._decoded is None:
            return self.unpacked.readline(most)
        return self._decoded.readline(most).encode(errors="surrogatepass")


@contextlib.contextmanager
def naming_damage(name: object) -> Iterator[None]:
    """For errors of decoding and decompressing. Each codec, and each library for it, has its own type."""
    try:
        yield
    except UnicodeError as error:
        raise UsageError(f"{name}: {records.not_unicode(error)}.") from None
    except Exception as error:
        is_codec = type(error).__name__ in ("error", "BadGzipFile", "IsalError", "LZMAError", "ZstdError")
        if is_codec or isinstance(error, EOFError) or error.args == ("Invalid data stream",):  # bzip2's
            raise UsageError(f"{name} is cut short or damaged: {error}") from None
        raise


def scan(file: RecordFile, text: Text) -> Iterator[Record]:
    """Parses every line now, since mending a file in the middle of a run would make it another dataset."""
    if not text.is_wide and text.head.count(0) > len(text.head) / 8:
        raise file.error(1, "the file is binary, or UTF-16 with no byte order mark; save it as UTF-8")
    end = 0
    for number in itertools.count(1):
        try:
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
        fields = json.loads(line.decode(errors="surrogatepass"))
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
