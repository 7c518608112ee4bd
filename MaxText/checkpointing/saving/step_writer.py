"""Writing a snapshot as a step. This runs in the background and needs no collectives."""

import base64
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from ...runtime.agreement import Channel, Progress
from ...runtime.bounded_io import Pump
from ...runtime.errors import CheckpointError, SupersededError, UsageError
from ...runtime.storage import Location
from ..arrays.tiling import Index
from ..arrays.tree import Leaf
from ..directory.listing import RunFolder
from ..format import iterator_state as data_position
from ..format import manifest as manifests
from ..format import ocdbt as stores
from ..format import orbax_metadata as orbax_format
from ..format import zarr
from ..format.manifest import Manifest
from ..options import Options
from .snapshot import Share, Snapshot

_SETTLE_SECONDS = 1.0

_Maker = Callable[[], tuple[str, bytes]]


@dataclasses.dataclass(frozen=True)
class Draft:
    """All of a step that this process has, taken at the moment of the call."""

    manifest: Manifest
    snapshot: Snapshot
    data_state: list[Any]
    """The iterator's state as JSON, in a list of one; empty if there is no iterator."""


class Receipt(TypedDict):
    """What a process has written, as it tells process 0."""

    chunks: int
    index: str
    """The manifest of its OCDBT store in base64, if it has one."""
    checksums: dict[str, int]
    """By key. They tie chunks in files of their own to the step, as OCDBT's index does for its chunks."""


def write_step(
    channel: Channel, run: RunFolder, draft: Draft, options: Options, guard: Callable[[], None]
) -> None:
    """Writes and commits on all processes. `guard` raises, on process 0, if the folder is no longer ours."""
    step = draft.manifest.step
    folder, phase = run.staging(step), f"saving step {step}"
    votes: list[tuple[Receipt, list[Any]]] = []

    def begin(progress: Progress) -> None:
        guard()
        run.begin(step, progress)

    def write(progress: Progress) -> tuple[Receipt, list[Any]]:
        rank = channel.members.index(channel.process)
        return write_chunks(folder, draft, options, progress, rank, channel.process_count), draft.data_state

    def commit(progress: Progress) -> None:
        receipts, states = [receipt for receipt, _ in votes], [state for _, some in votes for state in some]
        _check_complete(draft.manifest, receipts, states)
        guard()
        write_files(folder, draft, receipts, states, progress)
        run.commit(step, guard)

    def discard(progress: Progress) -> None:
        if not run.in_place:
            run.discard(step, progress)
        guard()  # in place, a newer launch may be writing the same step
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
        channel.lead(phase, discard)
    except SupersededError:
        raise  # the true cause: the newer launch cleared away what we were writing
    except CheckpointError:
        pass
    finally:
        channel.timeout = timeout


def _check_complete(manifest: Manifest, receipts: list[Receipt], data_states: list[Any]) -> None:
    arrays = (leaf for leaf in manifest.leaves if leaf.has_chunks)
    expected = sum(math.prod(leaf.chunk_grid) for leaf in arrays)
    if (written := sum(receipt["chunks"] for receipt in receipts)) != expected:
        raise UsageError(
            f"The processes wrote {written} chunks instead of {expected}, so their states differ. "
            "checkpoint_sharding_validation=fast shows where."
        )
    if len(data_states) not in (0, len(receipts)):
        raise UsageError("Some processes passed a data iterator, and others did not.")


def write_chunks(
    folder: Location, draft: Draft, options: Options, progress: Progress, rank: int, ranks: int
) -> Receipt:
    """Writes this process's chunks, and the headers of every `ranks`-th array from `rank` on."""
    items, compressed = folder / orbax_format.ITEMS, draft.manifest.compressed
    # Half the cap: TensorStore holds each value until it is on storage, and we briefly hold a copy.
    # Beyond what keeps the storage busy, more memory only costs page faults.
    memory = min(options.memory_cap // 2, (1024 if folder.is_bucket else 256) * 2**20)
    pump = Pump(memory, min(8, os.cpu_count() or 1), options.checkpoint_timeout_seconds, progress)
    progress.total_bytes = draft.snapshot.nbytes
    checksums: dict[str, int] = {}

    def makers() -> Iterator[tuple[int, _Maker]]:
        for leaf in [leaf for leaf in draft.manifest.leaves if leaf.has_chunks][rank::ranks]:
            yield 0, functools.partial(make_header, leaf)
        for share in draft.snapshot.drain():
            for index in share.chunks:
                yield share.leaf.chunk_bytes, functools.partial(make_chunk, share, index)

    def make_header(leaf: Leaf) -> tuple[str, bytes]:
        return zarr.header_key(leaf), zarr.header(leaf, compressed)

    def make_chunk(share: Share, index: Index) -> tuple[str, bytes]:
        key, value = zarr.chunk_key(share.leaf, index), zarr.encode(share.chunk(index), compressed)
        if not ocdbt:
            checksums[key] = zarr.Stored.of(value).checksum
        return key, value

    def write(batch: list[_Maker]) -> list[Any]:
        # Values that are written in one go lie together, and can be read with one request.
        values = [make() for make in batch]
        return [store.write(*value) if ocdbt else stores.NewFile(store, *value) for value in values]

    with stores.writing(folder):
        ocdbt = None
        if draft.manifest.use_ocdbt:
            ocdbt = stores.Ocdbt(stores.process_folder(items, rank), file_bytes=memory // 16)
        store = ocdbt.store if ocdbt else stores.open_files(items)
        pump.run(makers(), write)
        index = base64.b64encode(ocdbt.manifest()).decode() if ocdbt else ""
    return Receipt(chunks=draft.snapshot.chunk_count, index=index, checksums=checksums)


def write_files(
    folder: Location, draft: Draft, receipts: list[Receipt], data_states: list[Any], progress: Progress
) -> None:
    """Merges the processes' indexes, and writes every file of the step that holds no chunks."""
    position = data_position.encode(data_states) if data_states else None
    files = orbax_format.files(draft.manifest, draft.snapshot.shardings, position)
    with stores.writing(folder):
        if indexes := {rank: receipt["index"] for rank, receipt in enumerate(receipts) if receipt["index"]}:
            merged = stores.merge(folder / orbax_format.ITEMS, indexes)
            files[f"{orbax_format.ITEMS}/{stores.OCDBT_MANIFEST}"] = merged
        progress.advance()
        files[manifests.FILE] = dataclasses.replace(
            draft.manifest,
            files={path: zarr.checksum(data) for path, data in files.items()},
            chunk_files={key: crc for receipt in receipts for key, crc in receipt["checksums"].items()},
        ).encode()
        store = stores.open_files(folder)
        for write in [stores.NewFile(store, path, data) for path, data in files.items()]:
            write.result()
            progress.advance()
