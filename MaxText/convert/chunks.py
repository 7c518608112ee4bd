"""Reading a stored array in other pieces than the chunks that it has, without holding all of it."""

import collections
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checkpointing import Checkpoint, Leaf
from ..checkpointing.arrays.checksums import raw_bytes
from ..checkpointing.arrays.tiling import Box, Index, box_of, cut, indices, overlaps
from ..checkpointing.arrays.tree import Shape, grid_of
from ..checkpointing.directory.finding import naming_damage
from ..checkpointing.saving.source import ReadChunk
from ..model.parameters import LAYER_AXIS
from ..runtime.concurrency.bounded_io import for_each
from ..runtime.errors import UsageError
from ..runtime.storage import Location

_STRAY_WEIGHTS = 1e-3
_READ_BYTES = 64 * 2**20


def read(stored: Checkpoint, leaf: Leaf) -> np.ndarray:
    with naming_damage(stored.location):
        return stored.read(leaf)


def read_chunk(stored: Checkpoint, leaf: Leaf, index: Index) -> np.ndarray:
    with naming_damage(stored.location):
        return stored.read_chunk(leaf, index)


@np.errstate(all="ignore")
def cast(values: np.ndarray, dtype: Any, label: str, are_weights: bool) -> np.ndarray:
    """Refuses to turn a value into an infinity or into zero.

    Among millions of weights a few happen to lie that close to zero. Those are rounded like the others.
    """
    result = values.astype(dtype, order="C", copy=False)
    if np.can_cast(values.dtype, dtype):
        return result
    advice = "Choose a type with a wider range."
    if (lost := np.isinf(result) & np.isfinite(values)).any():
        raise UsageError(f"{label} holds {values[lost][0]}, which is too large for {result.dtype}. {advice}")
    kept = np.count_nonzero(result)
    if np.count_nonzero(values) - kept > are_weights * _STRAY_WEIGHTS * kept:
        example = values[(result == 0) & (values != 0)][0]
        raise UsageError(
            f"{label} holds values such as {example:.3g}, which are zero in {result.dtype}. {advice}"
        )
    return result


def rechunked(stored: Checkpoint, leaf: Leaf, chunk_shape: Shape, memory: int) -> ReadChunk:
    """Reads the array by the chunks of another grid. Its own are kept while they fit in `memory` bytes."""
    read_own = functools.partial(read_chunk, stored, leaf)
    if chunk_shape == leaf.chunk_shape:
        return read_own
    read_once = functools.lru_cache(max(1, memory // leaf.chunk_bytes))(read_own)

    def assemble(index: Index) -> np.ndarray:
        box = box_of(leaf.shape, chunk_shape, index)
        chunk = np.empty([part.stop - part.start for part in box], leaf.numpy_dtype)
        for at, (here, there) in overlaps(leaf.shape, chunk_shape, index, leaf.chunk_shape).items():
            chunk[here] = cut(read_once(at), there)
        return chunk

    return assemble


def tiles(leaf: Leaf, read: ReadChunk, tile: Shape, scratch: Location | None = None) -> Iterator[np.ndarray]:
    """The array by the tiles of another grid, in order. Each of its chunks is read once.

    Any chunk may cut through all tiles. So they are sorted by tile in a temporary file, beside the result
    `scratch` if that is on a disk: the system's folder may be small.
    """
    grid, at_once = list(indices(leaf.chunk_grid)), min(8, max(1, _READ_BYTES // leaf.chunk_bytes))
    batches = (for_each(grid[start : start + at_once], read) for start in range(0, len(grid), at_once))
    if tile == leaf.chunk_shape:
        yield from itertools.chain.from_iterable(batches)
        return
    pieces: dict[Index, list[tuple[Box, int]]] = collections.defaultdict(list)
    with tempfile.TemporaryFile(
        dir=scratch.path if scratch and scratch.capabilities.file_system else None
    ) as spool:
        for index, chunk in zip(grid, itertools.chain.from_iterable(batches), strict=True):
            for at, (here, there) in overlaps.__wrapped__(leaf.shape, leaf.chunk_shape, index, tile).items():
                pieces[at].append((there, spool.tell()))
                spool.write(raw_bytes(chunk[here]))
        for at in indices(grid_of(leaf.shape, tile)):
            array = np.empty(
                [part.stop - part.start for part in box_of(leaf.shape, tile, at)], leaf.numpy_dtype
            )
            for box, offset in pieces.pop(at):
                spool.seek(offset)
                target = array[box]
                target[...] = np.frombuffer(spool.read(target.nbytes), array.dtype).reshape(target.shape)
            yield array


def in_c_order(leaf: Leaf, read: ReadChunk, scratch: Location) -> Iterator[np.ndarray]:
    """The elements, in pieces no larger than a chunk."""
    tile, room = list(leaf.shape), math.prod(leaf.chunk_shape)
    for axis in reversed(range(len(tile))):
        tile[axis] = max(1, min(tile[axis], room))
        room //= tile[axis]
    return tiles(leaf, read, tuple(tile), scratch)


def layers_of(stored: Checkpoint, stack: Leaf, scratch: Location | None = None) -> Iterator[np.ndarray]:
    """The layers of a scanned parameter, one by one. A stack is a good part of the model."""
    layer = (*stack.shape[:LAYER_AXIS], 1, *stack.shape[LAYER_AXIS + 1 :])
    found = tiles(stack, functools.partial(read_chunk, stored, stack), layer, scratch)
    return (array.squeeze(LAYER_AXIS) for array in found)
