"""Which format a file has. Plain text is known by its name, and the others by how they begin."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from ...runtime.errors import UsageError
from ...runtime.storage import Location
from . import lines, tfrecord
from .records import CONVERT, MAX_RECORD_BYTES

BY_NAME = "by name"
"""As `auto`, but JSON Lines that are named like text are text. Runs that began so go on so."""

_SUFFIXES = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("arrayrecord", "array_record"), "arrayrecord"),
    "parquet": "parquet",
}
_BINARY = {"arrayrecord": bytes.fromhex("83af70d10d884a3f"), "parquet": b"PAR1"}
_SAMPLE_LINES = 9
_UNPACK = "unpack it, and name the files in it"
_NOT_READ = {  # By offset and bytes.
    (0, b"PK\x03\x04"): f"a zip archive; {_UNPACK}",
    (0, b"7z\xbc\xaf\x27\x1c"): f"a 7z archive; {_UNPACK}",
    (257, b"ustar\0"): f"a tar archive; {_UNPACK}",
    (257, b"ustar  \0"): f"a tar archive; {_UNPACK}",
    (0, b"\x04\x22\x4d\x18"): "compressed with LZ4; unpack it, or use gzip, zstd, xz or bzip2",
    (0, b"\x50\x2a\x4d\x18"): "compressed with pzstd; compress it with zstd itself",
    (0, b"version https://git-lfs"): "only a Git LFS pointer; fetch the data with git lfs pull",
}


def detect(stored: BinaryIO, location: Location, wanted: str) -> str:
    """The format of a file, which is left at its start. `wanted` is a format, `auto` or `BY_NAME`."""
    start = stored.read(8)
    binary = next((name for name, magic in _BINARY.items() if start.startswith(magic)), None)
    first = [] if binary else _first_lines(lines.Text(stored), location)
    stored.seek(0)
    if wanted in ("auto", BY_NAME):
        named = _named(location.name)
        is_json = (wanted == "auto" or not named) and _is_json(first)
        wanted = binary or ("jsonl" if is_json and named in ("", "text") else named)
    if not wanted:
        raise UsageError(
            f"{location}: cannot tell the format from the name or the first bytes. Set grain_file_type to "
            "text (one document a line), jsonl, parquet or arrayrecord."
        )
    if binary and binary != wanted:
        raise UsageError(f"{location} is in the {binary} format, but grain_file_type={wanted}.")
    if not binary and wanted in _BINARY:
        raise UsageError(f"{location} does not begin like a file in the {wanted} format. Is it compressed?")
    return wanted


@contextlib.contextmanager
def advising_text(location: Location, found: str, wanted: str) -> Iterator[None]:
    """For errors in a file that was taken for JSON Lines in spite of its name."""
    try:
        yield
    except UsageError as error:
        if (found, wanted) != ("jsonl", "auto") or not is_named_like_text(location.name):
            raise
        raise UsageError(
            f"{error} The file begins like JSON. To train on its lines as they are, set grain_file_type=text."
        ) from None


def is_named_like_text(name: str) -> bool:
    return _named(name) == "text"


def _is_json(first: list[str]) -> bool:
    """Also an array of objects, an indented object, or lines under a title. The scan then refuses those."""
    return bool(re.match(r'(\[\s*)?\{\s*"', "".join(first))) or 2 * sum(map(_is_object, first)) > len(first)


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _named(name: str) -> str:
    """The last format in a name such as train.jsonl-00001-of-01024.gz."""
    suffixes = (part.partition("-")[0] for part in reversed(name.lower().split(".")[1:]))
    return next((_SUFFIXES[suffix] for suffix in suffixes if suffix in _SUFFIXES), "")


def _first_lines(text: lines.Text, location: Location) -> list[str]:
    """The first few that are not blank. Refuses what is known not to be text."""
    if tfrecord.begins(text.head):
        raise UsageError(
            f"{location} is a TFRecord file, whose records can only be read in order. Convert it once to "
            f"ArrayRecord: {CONVERT}"
        )
    for (offset, magic), kind in _NOT_READ.items():
        if text.head.startswith(magic, offset):
            raise UsageError(f"{location} is {kind}.")
    found: list[str] = []
    while len(found) < _SAMPLE_LINES and (line := text.readline(MAX_RECORD_BYTES)):
        if stripped := line.decode("utf-8-sig", "replace").strip():
            found.append(stripped)
    return found
