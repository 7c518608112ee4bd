"""Reading checkpoints that stock Orbax, MaxText or Flax wrote: which items they have, and of which kind."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....runtime.concurrency.bounded_io import for_each
from ....runtime.errors import DamageError
from ....runtime.storage import Location
from ...arrays.tiling import Index
from ...arrays.tree import STATE, Leaf
from .. import iterator_state, ocdbt_writer
from .. import orbax_metadata as orbax
from ..checkpoint import Checkpoint, ChunkId
from ..manifest import Item, ItemKind
from ..range_reader import read_small_file
from . import old_layouts
from .old_layouts import LayoutError
from .tree import StockTree, parse

ARRAY_FILES = frozenset({".zarray", "zarr.json"})
"""A folder with one of these is a single array."""
_NOTES = {orbax.MARKER, orbax.STEP_METADATA}  # the second is in an item that was saved by itself


class StockCheckpoint(Checkpoint):
    """Most such checkpoints carry no checksums."""

    def __init__(self, location: Location, step: int | None, items: dict[str, Item] | None = None) -> None:
        """`location` is a step with a folder for each item, the folder of a tree, or Flax's one file.

        With `items`, the step's other folders are not looked at.
        """
        self.location, self.step, self.manifest = location, step, None
        names = location.children()
        self._bare = _is_tree(location, names) or (not names and location.is_file())
        self._trees: dict[str, StockTree] = {}
        self._opening = threading.Lock()
        if items or self._bare:
            self.items = items or {STATE: Item(ItemKind.TREE)}
            return
        handlers = _handlers(location) if orbax.STEP_METADATA in names else {}
        contents = dict(zip(names, for_each(names, lambda name: (location / name).children()), strict=True))
        if any(ARRAY_FILES.intersection(inside) for inside in contents.values()):
            raise LayoutError(location, "it holds arrays, but no file that says which tree they make up")
        self.items = {
            name: item_in(location / name, contents.get(name, []), handlers.get(name))
            for name in (*handlers, *names)
            if name in handlers or contents[name] or name == STATE
        } or {STATE: Item(ItemKind.TREE)}

    def folder(self, item: str) -> Location:
        return self.location if self._bare else self.location / item

    def tree(self, item: str) -> dict[str, Leaf]:
        return self._tree(item).leaves

    def _tree(self, item: str) -> StockTree:
        with self._opening:
            if item not in self._trees:
                self._trees[item] = StockTree(self.folder(item), item)
        return self._trees[item]

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        import tensorstore

        trees = [self._tree(leaf.item) for leaf, _ in chunks]
        parts = [tree.chunk(*chunk) for tree, chunk in zip(trees, chunks, strict=True)]
        with tensorstore.Batch() as batch:
            reads = [part.read(batch=batch) for part in parts]
        return [
            tree.finish(leaf.label, read, part.read)
            for tree, (leaf, _), part, read in zip(trees, chunks, parts, reads, strict=True)
        ]

    def chunk_key(self, leaf: Leaf, index: Index) -> str:
        return self._tree(leaf.item).chunk_key(leaf, index)

    def file(self, item: str, name: str) -> bytes:
        return read_small_file(self.location, name if self._bare else f"{item}/{name}", bytes)

    def has_file(self, item: str, name: str) -> bool:
        return (self.folder(item) / name).exists()

    def file_names(self, item: str) -> list[str]:
        return sorted(self.folder(item).files().keys() - _NOTES)

    def positions(self, item: str) -> Sequence[Any] | None:
        if item not in self.items:
            return None
        return iterator_state.from_grain(self.folder(item).children(), functools.partial(self.json, item))

    @functools.cached_property
    def has_orbax_layout(self) -> bool:
        """The folder of a tree that was copied out of format 1 has nothing of ours but its marker."""
        marker = self.location / orbax.MARKER
        return not (marker.exists() and marker.read_bytes() == orbax.MARKER_TEXT)

    def doubts(self) -> list[str]:
        return [doubt for tree in self._trees.values() for doubt in tree.doubts()]


def _handlers(step: Location) -> dict[str, str]:
    """By item. They only help to tell what an item is, so a file that cannot be understood is no damage."""
    try:
        return dict(read_small_file(step, orbax.STEP_METADATA, parse)["item_handlers"])
    except (DamageError, KeyError, TypeError, ValueError):
        return {}


def _is_tree(folder: Location, names: list[str]) -> bool:
    if {orbax.TREE_METADATA, ocdbt_writer.MANIFEST}.intersection(names):
        return True
    return old_layouts.FILE in names and (folder / old_layouts.FILE).is_file()


def item_in(folder: Location, contents: list[str], handler: str | None) -> Item:
    """Older releases did not record an item's handler."""
    reader, files = (handler or "").rpartition(".")[2], set(contents) - _NOTES
    has_only_leaf = not handler and orbax.ONLY_LEAF in files and (folder / orbax.ONLY_LEAF).children()
    if reader == "ArrayCheckpointHandler" or (has_only_leaf and ARRAY_FILES.intersection(has_only_leaf)):
        return Item(ItemKind.ARRAY, handler)
    is_tree = orbax.TREE_METADATA in files if handler else _is_tree(folder, contents)
    if is_tree or folder.name == STATE or reader.startswith(("PyTree", "Standard")):
        return Item(ItemKind.TREE, handler)
    is_metrics = folder.name == "metrics" and files == {"metrics"}
    is_json = reader.startswith("Json") or files == {orbax.JSON_FILE} or is_metrics
    return Item(ItemKind.JSON if is_json else ItemKind.FILES, handler)
