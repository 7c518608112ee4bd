"""Reading all of a step in bounded memory, to find everything that is wrong with it."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.concurrency.bounded_io import BoundedIO, for_each
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.tiling import Index, indices
from ..arrays.tree import Leaf
from ..directory import listing
from ..directory.finding import ManifestError, open_folder
from ..format import chunk_table, manifest, ocdbt_writer, zarr
from ..format import orbax_metadata as orbax
from ..format.checkpoint import Checkpoint, ChunkId
from ..format.native import NativeCheckpoint
from ..format.ocdbt_reader import OcdbtIndex
from ..format.range_reader import Span, Wanted, fetch, read_small_file
from ..format.safetensors import SafetensorsCheckpoint
from ..format.stock.checkpoint import StockCheckpoint
from ..format.stock.tree import AbsentChunkError

_MEMORY = 128 * 2**20


@dataclasses.dataclass(frozen=True)
class Damage:
    file: str | None
    """Its path in the step, where that can be told."""
    leaf: str | None
    problem: str


class Doubt(Damage):
    """What may or may not be damage. A restore refuses it too."""


class Verification:
    """Of the step in `location`. Storage that fails raises `StorageError`, and is never called damage."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._found: list[Damage] = []
        self._absent: dict[str, Damage] = {}
        self._stored: Checkpoint = self._open()
        self.arrays = [leaf for leaf in self._leaves() if leaf.has_chunks]
        self.nbytes = sum(leaf.nbytes for leaf in self.arrays)
        self._ours = [leaf for leaf in self.arrays if self._stored.reader_of(leaf.item).manifest]
        self.has_checksums = bool(self._stored.manifest) and len(self._ours) == len(self.arrays)
        self.doubts = self._stored.doubts()
        self._index = functools.cache(self._open_index)

    def _open(self) -> Checkpoint:
        try:
            return open_folder(self.location)
        except ManifestError as error:
            self._found.append(Damage(manifest.FILE, None, str(error)))
            return StockCheckpoint(self.location, None)  # its chunks still carry their own checksums

    def _leaves(self) -> Iterator[Leaf]:
        for name in self._stored.trees:
            try:
                yield from self._stored.tree(name).values()
            except DamageError as error:
                self._found.append(Damage(None, None, str(error)))

    def run(self, on_progress: Callable[[int], None] = lambda nbytes: None) -> list[Damage]:
        stored, found = self._stored, list(self._found)
        bad = self._check_chunks(stored, on_progress)
        if isinstance(stored, NativeCheckpoint):
            found += _check_files(stored)
            bad += filter(None, for_each(self._ours, functools.partial(self._check_header, stored)))
        elif not found and (problem := _problem(stored.data_states)):
            found.append(Damage(manifest.ITERATOR, None, problem))
        return [*found, *_by_file(bad), *self._absent.values()]

    def _check_chunks(self, stored: Checkpoint, on_progress: Callable[[int], None]) -> list[Damage]:
        bad: list[Damage] = []

        def chunks() -> Iterator[tuple[int, ChunkId]]:
            for leaf in self.arrays:
                yield from ((leaf.chunk_bytes, (leaf, index)) for index in indices(leaf.chunk_grid))

        def check(batch: list[ChunkId]) -> None:
            try:
                stored.read_chunks(batch)
            except (DamageError, AbsentChunkError):  # which names only the first
                for leaf, index in batch:
                    try:
                        stored.read_chunk(leaf, index)
                    except DamageError as error:
                        bad.append(Damage(self._file_of_chunk(leaf, index), leaf.label, str(error)))
                    except AbsentChunkError as error:
                        self._absent[leaf.item] = Doubt(None, None, str(error))
            on_progress(sum(leaf.nbytes // math.prod(leaf.chunk_grid) for leaf, _ in batch))

        BoundedIO("verifying", _MEMORY, min(8, os.cpu_count() or 1)).run(chunks(), check)
        return bad

    def _check_header(self, stored: NativeCheckpoint, leaf: Leaf) -> Damage | None:
        """We never read an array's zarr.json, but stock Orbax does."""
        key = zarr.header_key(leaf)

        def check() -> None:
            where = index.find(key, key) if (index := self._index(leaf.item)) else Span(key)
            if isinstance(where, Span):
                where = b"".join(
                    *fetch(stored.folder(leaf.item), [Wanted(key, where, manifest.MAX_FILE_BYTES)])
                )
            if where != zarr.header(leaf, stored.manifest.codec):
                raise DamageError(f"{key} is not what was written")

        problem = _problem(check)
        return Damage(self._file_of_key(leaf.item, key), leaf.label, problem) if problem else None

    def _open_index(self, item: str) -> OcdbtIndex | None:
        stored = self._stored.reader_of(item)
        in_use = (
            stored.manifest.use_ocdbt
            if stored.manifest
            else (stored.folder(item) / ocdbt_writer.MANIFEST).exists()
        )
        read = functools.partial(stored.file, item, ocdbt_writer.MANIFEST)
        return OcdbtIndex(stored.folder(item), read) if in_use else None

    def _file_of_chunk(self, leaf: Leaf, index: Index) -> str | None:
        stored = self._stored.reader_of(leaf.item)
        if isinstance(stored, SafetensorsCheckpoint):  # whose errors name the file
            return None
        if isinstance(stored, NativeCheckpoint) and stored.manifest.format_version > 1:
            try:
                (entry,) = stored.locate([(leaf, index)])
            except DamageError:
                entry = None
            lies_in = entry.where.file if entry and isinstance(entry.where, Span) else chunk_table.FILE
            return self._in_step(leaf.item, lies_in)
        key = (stored.chunk_key if isinstance(stored, StockCheckpoint) else zarr.chunk_key)(leaf, index)
        return self._file_of_key(leaf.item, key)

    def _file_of_key(self, item: str, key: str) -> str | None:
        file = index.file_to_blame(key) if (index := self._index(item)) else key
        return self._in_step(item, file) if file else None

    def _in_step(self, item: str, file: str) -> str:
        return file if self._stored.folder(item) == self.location else f"{item}/{file}"


def _problem(read: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        read(*arguments)
    except DamageError as error:
        return str(error)
    return None


def _by_file(bad: list[Damage]) -> list[Damage]:
    """One finding for each leaf in each file."""
    groups: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)
    for found in sorted(bad, key=lambda found: found.problem):
        groups[found.file or "", found.leaf].append(found.problem)
    return [
        Damage(file or None, leaf, problems[0] + f" (and {len(problems) - 1} more)" * (len(problems) > 1))
        for (file, leaf), problems in sorted(groups.items())
    ]


def _check_files(stored: NativeCheckpoint) -> list[Damage]:
    def check_marker(content: bytes) -> None:
        if content != orbax.MARKER_TEXT:
            raise DamageError("it is not the marker that was written")

    paths = stored.manifest.files
    found = for_each(paths, lambda path: _problem(stored.check_file, path))
    problems = dict(zip(map(stored.path_of, paths), found, strict=True))
    problems[orbax.MARKER] = _problem(read_small_file, stored.location, orbax.MARKER, check_marker)
    if stored.location.name.isdecimal() and listing.number_in(stored.location.name) != stored.step:
        problems[manifest.FILE] = f"{manifest.FILE} is that of step {stored.step}"  # a resume would refuse it
    return [Damage(path, None, problem) for path, problem in sorted(problems.items()) if problem]


def first_damage(step: Location, on_progress: Callable[[int], None] = lambda nbytes: None) -> str | None:
    """Reads all of it. None if it is good."""
    try:
        return next((found.problem for found in Verification(step).run(on_progress)), None)
    except DamageError as error:
        return str(error)
