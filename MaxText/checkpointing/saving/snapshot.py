"""Taking this process's share of a state out of the training loop's reach. This is the pause."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import UsageError, explain, listing
from ...runtime.log import format_bytes, logger
from ..arrays.tiling import (
    Group,
    Index,
    Tiling,
    describe_sharding,
    is_global,
    overlaps,
    placement,
    whole,
)
from ..arrays.tree import Deferred, FlatTrees, Leaf, raw_values
from ..format import manifest
from ..options import Options
from . import off_device, plan
from .source import Share, Source

_HOST = (np.ndarray, Deferred)


class Snapshot(Source):
    """The value of some trees at one moment, whatever is donated or changed afterwards."""

    def __init__(
        self,
        flat: FlatTrees,
        members: Group,
        chunk_limit: int,
        options: Options,
        writers: Group | None = None,
    ) -> None:
        """Only `writers` (default: all `members`) share the chunks that several processes hold."""
        values = raw_values(flat)
        self.leaves = list(flat.leaves)
        arrays: list[tuple[Leaf, Tiling]] = []
        for number, (leaf, value) in enumerate(zip(flat.leaves, values, strict=True)):
            if leaf.has_chunks:
                rank, spread = len(leaf.shape), is_global(value, members)
                tiling = placement(value.sharding, rank).tiling if spread else whole(members, rank)
                chunk_shape = plan.chunk_shape(leaf.shape, leaf.numpy_dtype.itemsize, tiling, chunk_limit)
                sharding = describe_sharding(value.sharding) if spread else ""
                self.leaves[number] = dataclasses.replace(leaf, chunk_shape=chunk_shape, sharding=sharding)
                arrays.append((self.leaves[number], tiling))
        _require_readable(self.leaves)

        mine = plan.chunks_to_write(arrays, jax.process_index(), writers)
        stored = [value for leaf, value in zip(flat.leaves, values, strict=True) if leaf.has_chunks]
        shares = (
            _share(leaf, tiling, chunks, value, members)
            for (leaf, tiling), chunks, value in zip(arrays, mine, stored, strict=True)
            if chunks
        )
        super().__init__(shares, [getattr(value, "sharding", None) for value in values])
        self.arrays = arrays
        self._in_flight, cells = options.device_to_host_cap, _device_cells(self._shares)
        self._room = off_device.Room.for_copies(cells) if options.checkpoint_device_snapshot else None
        if self._room:
            _replace_device_cells(self._shares, off_device.copy_on_device(cells))
            return
        if options.checkpoint_device_snapshot:
            _warn_of_no_room()
        _replace_device_cells(self._shares, off_device.to_host(cells, self._in_flight))

    def drain(self) -> Iterator[Share]:
        yield from super().drain()
        self._room = None

    def _next(self) -> Share:
        if self._room and _device_cells([self._shares[0]]):
            self._fetch_some()
        share = super()._next()
        for cell, value in share.cells.items():
            if isinstance(value, Deferred):
                share.cells[cell] = _load(share.leaf, value)
        return share

    def _fetch_some(self) -> None:
        """Moves the next shares from the devices to the host: as many as may be in flight, and at least
        one."""
        sizes = (len(share.chunks) * share.leaf.chunk_bytes for share in self._shares)
        fitting = sum(
            1 for _ in itertools.takewhile(lambda n: n <= self._in_flight, itertools.accumulate(sizes))
        )
        shares = list(itertools.islice(self._shares, max(1, fitting)))
        _replace_device_cells(shares, off_device.to_host(_device_cells(shares), self._in_flight))


@functools.cache
def _warn_of_no_room() -> None:
    logger.warning(
        "The devices have no room for a snapshot. Until they have, saves wait for the copy to the host."
    )


def _device_cells(shares: Iterable[Share]) -> list[jax.Array]:
    return [cell for share in shares for cell in share.cells.values() if not isinstance(cell, _HOST)]


def _replace_device_cells(shares: Iterable[Share], replacements: Sequence[Any]) -> None:
    remaining = iter(replacements)
    for share in shares:
        share.cells = {
            at: cell if isinstance(cell, _HOST) else next(remaining) for at, cell in share.cells.items()
        }


def _require_readable(leaves: list[Leaf]) -> None:
    if beyond := manifest.beyond_limits(leaves):
        limits = (
            f"an array may have {manifest.MAX_RANK} axes, {format_bytes(manifest.MAX_ARRAY_BYTES)} and "
            f"{manifest.MAX_CHUNKS:,} chunks"
        )
        problems = [f"{leaf.label}: {leaf.type_name} could not be read again: {limits}" for leaf in beyond]
        raise UsageError(f"This state cannot be stored:{listing(problems)}")


def _share(leaf: Leaf, tiling: Tiling, chunks: list[Index], value: Any, members: Group) -> Share:
    cell_shape = tiling.cell_shape(leaf.shape)
    if is_global(value, members):
        wanted = {
            cell for chunk in chunks for cell in overlaps(leaf.shape, leaf.chunk_shape, chunk, cell_shape)
        }
        shard_of = placement(value.sharding, len(leaf.shape)).shard_of
        cells = {cell: value.addressable_data(shard_of[cell]) for cell in wanted}
        return Share(leaf, cell_shape, chunks, cells)
    if not isinstance(value, Deferred):
        value = np.asarray(value) if isinstance(value, jax.Array) else np.array(value, leaf.numpy_dtype)
    return Share(leaf, cell_shape, chunks, {(0,) * len(leaf.shape): value})


def _load(leaf: Leaf, deferred: Deferred) -> np.ndarray:
    try:
        array = np.asarray(deferred.load())
    except OSError as error:  # which must not be taken for a failure to write
        raise explain(error) from error
    if (array.shape, array.dtype) != (leaf.shape, leaf.numpy_dtype):
        raise UsageError(
            f"{leaf.label} was promised as {leaf.type_name}, but is {array.dtype}{list(array.shape)}."
        )
    return array
