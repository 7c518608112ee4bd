"""How arrays are cut into chunks, and which process writes each. No devices, no I/O."""

import functools
import heapq
import math
from collections.abc import Sequence

import numpy as np

from ...runtime.storage import Capabilities
from ..arrays.tiling import Group, Index, Tiling
from ..arrays.tree import Leaf, Shape, grid_of

_SMALL_BYTES = 2**20
_MOST_CHUNKS = 2**18


def chunk_limit(state_bytes: int, preferred: int, memory_cap: int) -> int:
    """The largest chunk, given the size that the storage prefers.

    Each chunk costs Python's time, and on a bucket a request. A larger one would make a restore onto another
    mesh read more than it needs. A huge state gets larger ones all the same, to keep its index small.
    """
    return min(max(preferred, state_bytes // _MOST_CHUNKS), 64 * _SMALL_BYTES, max(1024, memory_cap // 16))


def file_limit(share_bytes: int, storage: Capabilities, memory: int) -> int:
    """The largest data file of a process that has so much to write.

    A bucket limits each stream, so a small share gets small files, to have some for every stream.
    """
    for_all_streams = max(storage.chunk_bytes, share_bytes // (4 * storage.write_streams))
    return min(storage.file_bytes, for_all_streams, memory // storage.write_streams)


@functools.lru_cache(maxsize=4096)
def chunk_shape(shape: Shape, itemsize: int, tiling: Tiling, limit: int) -> Shape:
    """A chunk shape such that every chunk lies wholly on each process that holds any of it."""
    chunk = list(tiling.cell_shape(shape))
    for axis in reversed(range(len(shape))):  # small neighbours with the same holders share a chunk
        room = min(limit, _SMALL_BYTES) // (math.prod(chunk) * itemsize)
        if shape[axis]:
            chunk[axis] *= _longest_run(tiling.holders, axis, room)
    # Large shards are cut, along the leading axes first so that the pieces are contiguous.
    for thrifty in (True, False):
        for axis in range(len(shape)):
            others = math.prod(chunk) // chunk[axis] * itemsize
            if others * chunk[axis] <= limit:
                return tuple(chunk)
            most = max(1, limit // others)
            width = _widest(chunk[axis], most, must_divide=tiling.grid[axis] > 1)
            # An awkward size (a prime) would give crumbs. Prefer another axis; never go below a floor.
            if width * others >= limit // (4 if thrifty else 1024):
                chunk[axis] = width
    return tuple(chunk)


def _longest_run(holders: np.ndarray, axis: int, most: int) -> int:
    """The largest number of cells, up to `most`, in which the holders never change along an axis."""
    lines = np.moveaxis(holders, axis, 0).reshape(holders.shape[axis], -1)
    changes = np.flatnonzero((lines[1:] != lines[:-1]).any(axis=1)) + 1
    return _largest_divisor(math.gcd(len(lines), *changes.tolist()), most)


def _widest(size: int, most: int, must_divide: bool) -> int:
    divisor = _largest_divisor(size, most)
    if must_divide or 2 * divisor > most:
        return divisor
    return -(-size // -(-size // most))  # even parts; the last is padded by a few elements


def _largest_divisor(number: int, most: int) -> int:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return max((d for factor in small for d in (factor, number // factor) if d <= most), default=1)


def chunks_to_write(
    leaves: Sequence[tuple[Leaf, Tiling]], process: int, writers: Group | None = None
) -> list[list[Index]]:
    """For each leaf, the chunks that `process` writes.

    Each chunk goes to whichever of its holders among `writers` (default: all) has least to write so far.
    All of them see the same chunks in the same order, so they agree without a word, and a process plans
    only for the chunks that it holds.
    """
    loads: dict[Group, list[tuple[int, int]]] = {}
    plan = []
    for leaf, tiling in leaves:
        mine = []
        for group, chunks in _held(leaf.shape, leaf.chunk_shape, tiling, process, writers):
            if len(group) == 1:
                mine += chunks
                continue
            load = loads.get(group) or loads.setdefault(group, [(0, member) for member in group])
            for chunk in chunks:
                total, member = load[0]
                heapq.heapreplace(load, (total + leaf.chunk_bytes, member))
                if member == process:
                    mine.append(chunk)
        plan.append(mine)
    return plan


@functools.lru_cache(maxsize=4096)
def _held(
    shape: Shape, chunk: Shape, tiling: Tiling, process: int, writers: Group | None
) -> list[tuple[Group, list[Index]]]:
    """The chunks that `process` holds, by the group of those who could write them."""
    first_cells = [
        np.arange(count) * width // cell
        for count, width, cell in zip(grid_of(shape, chunk), chunk, tiling.cell_shape(shape), strict=True)
    ]
    holders = tiling.holders[np.ix_(*first_cells)]
    return [
        (
            group if writers is None else tuple(member for member in group if member in writers),
            [tuple(index) for index in np.argwhere(holders == number).tolist()],
        )
        for number, group in enumerate(tiling.groups)
        if process in group
    ]
