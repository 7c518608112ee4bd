"""Random access to the records of a file, whatever its format and wherever it lies.

A file is examined once. What that finds is kept in the cache folder, with an index of the records
where the format has none, and a copy of them where they cannot be read in place.
"""

import contextlib
import hashlib
import io
import json
import os
from typing import Any, BinaryIO

from ...runtime.errors import UsageError
from ...runtime.log import format_bytes, logger
from ...runtime.storage import DiskLocation, Location
from . import arrayrecord, indexed, lines, parquet
from .records import Column, Reader, RecordFile

__all__ = ["Column", "Reader", "RecordFile", "examine", "open_reader"]

_CACHE_VERSION = 1
_LONG_SCAN_BYTES = 1 << 26
_ARRAYRECORD_MAGIC = bytes.fromhex("83af70d10d884a3f")
_SUFFIXES = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "jsonl"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("arrayrecord", "array_record"), "arrayrecord"),
    "parquet": "parquet",
}


def examine(location: Location, file_type: str, column: Column, cache: DiskLocation) -> RecordFile:
    """Scans a file, unless the cache knows this version of it. `file_type` may be "auto"."""
    with location.open() as file:
        key = repr((_CACHE_VERSION, str(location), _version(file), file_type, column))
        folder = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
        summary = folder / "summary.json"
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            known = RecordFile(str(location), column, folder.path, **json.loads(summary.read_bytes()))
            if all((folder / name).size() == size for name, size in known.cached.items()):
                return known

        found = RecordFile(str(location), column, folder.path, _detect(file, location, file_type))
        if (size := location.size()) >= _LONG_SCAN_BYTES:
            logger.info("Indexing %s (%s) in %s", location, format_bytes(size), cache)
        found = _scan(found, file, remote=not location.capabilities.file_system)
    # The summary comes last: it vouches for everything else in the folder.
    facts = {key: getattr(found, key) for key in ("format", "records", "digest", "cached")}
    summary.write_bytes(json.dumps(facts).encode())
    return found


def open_reader(file: RecordFile) -> Reader:
    return arrayrecord.Reader(file) if file.format == "arrayrecord" else indexed.Reader(file)


def _scan(found: RecordFile, file: Any, remote: bool) -> RecordFile:
    if found.format == "arrayrecord":
        return arrayrecord.examine(found, file, copy=remote)
    if found.format == "parquet":
        return indexed.build(found, parquet.scan(found, file), copy=True)
    try:
        # A bucket's file has no bounded readline of its own.
        text = lines.as_utf8(io.BufferedReader(file, 1 << 24) if remote else file)
        return indexed.build(found, lines.scan(found, text), copy=text is not file)
    except lines.DECOMPRESSION_ERRORS as error:
        raise UsageError(f"{found.name} is cut short or damaged: {error}") from None


def _version(file: BinaryIO) -> object:
    """Something that changes whenever the file does."""
    if details := getattr(file, "details", None):
        return [details.get(key) for key in ("size", "generation", "crc32c")]
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _detect(file: BinaryIO, location: Location, wanted: str) -> str:
    """Binary formats are known by their first bytes; text and JSON Lines by name, or by an opening brace."""
    head = file.read(64)
    file.seek(0)
    binary = (
        "arrayrecord" if head.startswith(_ARRAYRECORD_MAGIC) else "parquet" if head[:4] == b"PAR1" else None
    )
    if wanted == "auto":
        # Shards are often named like train.jsonl-00001-of-01024.gz.
        suffixes = [part.partition("-")[0] for part in reversed(location.name.lower().split(".")[1:])]
        named = next((_SUFFIXES[suffix] for suffix in suffixes if suffix in _SUFFIXES), None)
        wanted = binary or named or ("jsonl" if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b'{"') else "")
    if not wanted:
        raise UsageError(
            f"{location}: cannot tell the format from the name or the first bytes. Set grain_file_type to "
            "text (one document a line), jsonl, parquet or arrayrecord."
        )
    if binary and binary != wanted:
        raise UsageError(f"{location} is in the {binary} format, but grain_file_type={wanted}.")
    if not binary and wanted in ("arrayrecord", "parquet"):
        raise UsageError(f"{location} does not begin like a file in the {wanted} format. Is it compressed?")
    return wanted
