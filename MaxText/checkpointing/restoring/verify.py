"""Reading all of a step in bounded memory, to find everything that is wrong with it."""

import collections
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.agreement import Progress
from ...runtime.bounded_io import Pump, for_each
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.tiling import Index, indices
from ..arrays.tree import Leaf
from ..format import manifest, zarr
from ..format import ocdbt as stores
from ..format import orbax_metadata as orbax
from ..format.native import Checkpoint, ChunkId, OwnCheckpoint, read_small_file
from ..format.ocdbt_index import OcdbtIndex
from ..format.stock_orbax import ForeignCheckpoint
from .loading import open_folder

_MEMORY = 128 * 2**20


@dataclasses.dataclass(frozen=True)
class Damage:
    file: str | None
    """Its path in the step, where that can be told."""
    leaf: str | None
    problem: str


@dataclasses.dataclass(frozen=True)
class _BadValue:
    """A chunk or an array's header."""

    leaf: Leaf
    key: str
    problem: str


class Verification:
    """Of the step in `location`. Storage that fails raises `StorageError`, and is never called damage."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._found: list[Damage] = []
        self._stored = self._open()
        leaves = self._stored.leaves.values() if self._stored else ()
        self.arrays = [leaf for leaf in leaves if leaf.has_chunks]
        self.nbytes = sum(leaf.nbytes for leaf in self.arrays)
        self.has_checksums = isinstance(self._stored, OwnCheckpoint)

    def _open(self) -> Checkpoint | None:
        try:
            return open_folder(self.location)
        except DamageError as error:
            ours = str(error).startswith(manifest.FILE)
            self._found.append(Damage(manifest.FILE if ours else None, None, str(error)))
        if ours:  # it is still an Orbax checkpoint, whose chunks carry their own checksums
            try:
                return ForeignCheckpoint(self.location, self.location / orbax.ITEMS)
            except DamageError as error:
                self._found.append(Damage(None, None, str(error)))
        return None

    def run(self, on_progress: Callable[[int], None] = lambda nbytes: None) -> list[Damage]:
        stored, found = self._stored, list(self._found)
        if stored is None:
            return found
        bad = self._check_chunks(stored, on_progress)
        if isinstance(stored, OwnCheckpoint):
            found += _check_files(stored)
            bad += filter(None, for_each(self.arrays, functools.partial(_check_header, stored)))
        elif not found and (problem := _problem(stored.data_states)):
            found.append(Damage("iter", None, problem))
        return found + (self._by_file(stored, bad) if bad else [])

    def _check_chunks(self, stored: Checkpoint, on_progress: Callable[[int], None]) -> list[_BadValue]:
        bad: list[_BadValue] = []
        chunk_key = _zarr2_key if _is_zarr2(stored) else zarr.chunk_key

        def chunks() -> Iterator[tuple[int, ChunkId]]:
            for leaf in self.arrays:
                yield from ((leaf.chunk_bytes, (leaf, index)) for index in indices(leaf.chunk_grid))

        def check(batch: list[ChunkId]) -> None:
            if _problem(stored.read_chunks, batch):  # which names only the first
                for leaf, index in batch:
                    if problem := _problem(stored.read_chunks, [(leaf, index)]):
                        bad.append(_BadValue(leaf, chunk_key(leaf, index), problem))
            on_progress(sum(leaf.nbytes // math.prod(leaf.chunk_grid) for leaf, _ in batch))

        Pump(_MEMORY, min(8, os.cpu_count() or 1), math.inf, Progress()).run(chunks(), check)
        return bad

    def _by_file(self, stored: Checkpoint, bad: list[_BadValue]) -> list[Damage]:
        """One finding for each leaf in each file."""
        items = stored.items if isinstance(stored, ForeignCheckpoint) else self.location / orbax.ITEMS
        prefix = "" if items == self.location else f"{items.name}/"
        is_ocdbt = stored.manifest.use_ocdbt if stored.manifest else (items / stores.OCDBT_MANIFEST).exists()
        index = OcdbtIndex(items, lambda: read_small_file(items, stores.OCDBT_MANIFEST))
        groups: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for value in sorted(bad, key=lambda value: value.key):
            file = index.file_to_blame(value.key) if is_ocdbt else value.key
            groups[file and prefix + file, value.leaf.path].append(value.problem)
        return [
            Damage(file or None, leaf, problems[0] + f" (and {len(problems) - 1} more)" * (len(problems) > 1))
            for (file, leaf), problems in sorted(groups.items())
        ]


def _problem(read: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        read(*arguments)
    except DamageError as error:
        return str(error)
    return None


def _is_zarr2(stored: Checkpoint) -> bool:
    if not isinstance(stored, ForeignCheckpoint):
        return False
    return not json.loads(read_small_file(stored.items, orbax.TREE_METADATA)).get("use_zarr3")


def _zarr2_key(leaf: Leaf, index: Index) -> str:
    return f"{leaf.name}/{'.'.join(map(str, index)) or 0}"


def _check_files(stored: OwnCheckpoint) -> list[Damage]:
    def check_marker() -> None:
        if read_small_file(stored.location, orbax.MARKER) != orbax.MARKER_TEXT:
            raise DamageError(f"{orbax.MARKER} is not the marker that was written")

    paths, folder = stored.manifest.files, stored.location.name
    problems = dict(zip(paths, for_each(paths, lambda path: _problem(stored.file, path)), strict=True))
    problems[orbax.MARKER] = _problem(check_marker)
    if folder.isdecimal() and int(folder) != stored.step:  # a resume would refuse it
        problems[manifest.FILE] = f"{manifest.FILE} is that of step {stored.step}"
    return [Damage(path, None, problem) for path, problem in sorted(problems.items()) if problem]


def _check_header(stored: OwnCheckpoint, leaf: Leaf) -> _BadValue | None:
    """We never read an array's zarr.json, but stock Orbax does."""
    key = zarr.header_key(leaf)

    def check() -> None:
        if stored.header(leaf) != zarr.header(leaf, stored.manifest.compressed):
            raise DamageError(f"{key} is not what was written")

    problem = _problem(check)
    return _BadValue(leaf, key, problem) if problem else None
