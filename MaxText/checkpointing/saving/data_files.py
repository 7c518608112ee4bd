"""Writing one process's chunks into data files, straight from the snapshot's memory."""

import collections
import itertools
from collections.abc import Iterator

from ...runtime.bounded_io import BoundedIO
from ...runtime.jax_settings import carrying_settings
from ...runtime.progress import Progress
from ...runtime.storage import Location
from ..arrays.tiling import Index
from ..format import ocdbt_writer, zarr
from ..format.chunk_table import ChunkTable, Numbering, Row
from ..format.manifest import Manifest
from ..options import Options
from .snapshot import Share, Snapshot

_Chunk = tuple[Share, Index]


def write_chunks(
    folder: Location,
    manifest: Manifest,
    snapshot: Snapshot,
    options: Options,
    progress: Progress,
    process: int,
) -> dict[str, ChunkTable]:
    """Returns what was written, for each tree."""
    trees = [name for name, item in manifest.items.items() if item.has_leaves]
    numberings = {name: Numbering(x for x in manifest.leaves if x.item == name) for name in trees}
    rows: dict[str, list[Row]] = collections.defaultdict(list)

    def write_file(item: str, name: str, chunks: list[_Chunk], is_shared: bool) -> None:
        def parts() -> Iterator[memoryview]:
            offset = 0
            for share, index in chunks:
                stored = zarr.encode(share.chunk(index), manifest.compressed)
                length, number = len(stored.body) + len(stored.tail), numberings[item].of(share.leaf, index)
                rows[item].append(Row(number, stored.checksum, name if is_shared else None, offset, length))
                offset += length
                yield from stored
                progress.advance()

        (folder / item / name).create(parts())

    def write(batch: list[_Chunk]) -> None:
        for item, chunks in itertools.groupby(batch, lambda chunk: chunk[0].leaf.item):
            if manifest.use_ocdbt:
                write_file(item, ocdbt_writer.new_data_file(process), list(chunks), is_shared=True)
                continue
            for share, index in chunks:
                write_file(item, zarr.chunk_key(share.leaf, index), [(share, index)], is_shared=False)

    def chunks() -> Iterator[tuple[int, _Chunk]]:
        shares = snapshot.drain()
        take = carrying_settings(lambda: next(shares, None))  # on whichever thread is next
        return ((x.leaf.chunk_bytes, (x, index)) for x in iter(take, None) for index in x.chunks)

    storage, progress.total_bytes = folder.capabilities, snapshot.nbytes
    # A bucket's file is held whole: as its parts, joined, and by the client.
    memory = options.memory_cap // (1 if storage.writes_in_place else 3)
    file_bytes = min(storage.file_bytes, memory // min(16, storage.write_streams))
    limits = BoundedIO(
        "writing chunks",
        memory,
        storage.write_streams,
        options.checkpoint_timeout_seconds,
        progress,
        batch_bytes=file_bytes if manifest.use_ocdbt else 1,
    )
    limits.run(chunks(), write)
    return {name: ChunkTable.of(rows[name]) for name in trees}
