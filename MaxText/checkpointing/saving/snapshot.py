"""Taking this process's share of a state out of the training loop's reach. This is the pause."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import UsageError, listing
from ..arrays.tiling import Group, Index, Tiling, cut, overlaps, placement, whole
from ..arrays.tree import Deferred, FlatTree, Leaf, Shape
from . import plan as save_plan

_DEVICE_HEADROOM = 0.9


def is_global(value: Any, members: Group) -> bool:
    """Whether processes hold parts of this value, rather than each its own copy of the whole."""
    sharding = getattr(value, "sharding", None)
    return isinstance(sharding, jax.sharding.Sharding) and (
        len(members) == 1 or not sharding.is_fully_addressable
    )


def raw_values(flat: FlatTree) -> list[Any]:
    """The values to store: random keys as their data. Refuses what holds no value."""
    problems = []
    for leaf, value in zip(flat.leaves, flat.values, strict=True):
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            problems.append(f"{leaf.path}: a {type(value).__name__} has a shape but no value")
        elif isinstance(value, jax.Array) and value.is_deleted():
            problems.append(f"{leaf.path}: this array was donated or deleted")
    if problems:
        raise UsageError(f"This state cannot be stored:{listing(problems)}")
    pairs = zip(flat.leaves, flat.values, strict=True)
    return [jax.random.key_data(value) if leaf.key_impl else value for leaf, value in pairs]


@dataclasses.dataclass
class Share:
    """The chunks of one leaf that this process writes, and the cells that they are cut from."""

    leaf: Leaf
    cell_shape: Shape
    chunks: list[Index]
    cells: dict[Index, Any]

    def chunk(self, index: Index) -> np.ndarray:
        leaf = self.leaf
        pieces = overlaps(leaf.shape, leaf.chunk_shape, index, self.cell_shape)
        parts = [(in_chunk, cut(self.cells[cell], in_cell)) for cell, (in_chunk, in_cell) in pieces.items()]
        if parts[0][1].shape == leaf.chunk_shape:
            return parts[0][1]
        chunk = np.zeros(leaf.chunk_shape, leaf.numpy_dtype)
        for in_chunk, part in parts:
            chunk[in_chunk] = part
        return chunk


class Snapshot:
    """The value of a state at one moment, whatever is donated or changed afterwards."""

    def __init__(
        self,
        flat: FlatTree,
        members: Group,
        chunk_limit: int,
        on_device: bool = False,
        writers: Group | None = None,
    ) -> None:
        """Only `writers` (default: all `members`) share the chunks that several processes hold."""
        values = raw_values(flat)
        self.shardings = [getattr(value, "sharding", None) for value in values]
        self.leaves = list(flat.leaves)
        arrays: list[tuple[Leaf, Tiling]] = []
        for number, (leaf, value) in enumerate(zip(flat.leaves, values, strict=True)):
            if leaf.has_chunks:
                rank, spread = len(leaf.shape), is_global(value, members)
                tiling = placement(value.sharding, rank).tiling if spread else whole(members, rank)
                chunk_shape = save_plan.chunk_shape(
                    leaf.shape, leaf.numpy_dtype.itemsize, tiling, chunk_limit
                )
                sharding = describe_sharding(value.sharding) if spread else ""
                self.leaves[number] = dataclasses.replace(leaf, chunk_shape=chunk_shape, sharding=sharding)
                arrays.append((self.leaves[number], tiling))

        plan = save_plan.chunks_to_write(arrays, jax.process_index(), writers)
        stored = [value for leaf, value in zip(flat.leaves, values, strict=True) if leaf.has_chunks]
        self._shares = collections.deque(
            _share(leaf, tiling, chunks, value, members)
            for (leaf, tiling), chunks, value in zip(arrays, plan, stored, strict=True)
            if chunks
        )
        self.chunk_count = sum(len(share.chunks) for share in self._shares)
        self.nbytes = sum(len(share.chunks) * share.leaf.chunk_bytes for share in self._shares)
        self._on_device = on_device and _has_room(self._device_cells())
        if self._on_device:
            self._replace_device_cells(jax.device_put(self._device_cells(), may_alias=False))
        else:
            self._replace_device_cells(to_host(self._device_cells()))

    def drain(self) -> Iterator[Share]:
        """Hands the shares over one by one, so that each one's memory is free once it is written."""
        if self._on_device:
            self._replace_device_cells(to_host(self._device_cells()))
        while self._shares:
            share = self._shares.popleft()
            for cell, value in share.cells.items():
                if isinstance(value, Deferred):
                    share.cells[cell] = _load(share.leaf, value)
            yield share

    def _device_cells(self) -> list[jax.Array]:
        return [
            cell for share in self._shares for cell in share.cells.values() if not isinstance(cell, _HOST)
        ]

    def _replace_device_cells(self, replacements: Sequence[Any]) -> None:
        remaining = iter(replacements)
        for share in self._shares:
            share.cells = {
                at: cell if isinstance(cell, _HOST) else next(remaining) for at, cell in share.cells.items()
            }


_HOST = (np.ndarray, Deferred)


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
    array = np.asarray(deferred.load())
    if (array.shape, array.dtype) != (leaf.shape, leaf.numpy_dtype):
        raise UsageError(
            f"{leaf.path} was promised as {leaf.type_name}, but is {array.dtype}{list(array.shape)}."
        )
    return array


def to_host(shards: Sequence[jax.Array], platform: str | None = None) -> list[np.ndarray]:
    """Starts all copies before it waits for any.

    On CPU nothing is copied: while a view is held, XLA takes a new buffer instead of a donated one.
    """
    platform = platform or jax.default_backend()
    if platform == "gpu":  # pinned memory is the fast way off a GPU
        pinned = [shard.sharding.with_memory_kind("pinned_host") for shard in shards]
        shards = jax.device_put(list(shards), pinned)
    elif platform != "cpu":
        for shard in shards:
            shard.copy_to_host_async()
    return [np.asarray(shard) for shard in shards]


def _has_room(shards: Sequence[jax.Array]) -> bool:
    """Whether each device could hold a copy of its shards beside the most that it has ever needed."""
    extra: collections.Counter[Any] = collections.Counter()
    for shard in shards:
        extra[shard.device] += shard.nbytes
    for device, nbytes in extra.items():
        stats = device.memory_stats() or {}
        peak, limit = stats.get("peak_bytes_in_use", 0), stats.get("bytes_limit", float("inf"))
        if peak + nbytes > _DEVICE_HEADROOM * limit:
            return False
    return True


@functools.lru_cache(maxsize=1024)
def describe_sharding(sharding: Any) -> str:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return f"P({', '.join(map(repr, sharding.spec))})"
    return "one device" if sharding.num_devices == 1 else type(sharding).__name__
