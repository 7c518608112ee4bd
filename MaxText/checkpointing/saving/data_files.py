"""Writing one process's chunks into data files, straight from their source's memory."""

import collections
import itertools
import secrets
from collections.abc import Iterator

import numpy as np

from ...runtime.concurrency.bounded_io import BoundedIO
from ...runtime.concurrency.progress import Progress
from ...runtime.jax_settings import carrying_settings
from ...runtime.storage import Location
from ..arrays import finite
from ..arrays.checksums import raw_bytes
from ..arrays.finite import Flaw
from ..format import ocdbt_writer, zarr
from ..format.chunk_table import ChunkTable, Numbering, Row
from ..format.manifest import Manifest
from ..options import Options
from . import plan
from .reuse import Chunk, Donors, Reuse
from .source import Source


def write_chunks(
    folder: Location,
    manifest: Manifest,
    source: Source,
    options: Options,
    progress: Progress,
    process: int,
    donors: Donors | None = None,
) -> tuple[dict[str, ChunkTable], dict[str, Flaw]]:
    """Returns this process's rows of each tree's table, and the leaves that it has found not to be finite.

    With `donors`, what they hold is not written.
    """
    storage, progress.total_bytes = folder.capabilities, source.nbytes
    # A bucket's file is held whole: as its parts, joined, and by the client.
    memory = options.memory_cap // (1 if storage.writes_in_place else 3)
    file_bytes = plan.file_limit(source.nbytes, storage, memory) if manifest.use_ocdbt else 1
    timeout = options.checkpoint_timeout_seconds
    limits = BoundedIO("writing chunks", memory, storage.write_streams, timeout, progress, file_bytes)

    reuse = None if donors is None else Reuse(folder, manifest, source.planned(), donors)
    files, chunks = _DataFiles(folder, manifest, process, reuse, progress), _chunks(source)
    bundles = reuse.bundles(chunks, file_bytes) if reuse else ([chunk] for chunk in chunks)
    limits.run(((sum(x.share.leaf.chunk_bytes for x in each), each) for each in bundles), files.store)
    return files.tables(), finite.worst(files.flaws)


def _chunks(source: Source) -> Iterator[Chunk]:
    shares = source.drain()
    take = carrying_settings(lambda: next(shares, None))  # on whichever thread is next
    return (Chunk(share, at) for share in iter(take, None) for at in share.chunks)


class _DataFiles:
    """Many threads store chunks at once."""

    def __init__(
        self, folder: Location, manifest: Manifest, process: int, reuse: Reuse | None, progress: Progress
    ) -> None:
        self._folder, self._manifest, self._process = folder, manifest, process
        self._reuse, self._progress = reuse, progress
        trees = [name for name, item in manifest.items.items() if item.has_leaves]
        self._numberings = {name: Numbering(x for x in manifest.leaves if x.item == name) for name in trees}
        self._rows: dict[str, list[Row]] = {name: [] for name in trees}
        self.flaws: set[tuple[str, Flaw]] = set()

    def tables(self) -> dict[str, ChunkTable]:
        return {name: ChunkTable.of(rows) for name, rows in self._rows.items()}

    def store(self, bundles: list[list[Chunk]]) -> None:
        alike: dict[tuple[str, bool], list[Chunk]] = collections.defaultdict(list)
        for chunk in itertools.chain.from_iterable(map(self._left_to_write, bundles)):
            alike[chunk.share.leaf.item, chunk.changed].append(chunk)
        for (item, _), chunks in alike.items():
            if self._manifest.use_ocdbt:
                self._write(item, ocdbt_writer.new_data_file(self._process), chunks)
                continue
            for chunk in chunks:
                self._write(item, zarr.chunk_key(chunk.share.leaf, chunk.at), [chunk])

    def _left_to_write(self, bundle: list[Chunk]) -> list[Chunk]:
        if not self._reuse:
            return bundle
        taken, left = self._reuse.take(bundle)
        for chunk, row in taken:
            self._values(chunk)
            self._rows[chunk.share.leaf.item].append(row._replace(chunk=self._number(chunk)))
        self._progress.advance()
        return left

    def _write(self, item: str, name: str, chunks: list[Chunk]) -> None:
        file, origin = name if self._manifest.use_ocdbt else None, secrets.randbits(64)

        def parts() -> Iterator[memoryview]:
            offset = 0
            for chunk in chunks:
                stored = zarr.encode(self._values(chunk), self._manifest.compressed)
                length = len(stored.body) + len(stored.tail)
                place = (self._number(chunk), stored.checksum, file, offset, length)
                self._rows[item].append(Row(*place, chunk.digest, chunk.changed, origin))
                offset += length
                yield from stored
                self._progress.advance()

        (self._folder / self._manifest.place_of(f"{item}/{name}")).create(parts())

    def _values(self, chunk: Chunk) -> np.ndarray:
        """Notes their flaws. That brings them into the CPU's cache, from where they are then checksummed."""
        leaf = chunk.share.leaf
        values = raw_bytes(chunk.share.chunk(chunk.at)).view(leaf.numpy_dtype)
        if flaw := finite.flaw_in(values):
            self.flaws.add((leaf.label, flaw))
        return values

    def _number(self, chunk: Chunk) -> int:
        return self._numberings[chunk.share.leaf.item].of(chunk.share.leaf, chunk.at)
