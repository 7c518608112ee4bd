"""Statistics and comparisons of stored arrays, chunk by chunk."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..checkpointing import Checkpoint, Leaf
from ..checkpointing.arrays.tiling import box_of, cut, indices
from ..checkpointing.directory.finding import naming_damage
from ..convert.chunks import layers_of, read_chunk, rechunked
from ..runtime.concurrency.bounded_io import BoundedIO
from .output import progress_bar

T = TypeVar("T")
Pair = tuple[np.ndarray, np.ndarray]

_MEMORY = 128 * 2**20
_ELEMENTS = 2**18  # that are widened to 64 bits at a time


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The first four are of the finite values, and NaN if there are none. Complex ones count by magnitude."""

    min: float
    max: float
    mean: float
    std: float
    zeros: int
    nans: int
    infinities: int


@dataclasses.dataclass(frozen=True)
class Difference:
    elements: int
    differing: int
    """By their bits if the types are the same, so -0.0 differs from 0.0; else by value."""
    max_abs: float
    relative: float
    """The norm of the difference over the norm of the first array."""


def all_leaves(stored: Checkpoint, state: str | None) -> dict[str, Leaf]:
    """Those of every tree, by path. Outside the tree `state`, a path begins with its item and a slash."""
    with naming_damage(stored.location):
        leaves = [
            leaf for item in stored.trees for leaf in stored.tree(item).values() if leaf.kind != "empty"
        ]
    found = {leaf.path if leaf.item == state else f"{leaf.item}/{leaf.path}": leaf for leaf in leaves}
    if len(found) < len(leaves):  # two paths can be spelled alike
        return {f"{leaf.item}/{leaf.name}": leaf for leaf in leaves}
    return found


def measure_all(leaves: Sequence[Leaf], measure: Callable[[Leaf], T], label: str) -> list[T]:
    """Small leaves go side by side, which hides a bucket's latency; large ones go alone."""
    results: dict[Leaf, T] = {}
    with progress_bar(label, sum(leaf.nbytes for leaf in leaves)) as bar:

        def work(batch: list[Leaf]) -> None:
            for leaf in batch:
                results[leaf] = measure(leaf)
                bar.update(leaf.nbytes)

        weighed = ((max(leaf.nbytes, _MEMORY // 32), leaf) for leaf in leaves)
        BoundedIO("measuring", _MEMORY, min(8, 2 * (os.cpu_count() or 1))).run(weighed, work)
    return [results[leaf] for leaf in leaves]


@np.errstate(all="ignore")
def statistics(stored: Checkpoint, leaf: Leaf) -> Statistics:
    count = zeros = nans = infinities = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    for index in indices(leaf.chunk_grid):
        for part in map(_widened, _slices(read_chunk(stored, leaf, index))):
            values = np.abs(part) if np.iscomplexobj(part) else part
            nans += int(np.isnan(values).sum())
            infinities += int(np.isinf(values).sum())
            if not (finite := values[np.isfinite(values)]).size:
                continue
            zeros += int((finite == 0).sum())
            low, high = min(low, finite.min()), max(high, finite.max())
            # Deviations are merged, not raw squares, which would cancel when the mean is large.
            shift, share = finite.mean() - mean, finite.size / (count + finite.size)
            squares += finite.var() * finite.size + shift**2 * count * share
            mean, count = mean + shift * share, count + finite.size
    moments = (low, high, mean, math.sqrt(squares / count)) if count else (math.nan,) * 4
    low, high, mean, std = map(float, moments)
    return Statistics(low, high, mean, std, zeros, nans, infinities)


@np.errstate(all="ignore")
def difference(parts: Iterator[Pair]) -> Difference:
    """Of two arrays, given part by part."""
    elements, differing, largest, error, norm = 0, 0, np.float64(0), np.float64(0), np.float64(0)
    for one, other in (pair for a, b in parts for pair in zip(_slices(a), _slices(b), strict=True)):
        elements += one.size
        wide, other_wide = _widened(one), _widened(other)
        if one.dtype == other.dtype:
            unequal = _bits(one) != _bits(other)
        else:
            unequal = (wide != other_wide) & ~(np.isnan(wide) & np.isnan(other_wide))
        gaps = np.abs(wide[unequal] - other_wide[unequal])
        differing += gaps.size
        largest = np.maximum(largest, gaps.max(initial=0))
        error += np.square(gaps).sum()
        norm += np.square(np.abs(wide)).sum(where=np.isfinite(wide))
    relative = float(np.sqrt(error / norm)) if error else 0.0
    return Difference(elements, differing, float(largest), relative)


def aligned(first: Checkpoint, leaf: Leaf, second: Checkpoint, twin: Leaf) -> Iterator[Pair]:
    """The same parts of two arrays of one shape, however each is chunked."""
    read_twin = rechunked(second, twin, leaf.chunk_shape, _MEMORY)
    return ((read_chunk(first, leaf, index), read_twin(index)) for index in indices(leaf.chunk_grid))


def aligned_layers(scanned: Checkpoint, stack: Leaf, apart: Checkpoint, layers: list[Leaf]) -> Iterator[Pair]:
    """As `aligned`, for a scanned parameter and the same layers stored one by one."""
    for array, layer in zip(layers_of(scanned, stack), layers, strict=True):
        for index in indices(layer.chunk_grid):
            yield cut(array, box_of(layer.shape, layer.chunk_shape, index)), read_chunk(apart, layer, index)


def _slices(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = np.ascontiguousarray(array).reshape(-1)
    return (flat[start : start + _ELEMENTS] for start in range(0, flat.size, _ELEMENTS))


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")
