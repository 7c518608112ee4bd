"""One stored checkpoint, opened for reading. Nothing here needs a mesh, a lock or write access."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.bounded_io import for_each
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.tiling import Index, Tiling, box_of, cut, indices
from ..arrays.tree import Leaf
from . import iterator_state as data_position
from . import manifest as manifests
from . import ocdbt as stores
from . import orbax_metadata as orbax_format
from . import zarr
from .manifest import Manifest
from .ocdbt_index import OcdbtIndex, Span
from .range_reader import Fetcher, Wanted

ChunkId = tuple[Leaf, Index]


class Checkpoint(abc.ABC):
    """A stored tree. Every method raises `DamageError` rather than return bytes that were not saved."""

    location: Location
    step: int | None
    manifest: Manifest | None
    """None for a checkpoint that stock Orbax or MaxText wrote."""
    leaves: dict[str, Leaf]
    """By stored name."""

    @abc.abstractmethod
    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        """Each chunk as an array, which at the far edges may be padded.

        `places` offers bytes to hold some of them, by position in `chunks`. The offer need not be taken.
        """

    @abc.abstractmethod
    def data_states(self) -> list[Any] | None:
        """The state of each saving process's data iterator, if any was saved."""

    @abc.abstractmethod
    def check_files(self) -> None:
        """Checks the small files, those that a restore does not need included."""

    def holders(self, leaf: Leaf) -> Tiling | None:
        """Which processes can read each chunk; None if all can read all."""
        return None

    def read_chunk(self, leaf: Leaf, index: Index) -> np.ndarray:
        """One chunk, without its padding."""
        box = box_of(leaf.shape, leaf.chunk_shape, index)
        return cut(self.read_chunks([(leaf, index)])[0], tuple(slice(part.stop - part.start) for part in box))

    def read(self, leaf: Leaf) -> np.ndarray:
        """One whole array, on the host."""
        array = np.empty(leaf.shape, leaf.numpy_dtype)

        def fill(index: Index) -> None:
            array[box_of(leaf.shape, leaf.chunk_shape, index)] = self.read_chunk(leaf, index)

        for_each(indices(leaf.chunk_grid), fill)
        return array


def read_small_file(folder: Location, path: str) -> bytes:
    def read() -> bytes:
        file = folder / path
        # A bucket would charge a second request for the size.
        if not file.is_bucket and file.size() > manifests.MAX_FILE_BYTES:
            raise DamageError(f"{path} is larger than any that we write")
        return file.read_bytes()

    return stores.reading(path, read)


def read_manifest(step: Location) -> Manifest:
    return Manifest.decode(read_small_file(step, manifests.FILE), step)


def _checked_file(step: Location, manifest: Manifest, path: str) -> bytes:
    data = read_small_file(step, path)
    if zarr.checksum(data) != manifest.files.get(path):
        raise DamageError(f"{path}: its checksum does not match")
    return data


class OwnCheckpoint(Checkpoint):
    """A step that we wrote."""

    manifest: Manifest

    def __init__(self, location: Location) -> None:
        self.location = location
        self.manifest = read_manifest(location)
        self.step = self.manifest.step
        self.leaves = {leaf.name: leaf for leaf in self.manifest.leaves}
        items, root = location / orbax_format.ITEMS, f"{orbax_format.ITEMS}/{stores.OCDBT_MANIFEST}"
        self._index = OcdbtIndex(items, functools.partial(_checked_file, location, self.manifest, root))
        self._fetcher = Fetcher(items)

    def file(self, path: str) -> bytes:
        return _checked_file(self.location, self.manifest, path)

    def check_files(self) -> None:
        for_each(self.manifest.files, self.file)

    def data_states(self) -> list[Any] | None:
        if orbax_format.DATA_POSITION not in self.manifest.files:
            return None
        return data_position.decode(self.file(orbax_format.DATA_POSITION))

    def has_chunk(self, leaf: Leaf, index: Index) -> bool:
        """A step of the local tier has only some."""
        key = zarr.chunk_key(leaf, index)
        return key in self.manifest.chunk_files or bool(
            self.manifest.use_ocdbt and self._index.find(key, leaf.path)
        )

    def header(self, leaf: Leaf) -> bytes:
        """An array's zarr.json, which only stock Orbax needs."""
        key = zarr.header_key(leaf)
        (stored,) = self._fetch([(key, key, manifests.MAX_FILE_BYTES)], {})
        return b"".join(stored)

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        manifest, values = self.manifest, []
        for leaf, index in chunks:
            key = zarr.chunk_key(leaf, index)
            values.append((key, f"{leaf.path} (chunk {key})", zarr.most_bytes(leaf)))
        found, decoded = self._fetch(values, {} if manifest.compressed else places), []
        for (leaf, _), (key, what, _), stored in zip(chunks, values, found, strict=True):
            try:
                decoded.append(zarr.decode(stored, leaf, manifest.compressed))
            except DamageError as error:
                raise DamageError(f"{what}: {error}") from None
            if not manifest.use_ocdbt and manifest.chunk_files.get(key) != stored.checksum:
                raise DamageError(f"{what} belongs to another save")
        return decoded

    def _fetch(
        self, values: list[tuple[str, str, int]], places: Mapping[int, np.ndarray]
    ) -> list[zarr.Stored]:
        """Takes each value's key, its name in messages, and the most bytes that it can have."""
        found, wanted = {}, {}
        for number, (key, what, most_bytes) in enumerate(values):
            where = self._index.find(key, what) if self.manifest.use_ocdbt else Span(key)
            if where is None:
                raise DamageError(f"{what} is missing")
            if isinstance(where, bytes):
                found[number] = zarr.Stored.of(where)
            else:
                wanted[number] = Wanted(what, where, most_bytes, places.get(number))
        found.update(zip(wanted, self._fetcher.fetch(list(wanted.values())), strict=True))
        return [found[number] for number in range(len(values))]
