"""Writing a snapshot as a step. This runs in the background and needs no collectives."""

import base64
import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..runtime.agreement import Channel, Progress
from ..runtime.errors import CheckpointError, UsageError
from ..runtime.storage import Location
from . import data_position, orbax_format, stores, zarr
from . import manifest as manifests
from .manifest import Manifest
from .options import Options
from .pump import Pump
from .snapshot import Share, Snapshot
from .steps import RunFolder
from .tiling import Index, grid_of

_MOST_IN_TRANSIT = 2**30
_SETTLE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Draft:
    """All of a step that this process has, taken at the moment of the call."""

    manifest: Manifest
    snapshot: Snapshot
    data_state: list[Any]
    """The iterator's state as JSON, in a list of one; empty if there is no iterator."""


def write_step(
    channel: Channel, run: RunFolder, draft: Draft, options: Options, guard: Callable[[], None]
) -> None:
    """Writes and commits on all processes. `guard` raises, on process 0, if the folder is no longer ours."""
    step = draft.manifest.step
    folder, phase = run.staging(step), f"saving step {step}"
    votes: list[dict[str, Any]] = []

    def begin(progress: Progress) -> None:
        guard()
        run.begin(step, progress)

    def write(progress: Progress) -> dict[str, Any]:
        index = write_chunks(
            folder, draft, options, progress, channel.members.index(channel.process), channel.process_count
        )
        return {"index": index, "chunks": draft.snapshot.chunk_count, "data": draft.data_state}

    def commit(progress: Progress) -> None:
        _check_complete(draft.manifest, votes)
        guard()
        indexes = {process: vote["index"] for process, vote in enumerate(votes)}
        write_files(folder, draft, indexes, [state for vote in votes for state in vote["data"]], progress)
        guard()
        progress.advance()
        run.commit(step)

    def discard(progress: Progress) -> None:
        if run.in_place:  # there, a newer launch may be writing the same step
            guard()
        run.discard(step, progress)

    try:
        channel.lead(phase, begin)
        channel.run(phase, write, votes.extend)
        channel.lead(f"committing step {step}", commit)
    except CheckpointError:
        _clean_up(channel, f"removing the unfinished step {step}", discard)
        raise


def _clean_up(channel: Channel, phase: str, discard: Callable[[Progress], None]) -> None:
    """Briefly, since the real error is waiting to be raised. The next start clears whatever stays."""
    timeout, channel.timeout = channel.timeout, min(channel.timeout, 2 * _SETTLE_SECONDS)
    try:
        with contextlib.suppress(CheckpointError):
            channel.run(phase, lambda _: channel.settle(_SETTLE_SECONDS))
        with contextlib.suppress(CheckpointError):
            channel.lead(phase, discard)
    finally:
        channel.timeout = timeout


def _check_complete(manifest: Manifest, votes: list[dict[str, Any]]) -> None:
    arrays = (leaf for leaf in manifest.leaves if leaf.has_chunks)
    expected = sum(math.prod(grid_of(leaf.shape, leaf.chunk_shape)) for leaf in arrays)
    if (written := sum(vote["chunks"] for vote in votes)) != expected:
        raise UsageError(
            f"The processes wrote {written} chunks instead of {expected}, so their states differ. "
            "checkpoint_sharding_validation=fast shows where."
        )
    if len({len(vote["data"]) for vote in votes}) > 1:
        raise UsageError("Some processes passed a data iterator, and others did not.")


def write_chunks(
    folder: Location, draft: Draft, options: Options, progress: Progress, rank: int, ranks: int
) -> str:
    """Writes this process's chunks, and the headers of every `ranks`-th array from `rank` on.

    Returns the manifest of its OCDBT store in base64, if it has one.
    """
    items, compressed = folder / orbax_format.ITEMS, draft.manifest.compressed
    # Half the cap: TensorStore holds a copy of each value until it is on storage, and we briefly
    # hold another.
    memory = min(options.memory_cap // 2, _MOST_IN_TRANSIT)
    pump = Pump(memory, min(8, os.cpu_count() or 1), options.checkpoint_timeout_seconds, progress)
    progress.total_bytes = draft.snapshot.nbytes

    def chunks() -> Iterator[tuple[int, tuple[Share, Index]]]:
        for share in draft.snapshot.drain():
            yield from ((share.leaf.chunk_bytes, (share, index)) for index in share.chunks)

    with stores.writing(folder):
        ocdbt = None
        if draft.manifest.use_ocdbt:
            ocdbt = stores.Ocdbt(stores.process_folder(items, rank), file_bytes=min(memory // 4, 64 * 2**20))
        store = ocdbt.store if ocdbt else stores.open_files(items)

        def put(key: str, value: bytes) -> Any:
            return store.write(key, value) if ocdbt else stores.NewFile(store, key, value)

        def write(batch: list[tuple[Share, Index]]) -> list[Any]:
            return [
                put(zarr.chunk_key(s.leaf, index), zarr.encode(s.chunk(index), compressed))
                for s, index in batch
            ]

        arrays = [leaf for leaf in draft.manifest.leaves if leaf.has_chunks][rank::ranks]
        headers = [put(zarr.header_key(leaf), zarr.header(leaf, compressed)) for leaf in arrays]
        pump.run(chunks(), write)
        for header in headers:
            header.result()
            progress.advance()
        return base64.b64encode(ocdbt.manifest()).decode() if ocdbt else ""


def write_files(
    folder: Location, draft: Draft, indexes: dict[int, str], data_states: list[Any], progress: Progress
) -> None:
    """Merges the processes' indexes, and writes every file of the step that holds no chunks."""
    position = data_position.encode(data_states) if data_states else None
    files = orbax_format.files(draft.manifest, draft.snapshot.shardings, position)
    with stores.writing(folder):
        if any(indexes.values()):
            files[f"{orbax_format.ITEMS}/{stores.OCDBT_MANIFEST}"] = stores.merge(
                folder / orbax_format.ITEMS, indexes
            )
        progress.advance()
        checksums = {path: zarr.checksum(data) for path, data in files.items()}
        files[manifests.FILE] = dataclasses.replace(draft.manifest, files=checksums).encode()
        store = stores.open_files(folder)
        for write in [stores.NewFile(store, path, data) for path, data in files.items()]:
            write.result()
            progress.advance()
