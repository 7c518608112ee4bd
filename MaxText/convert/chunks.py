"""Reading a stored array in other pieces than the chunks that it has, without holding all of it."""

import collections
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..checkpointing import Checkpoint, Leaf
from ..checkpointing.arrays.tiling import Box, Index, box_of, cut, indices, overlaps
from ..checkpointing.arrays.tree import Shape
from ..checkpointing.directory.finding import naming_damage
from ..model.parameters import LAYER_AXIS
from ..runtime.errors import UsageError

_STRAY_WEIGHTS = 1e-3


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


def rechunked(
    stored: Checkpoint, leaf: Leaf, chunk_shape: Shape, memory: int
) -> Callable[[Index], np.ndarray]:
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


def without_layers(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return axes[:LAYER_AXIS] + axes[LAYER_AXIS + 1 :]


def layers_of(stored: Checkpoint, stack: Leaf, scratch: str | None = None) -> Iterator[np.ndarray]:
    """The layers of a scanned parameter, one by one.

    A stack is a good part of the model, and each of its chunks may cut through all layers. So the chunks are
    read once and sorted by layer in a temporary file, in the folder `scratch`.
    """
    pieces: dict[int, list[tuple[Box, int]]] = collections.defaultdict(list)
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for index in indices(stack.chunk_grid):
            box = box_of(stack.shape, stack.chunk_shape, index)
            chunk = read_chunk(stored, stack, index)
            for layer, piece in enumerate(np.moveaxis(chunk, LAYER_AXIS, 0), box[LAYER_AXIS].start):
                pieces[layer].append((without_layers(box), spool.tell()))
                spool.write(piece.tobytes())
        for layer in range(stack.shape[LAYER_AXIS]):
            array = np.empty(without_layers(stack.shape), stack.numpy_dtype)
            for box, offset in pieces[layer]:
                spool.seek(offset)
                target = array[box]
                target[...] = np.frombuffer(spool.read(target.nbytes), array.dtype).reshape(target.shape)
            yield array
