"""Which format a file has. Binary formats are known by their first bytes, and text by its name."""

import json
from typing import BinaryIO

from ...runtime.errors import UsageError
from ...runtime.storage import Location
from . import lines, tfrecord
from .records import CONVERT, MAX_RECORD_BYTES, Column

BY_NAME = "by name"
"""As `auto`, but a.jsonl.txt is text. Runs that began so go on so."""

_SUFFIXES = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("arrayrecord", "array_record"), "arrayrecord"),
    "parquet": "parquet",
}
_BINARY = {"arrayrecord": bytes.fromhex("83af70d10d884a3f"), "parquet": b"PAR1"}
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


def detect(stored: BinaryIO, location: Location, wanted: str, column: Column) -> str:
    """The format of a file, which is left at its start. `wanted` is a format, `auto` or `BY_NAME`."""
    start = stored.read(8)
    binary = next((name for name, magic in _BINARY.items() if start.startswith(magic)), None)
    first = "" if binary else _first_line(lines.Text(stored), location)
    stored.seek(0)
    if wanted in ("auto", BY_NAME):
        named = next(iter(_named(location.name)), "jsonl" if first.startswith('{"') else "")
        if wanted == "auto" and has_two_names(location.name) and column.name in json_object(first):
            named = "jsonl"
        wanted = binary or named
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


def has_two_names(name: str) -> bool:
    """As a.jsonl.txt has, which is what some editors and browsers make of a.jsonl."""
    return _named(name)[:2] == ["text", "jsonl"]


def json_object(line: str | bytes) -> dict[str, object]:
    """Empty if the line is anything else."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _named(name: str) -> list[str]:
    """The formats in a name such as train.jsonl-00001-of-01024.gz, the last one first."""
    suffixes = (part.partition("-")[0] for part in reversed(name.lower().split(".")[1:]))
    return [_SUFFIXES[suffix] for suffix in suffixes if suffix in _SUFFIXES]


def _first_line(text: lines.Text, location: Location) -> str:
    """The first that is not blank. Refuses what is known not to be text."""
    if tfrecord.begins(text.head):
        raise UsageError(
            f"{location} is a TFRecord file, whose records can only be read in order. Convert it once to "
            f"ArrayRecord: {CONVERT}"
        )
    for (offset, magic), kind in _NOT_READ.items():
        if text.head.startswith(magic, offset):
            raise UsageError(f"{location} is {kind}.")
    while line := text.readline(MAX_RECORD_BYTES):
        if stripped := line.decode("utf-8-sig", "replace").strip():
            return stripped
    return ""
