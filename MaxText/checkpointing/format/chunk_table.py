"""The chunk table of a tree: where each chunk lies, and the checksum that it must have.

A chunk's own CRC shows only that it is some good chunk. Its row here ties it to its place in the tree, and
the manifest's checksum of the table ties that to the step.

The file is two NumPy arrays in the .npy format, one after the other and compressed with zstd: the rows, by
ascending `chunk`, and the names of the data files. Readers ignore columns that they do not know. Those
from `digest` on are there only with `checkpoint_reuse_unchanged`, and no restore needs them.
"""

import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import zstandard

from ...runtime.errors import DamageError
from ..arrays.tiling import Index, indices
from ..arrays.tree import Leaf
from . import zarr
from .manifest import MAX_FILE_BYTES
from .range_reader import Span

FILE = "_CHUNKS"

_OWN_FILE = -1
_COLUMNS = np.dtype(
    [("chunk", "<u8"), ("crc32c", "<u4"), ("file", "<i4"), ("offset", "<u8"), ("length", "<u8")]
)
_WITH_REUSE = np.dtype(
    [*_COLUMNS.descr, ("digest", "V16"), ("changed", "?"), ("origin", "<u8"), ("reuses", "<u4")]
)


class Row(NamedTuple):
    chunk: int
    """Counted through the tree's leaves in their order, and within a leaf in C order."""
    crc32c: int
    file: str | None
    """None for a chunk in a file of its own, which its key names."""
    offset: int
    length: int
    digest: bytes = b""
    """The XXH3-128 of its elements."""
    changed: bool = False
    """Whether it was known to differ from the previous step's."""
    origin: int = 0
    """Drawn when its file was written, and the same in all steps that share that file."""
    reuses: int = 0
    """How often the file has been passed on since."""


class Numbering:
    """The numbers of the chunks of one tree."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self._arrays = [leaf for leaf in leaves if leaf.has_chunks]
        *firsts, self.count = itertools.accumulate((math.prod(x.chunk_grid) for x in self._arrays), initial=0)
        self._first = {leaf.name: first for leaf, first in zip(self._arrays, firsts, strict=True)}

    def of(self, leaf: Leaf, index: Index) -> int:
        within = 0
        for at, count in zip(index, leaf.chunk_grid, strict=True):
            within = within * count + at
        return self._first[leaf.name] + within

    def chunks(self) -> Iterator[tuple[Leaf, Index]]:
        """All of them, in order."""
        return ((leaf, index) for leaf in self._arrays for index in indices(leaf.chunk_grid))


class ChunkTable:
    """The rows of a whole tree, or of the part that one process has written."""

    def __init__(self, rows: np.ndarray, files: list[str]) -> None:
        self._rows, self.files = rows, files
        self._numbers = np.ascontiguousarray(rows["chunk"]).view(np.int64)

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        files: dict[str, int] = {}
        columns = _WITH_REUSE if all(row.digest for row in rows) else _COLUMNS
        plain = [
            (chunk, crc, _OWN_FILE if file is None else files.setdefault(file, len(files)), *rest)
            for chunk, crc, file, *rest in sorted(rows)
        ]
        return cls(_narrowed(np.array(plain, _WITH_REUSE), columns), list(files))

    @classmethod
    def joined(cls, tables: Sequence["ChunkTable"]) -> Self:
        parts, files = [], list[str]()
        columns = _WITH_REUSE if all(table._rows.dtype == _WITH_REUSE for table in tables) else _COLUMNS
        for table in tables:
            parts.append(part := _narrowed(table._rows, columns))
            part["file"][part["file"] != _OWN_FILE] += len(files)
            files += table.files
        rows = np.concatenate(parts)
        return cls(rows[np.argsort(rows["chunk"], kind="stable")], files)

    def is_complete(self, numbering: Numbering) -> bool:
        return np.array_equal(self._numbers, np.arange(numbering.count))

    def find(self, chunks: Sequence[int]) -> list[Row | None]:
        if not len(self._rows):
            return [None] * len(chunks)
        nearest = np.searchsorted(self._numbers, chunks).clip(max=len(self._rows) - 1)
        found = self._as_rows(self._rows[nearest])
        return [row if row.chunk == chunk else None for row, chunk in zip(found, chunks, strict=True)]

    def rows(self) -> list[Row]:
        return self._as_rows(self._rows)

    def origins(self) -> set[int]:
        return set(self._rows["origin"].tolist()) if self._rows.dtype == _WITH_REUSE else set()

    def _as_rows(self, rows: np.ndarray) -> list[Row]:
        files = [*self.files, None]
        return [Row(chunk, crc, files[file], *rest) for chunk, crc, file, *rest in rows.tolist()]

    def encode(self) -> bytes:
        stream = io.BytesIO()
        np.save(stream, self._rows, allow_pickle=False)
        np.save(stream, np.array(self.files, "S"), allow_pickle=False)
        return zstandard.compress(stream.getbuffer(), 1)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            if not 0 < zstandard.frame_content_size(data) <= 4 * MAX_FILE_BYTES:
                raise ValueError("it claims a size that no table has")
            stream = io.BytesIO(zstandard.decompress(data))
            stored, files = _read_array(stream), _read_array(stream)
            rows = _narrowed(stored, _WITH_REUSE if "digest" in (stored.dtype.names or ()) else _COLUMNS)
            if not (rows["file"] >= _OWN_FILE).all() or not (rows["file"] < len(files)).all():
                raise ValueError("a row names no data file")
            return cls(rows, [name.decode() for name in files.tolist()])
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
            zstandard.ZstdError,
        ) as error:
            raise DamageError(str(error)) from error


def _read_array(stream: io.BytesIO) -> np.ndarray:
    """NumPy's reader parses the header with `ast`, which two threads must not use at once on Python 3.11."""
    major, _ = np.lib.format.read_magic(stream)
    literal = stream.read(int.from_bytes(stream.read(2 if major == 1 else 4), "little")).decode()
    for python, as_json in ("'", '"'), ("(", "["), (",)", "]"), (")", "]"), ("False", "false"), (", }", "}"):
        literal = literal.replace(python, as_json)
    header = json.loads(literal)
    dtype, (count,) = np.lib.format.descr_to_dtype(header["descr"]), header["shape"]
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)


def _narrowed(rows: np.ndarray, columns: np.dtype[np.void]) -> np.ndarray:
    """A copy."""
    return rows[list(columns.names or ())].astype(columns)


def span_of(row: Row, leaf: Leaf, index: Index) -> Span:
    return Span(row.file, row.offset, row.length) if row.file else Span(zarr.chunk_key(leaf, index))
