"""One stored checkpoint, opened for reading. Nothing here needs a mesh, a lock or write access."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..runtime.errors import DamageError
from ..runtime.storage import Location
from . import data_position, orbax_format, stores, zarr
from . import manifest as manifests
from .manifest import Manifest
from .pump import for_each
from .tiling import Index, Tiling, box_of, cut, indices
from .tree import Leaf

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
    def read_chunks(self, chunks: Sequence[ChunkId]) -> list[np.ndarray]:
        """Each chunk as an array, which at the far edges may be padded."""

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


class OwnCheckpoint(Checkpoint):
    """A step that we wrote."""

    manifest: Manifest

    def __init__(self, location: Location) -> None:
        self.location = location
        self.manifest = read_manifest(location)
        self.step = self.manifest.step
        self.leaves = {leaf.name: leaf for leaf in self.manifest.leaves}

    def file(self, path: str) -> bytes:
        data = read_small_file(self.location, path)
        if zarr.checksum(data) != self.manifest.files.get(path):
            raise DamageError(f"{path}: its checksum does not match")
        return data

    def check_files(self) -> None:
        for_each(self.manifest.files, self.file)

    def data_states(self) -> list[Any] | None:
        if orbax_format.DATA_POSITION not in self.manifest.files:
            return None
        return data_position.decode(self.file(orbax_format.DATA_POSITION))

    @functools.cached_property
    def store(self) -> Any:
        """The key-value store of the chunks."""
        items = self.location / orbax_format.ITEMS
        if not self.manifest.use_ocdbt:
            return stores.open_files(items)
        return stores.Ocdbt(items, self.file(f"{orbax_format.ITEMS}/{stores.OCDBT_MANIFEST}")).store

    def read_chunks(self, chunks: Sequence[ChunkId]) -> list[np.ndarray]:
        keys = [zarr.chunk_key(leaf, index) for leaf, index in chunks]
        reads = stores.read_values(self.store, keys)
        return [
            self._decode(leaf, key, read) for (leaf, _), key, read in zip(chunks, keys, reads, strict=True)
        ]

    def _decode(self, leaf: Leaf, key: str, started: Any) -> np.ndarray:
        what = f"{leaf.path} (chunk {key})"
        found = stores.finish_reading(what, started, lambda: self.store.read(key))
        if found.state != "value":
            raise DamageError(f"{what} is missing")
        stored, manifest = found.value, self.manifest
        try:
            chunk = zarr.decode(stored, leaf, manifest.compressed)
        except DamageError as error:
            raise DamageError(f"{what}: {error}") from None
        if not manifest.use_ocdbt and manifest.chunk_files.get(key) != zarr.stored_checksum(stored):
            raise DamageError(f"{what} belongs to another save")
        return chunk
