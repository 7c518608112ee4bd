"""Regular grids over an array: the shards of a sharding, the chunks in storage, and where they overlap."""

import collections
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .tree import Shape

Index = tuple[int, ...]
Box = tuple[slice, ...]
Group = tuple[int, ...]
"""Process indices, sorted."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """A grid of cells, each with the processes that hold it. Compared by identity: a cheap cache key."""

    holders: np.ndarray
    """For each cell, an index into `groups`."""
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, grid: Shape, holders: Mapping[Index, set[int]]) -> "Tiling":
        numbers: dict[Group, int] = {}
        cells = [tuple(sorted(holders.get(cell, ()))) for cell in indices(grid)]
        flat = [numbers.setdefault(group, len(numbers)) for group in cells]
        return cls(np.array(flat, np.int64).reshape(grid), tuple(numbers))

    @property
    def grid(self) -> Shape:
        return self.holders.shape

    @functools.cached_property
    def _counts(self) -> collections.Counter[int]:
        counts: collections.Counter[int] = collections.Counter()
        for group, cells in zip(self.groups, np.bincount(self.holders.ravel()).tolist(), strict=True):
            counts.update(dict.fromkeys(group, cells))
        return counts

    def count_held(self, process: int) -> int:
        return self._counts[process]

    def cell_shape(self, shape: Shape) -> Shape:
        return tuple(max(1, size // count) for size, count in zip(shape, self.grid, strict=True))

    def transposed(self, axes: Sequence[int]) -> "Tiling":
        return Tiling(self.holders.transpose(axes), self.groups)

    def block_shape(self, shape: Shape) -> Shape:
        """That of the largest equal blocks of cells in each of which all cells have the same holders."""
        sizes = []
        for axis, (count, width) in enumerate(zip(self.grid, self.cell_shape(shape), strict=True)):
            borders = np.nonzero(np.diff(self.holders, axis=axis))[axis] + 1
            sizes.append(width * math.gcd(count, *borders.tolist()))
        return tuple(sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """What a sharding means for arrays of one rank, whatever their shape."""

    tiling: Tiling
    cell_of: Mapping[Any, Index]
    """By device."""
    shard_of: Mapping[Index, int]
    """For this process's cells, an argument for `addressable_data`, which is far cheaper than a `Shard`."""
    local_cells: Mapping[Any, Index]
    """By device, for this process's devices in the order of their shards."""
    digest: int
    """Equal on two processes if they put the same cells on the same devices."""


@functools.lru_cache(maxsize=4096)
def placement(sharding: Any, rank: int) -> Placement:
    # Every way to split divides the number of devices, so one probe serves all shapes.
    size = sharding.num_devices
    probe = (size,) * rank
    shard = sharding.shard_shape(probe)
    cell_of = {
        device: tuple((part.start or 0) // width for part, width in zip(box, shard, strict=True))
        for device, box in sharding.devices_indices_map(probe).items()
    }
    holders: dict[Index, set[int]] = {}
    for device, cell in cell_of.items():
        holders.setdefault(cell, set()).add(device.process_index)
    local = sharding.addressable_devices_indices_map(probe)
    shard_of = {cell_of[device]: number for number, device in enumerate(local)}
    digest = zlib.crc32(repr(sorted((device.id, cell) for device, cell in cell_of.items())).encode())
    tiling = Tiling.of(tuple(size // width for width in shard), holders)
    return Placement(tiling, cell_of, shard_of, {device: cell_of[device] for device in local}, digest)


def is_global(value: Any, members: Group) -> bool:
    """Whether processes hold parts of this value, rather than each its own copy of the whole."""
    return spans(getattr(value, "sharding", None), members)


def spans(sharding: Any, members: Group) -> bool:
    """Whether a sharding spreads one array over the job. In a job of one process, any does."""
    return isinstance(sharding, jax.sharding.Sharding) and (
        len(members) == 1 or not sharding.is_fully_addressable
    )


@functools.lru_cache(maxsize=1024)
def describe_sharding(sharding: Any) -> str:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return f"P({', '.join(map(repr, sharding.spec))})"
    return "one device" if sharding.num_devices == 1 else type(sharding).__name__


@functools.lru_cache(maxsize=4096)
def shard_shape(sharding: Any, shape: Shape) -> Shape | None:
    """None if the sharding does not split this shape evenly."""
    try:
        return sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError):
        return None


@functools.lru_cache(maxsize=256)
def whole(group: Group, rank: int) -> Tiling:
    """One cell, which all of `group` hold."""
    return Tiling(np.zeros((1,) * rank, np.int64), (group,))


def cut(array: np.ndarray, box: Box) -> np.ndarray:
    """A view of a box. Plain indexing would turn an array with no axes into a scalar."""
    return array[box] if box else array


def indices(grid: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, grid))


def box_of(shape: Shape, tile: Shape, index: Index) -> Box:
    """The part of the array that a tile covers; at the far edges it is smaller than the tile."""
    return tuple(
        slice(at * width, min((at + 1) * width, size))
        for size, width, at in zip(shape, tile, index, strict=True)
    )


@functools.lru_cache(maxsize=16384)
def overlaps(
    shape: Shape, chunk_shape: Shape, chunk: Index, cell_shape: Shape
) -> dict[Index, tuple[Box, Box]]:
    """The cells that a chunk touches, each with the common piece as a box in the chunk and in the cell."""
    axes = []
    for part, width in zip(box_of(shape, chunk_shape, chunk), cell_shape, strict=True):
        axis = []
        for cell in range(part.start // width, -(-part.stop // width)):
            start, stop = max(part.start, cell * width), min(part.stop, (cell + 1) * width)
            in_cell = slice(start - cell * width, stop - cell * width)
            axis.append((cell, slice(start - part.start, stop - part.start), in_cell))
        axes.append(axis)
    return {
        tuple(part[0] for part in piece): (tuple(part[1] for part in piece), tuple(part[2] for part in piece))
        for piece in itertools.product(*axes)
    }
