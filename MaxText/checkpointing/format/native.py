"""Reading a step that we wrote, in any format."""

import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.checksums import checksum
from ..arrays.tree import Leaf
from . import chunk_table, iterator_state, ocdbt_writer, orbax_metadata, zarr
from . import manifest as manifests
from .checkpoint import Checkpoint, ChunkId
from .chunk_table import ChunkTable, Numbering
from .manifest import ItemKind, Manifest
from .ocdbt_reader import OcdbtIndex
from .range_reader import Span, Wanted, fetch, read_small_file, reading, twice_if_damaged


def read_manifest(folder: Location, name: str = manifests.FILE) -> Manifest:
    return read_small_file(folder, name, lambda data: Manifest.decode(data, folder))


class Entry(NamedTuple):
    """Where a chunk lies, or the chunk itself; and the CRC that ties it to its key, if the format has one."""

    where: Span | bytes
    crc32c: int | None


class _Locator(Protocol):
    def __call__(self, chunks: Sequence[ChunkId]) -> list[Entry | None]: ...


class ManifestCheckpoint(Checkpoint):
    """What a manifest says of a step, wherever its files are."""

    manifest: Manifest

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.location, self.manifest, self.step, self.items = (
            location,
            manifest,
            manifest.step,
            manifest.items,
        )
        self._trees: dict[str, dict[str, Leaf]] = {name: {} for name in self.items}
        for leaf in manifest.leaves:
            self._trees.setdefault(leaf.item, {})[leaf.name] = leaf

    def tree(self, item: str) -> dict[str, Leaf]:
        return self._trees[item]

    def has_file(self, item: str, name: str) -> bool:
        return f"{item}/{name}" in self.manifest.files

    def file_names(self, item: str) -> list[str]:
        names = (path.removeprefix(f"{item}/") for path in self.manifest.files if path.startswith(f"{item}/"))
        return sorted(name for name in names if name != orbax_metadata.MARKER)

    def positions(self, item: str) -> Sequence[Any] | None:
        if item not in self.items:
            return None
        read = functools.partial(self.file, item)
        if self.items[item].kind is ItemKind.ITERATOR:
            return iterator_state.Positions(read)
        return iterator_state.from_grain(self.file_names(item), functools.partial(self.json, item))

    @property
    def has_orbax_layout(self) -> bool:
        return self.manifest.layout == "orbax"

    def doubts(self) -> list[str]:
        if self.manifest.format_version == 1 and self.manifest.use_ocdbt:
            sizes = [size for path, size in self.location.files().items() if "d" in path.split("/")[:-1]]
            if len(set(sizes)) < len(sizes):
                return ["Format 1 cannot tell if two data files of the same size have changed places."]
        return self.manifest.doubts


class NativeCheckpoint(ManifestCheckpoint):
    """A step in its folder or, with `alone`, one tree that was copied out of a step."""

    def __init__(self, location: Location, alone: bool = False) -> None:
        super().__init__(location, read_manifest(location, manifests.TREE_FILE if alone else manifests.FILE))
        self._alone = alone
        self._locators: dict[str, _Locator] = {}
        self._checked_tables: dict[str, bytes] = {}
        """Kept from `check_files`, so that the first chunk need not wait for another request."""
        self._opening = threading.Lock()

    def folder(self, item: str) -> Location:
        return self.location if self._alone else self.location / item

    def path_of(self, path: str) -> str:
        """Where a file that the manifest names lies, below `location`."""
        return path.partition("/")[2] if self._alone else path

    def file(self, item: str, name: str) -> bytes:
        return self._small_file(f"{item}/{name}")

    def _small_file(self, path: str) -> bytes:
        def check(data: bytes) -> bytes:
            self._require(path, checksum(data))
            return data

        return read_small_file(self.location, self.path_of(path), check)

    def check_file(self, path: str) -> None:
        """Takes a path that the manifest names. Only what an item's own handler wrote may be large."""
        what, item = self.path_of(path), self.items.get(path.partition("/")[0])
        if not item or item.kind is not ItemKind.FILES:
            data = self._small_file(path)
            if path.endswith(f"/{chunk_table.FILE}"):
                self._checked_tables[path] = data
            return
        file = self.location / what
        twice_if_damaged(lambda: reading(what, lambda: self._require(path, file.crc32c())), lambda: [file])

    def check_files(
        self, part: int = 0, parts: int = 1, progress: Progress | None = None, without: Collection[str] = ()
    ) -> None:
        paths = [path for path in self.manifest.files if path.partition("/")[0] not in without]
        for_each(paths[part::parts], self.check_file, progress)

    def _require(self, path: str, crc: int) -> None:
        if crc != self.manifest.files.get(path):
            raise DamageError("its checksum does not match")

    def locate(self, chunks: Sequence[ChunkId]) -> list[Entry | None]:
        """Takes chunks of one tree. A step of the local tier has only some."""
        item = chunks[0][0].item
        with self._opening:
            if item not in self._locators:
                old = self.manifest.format_version == 1
                self._locators[item] = self._locator_of_format_1(item) if old else self._locator(item)
        return self._locators[item](chunks)

    def table(self, item: str) -> ChunkTable:
        data = self._checked_tables.pop(path := f"{item}/{chunk_table.FILE}", None) or self._small_file(path)
        return reading(path, lambda: ChunkTable.decode(data))

    def _locator(self, item: str) -> _Locator:
        table, numbering = self.table(item), Numbering(self.tree(item).values())

        def locate(chunks: Sequence[ChunkId]) -> list[Entry | None]:
            rows = zip(table.find([numbering.of(*chunk) for chunk in chunks]), chunks, strict=True)
            return [row and Entry(chunk_table.span_of(row, *chunk), row.crc32c) for row, chunk in rows]

        return locate

    def _locator_of_format_1(self, item: str) -> _Locator:
        index, checksums = self.ocdbt_index(item), self.manifest.chunk_files

        def locate(leaf: Leaf, key: str) -> Entry | None:
            if not self.manifest.use_ocdbt:
                return Entry(Span(key), checksums[key]) if key in checksums else None
            where = index.find(key, f"{leaf.label} (chunk {key})")
            return None if where is None else Entry(where, None)

        return lambda chunks: [locate(leaf, zarr.chunk_key(leaf, at)) for leaf, at in chunks]

    def ocdbt_index(self, item: str) -> OcdbtIndex:
        return OcdbtIndex(self.folder(item), functools.partial(self.file, item, ocdbt_writer.MANIFEST))

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for item in dict.fromkeys(leaf.item for leaf, _ in chunks):
            numbers = [number for number, (leaf, _) in enumerate(chunks) if leaf.item == item]
            into = [places.get(number) for number in numbers]
            found.update(zip(numbers, self._read_tree(item, [chunks[n] for n in numbers], into), strict=True))
        return [found[number] for number in range(len(chunks))]

    def _read_tree(self, item: str, chunks: list[ChunkId], into: list[np.ndarray | None]) -> list[np.ndarray]:
        folder, entries, codec = self.folder(item), self.locate(chunks), self.manifest.codec
        names = [f"{leaf.label} (chunk {zarr.chunk_key(leaf, index)})" for leaf, index in chunks]
        if None in entries:
            raise DamageError(f"{names[entries.index(None)]} is missing")
        wanted = [
            Wanted(name, entry.where, zarr.most_bytes(leaf), None if codec else place)
            for name, entry, (leaf, _), place in zip(names, entries, chunks, into, strict=True)
            if entry and isinstance(entry.where, Span)
        ]

        def read() -> list[np.ndarray]:
            fetched, decoded = iter(fetch(folder, wanted)), []
            located = zip(names, filter(None, entries), chunks, into, strict=True)
            for name, (where, crc), (leaf, _), place in located:
                stored = next(fetched) if isinstance(where, Span) else zarr.Stored.of(where)
                try:
                    decoded.append(zarr.decode(stored, leaf, codec, place))
                except DamageError as error:
                    raise DamageError(f"{name}: {error}") from None
                if crc not in (None, stored.checksum):
                    raise DamageError(f"{name} belongs to another save, or to another place in this one")
            return decoded

        files = {one.span.file for one in wanted}
        return twice_if_damaged(read, lambda: [folder / file for file in files if manifests.is_inside(file)])
