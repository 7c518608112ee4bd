"""A step of ours to which stock Orbax has added items, by saving into a new folder inside it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....runtime.concurrency.bounded_io import for_each
from ...arrays.tree import Leaf
from .. import orbax_metadata as orbax
from ..checkpoint import Checkpoint, ChunkId, state_among
from ..manifest import Item
from ..native import NativeCheckpoint
from .checkpoint import StockCheckpoint, item_in


def with_added_items(ours: NativeCheckpoint, names: list[str]) -> NativeCheckpoint:
    """`names` are those in the step. A folder counts if Orbax has finished it; a user's own do not."""

    def added(name: str) -> Item | None:
        contents = (ours.location / name).children()
        is_item = {orbax.TREE_METADATA, orbax.STEP_METADATA, orbax.MARKER, orbax.JSON_FILE} & set(contents)
        return item_in(ours.location / name, contents, None) if is_item else None

    known = {*ours.items, orbax.MARKER}
    others = [x for x in names if not (x in known or x.startswith("_") or orbax.TEMPORARY in x)]
    items = {name: item for name, item in zip(others, for_each(others, added), strict=True) if item}
    return Extended(ours, StockCheckpoint(ours.location, ours.step, items)) if items else ours


class Extended(NativeCheckpoint):
    """The manifest does not cover the added items, and they do not change which tree is the state."""

    def __init__(self, ours: NativeCheckpoint, added: StockCheckpoint) -> None:
        super().__init__(ours.location)
        self._ours, self._added = ours, added
        self.items = ours.items | added.items
        if state := state_among(ours.trees):
            self.state_item = state

    def reader_of(self, item: str) -> Checkpoint:
        return self._added if item in self._added.items else self._ours

    def tree(self, item: str) -> dict[str, Leaf]:
        return self.reader_of(item).tree(item)

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        if not any(leaf.item in self._added.items for leaf, _ in chunks):
            return self._ours.read_chunks(chunks, places)
        return [self.reader_of(leaf.item).read_chunks([(leaf, index)])[0] for leaf, index in chunks]

    def positions(self, item: str) -> Sequence[Any] | None:
        return self.reader_of(item).positions(item)

    def file(self, item: str, name: str) -> bytes:
        return self.reader_of(item).file(item, name)

    def has_file(self, item: str, name: str) -> bool:
        return self.reader_of(item).has_file(item, name)

    def file_names(self, item: str) -> list[str]:
        return self.reader_of(item).file_names(item)

    def doubts(self) -> list[str]:
        return self._ours.doubts() + self._added.doubts()
