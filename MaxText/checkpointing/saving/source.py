"""Where the writer of a step gets its chunks: from a `Snapshot` of devices, or from another checkpoint."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..arrays.tiling import Index, Tiling, cut, indices, overlaps
from ..arrays.tree import Leaf, Shape

ReadChunk = Callable[[Index], np.ndarray]
"""Gives a chunk of one leaf, without its padding. Several threads call it."""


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


class Source:
    """This process's share of a step.

    Attributes:
        shardings: for each leaf, what stock Orbax is told of its sharding.
        arrays: the leaves that devices or hosts hold, and who holds their cells.
    """

    def __init__(self, shares: Iterable[Share], shardings: list[Any]) -> None:
        self.shardings, self.arrays = shardings, list[tuple[Leaf, Tiling]]()
        self.refill(shares)

    def refill(self, shares: Iterable[Share]) -> None:
        """At first, or after `drain`."""
        self._shares = collections.deque(shares)
        self.nbytes = sum(len(share.chunks) * share.leaf.chunk_bytes for share in self._shares)

    def planned(self) -> list[tuple[Leaf, list[Index]]]:
        """The chunks that `drain` has yet to hand over."""
        return [(share.leaf, share.chunks) for share in self._shares]

    def drain(self) -> Iterator[Share]:
        """Hands the shares over one by one, so that each one's memory is free once it is written."""
        while self._shares:
            yield self._next()

    def _next(self) -> Share:
        return self._shares.popleft()


class Stream(Source):
    """Whole leaves. Each is opened in its turn, and a chunk is read by the thread that writes it."""

    def __init__(self, leaves: list[Leaf], shardings: list[Any], open_leaf: Callable[[Leaf], ReadChunk]):
        arrays = (leaf for leaf in leaves if leaf.has_chunks)
        super().__init__(
            (Share(x, x.chunk_shape, list(indices(x.chunk_grid)), {}) for x in arrays), shardings
        )
        self._open = open_leaf

    def _next(self) -> Share:
        share = super()._next()
        return dataclasses.replace(share, cells=_Unread(self._open(share.leaf)))


class _Unread(dict[Index, Any]):
    """Cells that are read when they are looked up, and not kept."""

    def __init__(self, read: ReadChunk) -> None:
        self._read = read

    def __missing__(self, index: Index) -> np.ndarray:
        return self._read(index)
