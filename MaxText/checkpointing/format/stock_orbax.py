"""Reading checkpoints that stock Orbax or MaxText wrote: zarr2 or zarr3, with or without OCDBT."""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime import tensorstores
from ...runtime.bounded_io import for_each
from ...runtime.errors import DamageError
from ...runtime.progress import Progress
from ...runtime.storage import Location
from ..arrays.tiling import Index, box_of, indices
from ..arrays.tree import STATE, Kind, Leaf, name_problems
from . import iterator_state, ocdbt_writer, zarr
from . import orbax_metadata as orbax
from .checkpoint import Checkpoint, ChunkId, parsing
from .manifest import Item, ItemKind, check_limits
from .range_reader import read_small_file, reading


class StockCheckpoint(Checkpoint):
    """Most such checkpoints carry no checksums."""

    def __init__(self, location: Location, step: int | None) -> None:
        """`location` is a step with a folder for each item, or the folder of a tree."""
        self.location, self.step, self.manifest = location, step, None
        names = location.children()
        self._bare = orbax.TREE_METADATA in names
        self._trees: dict[str, _StockTree] = {}
        self._opening = threading.Lock()
        if self._bare:
            self.items = {STATE: Item(ItemKind.TREE)}
            return
        handlers = _handlers(location) if orbax.STEP_METADATA in names else {}
        contents = dict(zip(names, for_each(names, lambda name: (location / name).children()), strict=True))
        self.items = {
            name: _item(name, contents.get(name, []), handlers.get(name))
            for name in (*handlers, *names)
            if name in handlers or contents[name] or name == STATE
        } or {STATE: Item(ItemKind.TREE)}

    def folder(self, item: str) -> Location:
        return self.location if self._bare else self.location / item

    def tree(self, item: str) -> dict[str, Leaf]:
        return self._tree(item).leaves

    def _tree(self, item: str) -> "_StockTree":
        with self._opening:
            if item not in self._trees:
                self._trees[item] = _StockTree(self.folder(item), item)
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
        return sorted(self.folder(item).files().keys() - {orbax.MARKER})

    def positions(self, item: str) -> Sequence[Any] | None:
        if item not in self.items:
            return None
        return iterator_state.from_grain(self.folder(item).children(), functools.partial(self.json, item))

    def check_files(self, part: int = 0, parts: int = 1, progress: Progress | None = None) -> None:
        """There are no checksums, and opening a tree parses all that matters."""

    @functools.cached_property
    def has_orbax_layout(self) -> bool:
        """The folder of a tree that was copied out of format 1 has nothing of ours but its marker."""
        marker = self.location / orbax.MARKER
        return not (marker.exists() and marker.read_bytes() == orbax.MARKER_TEXT)

    def doubts(self) -> list[str]:
        return [doubt for tree in self._trees.values() if (doubt := tree.absent_chunks())]


class _StockTree:
    """TensorStore's zarr drivers decode the chunks."""

    def __init__(self, folder: Location, item: str) -> None:
        self._folder, self._is_readable = folder, False
        with parsing("Orbax's metadata"):
            metadata = self._json(orbax.TREE_METADATA)
            leaves = [_outline(item, entry) for entry in metadata["tree_metadata"].values()]
            if problems := name_problems(leaves):
                raise ValueError(problems[0])
            stated, self._use_zarr3 = metadata.get("use_ocdbt"), metadata.get("use_zarr3")
            self._use_ocdbt = (folder / ocdbt_writer.MANIFEST).exists() if stated is None else stated
            self._omits_zeros = not metadata.get("store_array_data_equal_to_fill_value")
            self._arrays = self._open_arrays([leaf for leaf in leaves if leaf.has_chunks])
            leaves = self._complete(leaves)
            check_limits(leaves)
        self.leaves = {leaf.name: leaf for leaf in leaves}

    def chunk(self, leaf: Leaf, index: Index) -> Any:
        return self._arrays[leaf.name][box_of(leaf.shape, leaf.chunk_shape, index)]

    def chunk_key(self, leaf: Leaf, index: Index) -> str:
        return (
            zarr.chunk_key(leaf, index)
            if self._use_zarr3
            else f"{leaf.name}/{'.'.join(map(str, index)) or 0}"
        )

    def finish(self, what: str, started: Any, restart: Callable[[], Any]) -> Any:
        """The result of a TensorStore operation that has begun. Damage must show twice."""
        first = [started]

        def result() -> Any:
            with tensorstores.os_errors():
                return (first.pop() if first else restart()).result()

        try:
            return reading(what, result)
        except DamageError:
            self._require_readable()
        return reading(what, result)

    def _require_readable(self) -> None:
        """TensorStore reports a device that has gone as a missing file, so the files are tried without it."""

        def attempt(name: str) -> None:
            (self._folder / name).forget_cached()
            (self._folder / name).read_range(0, 1)

        if self._folder.capabilities.file_system and not self._is_readable:
            with contextlib.suppress(DamageError):  # a link to nowhere
                reading(str(self._folder), lambda: for_each(self._folder.files(), attempt))
            self._is_readable = True

    def absent_chunks(self) -> str | None:
        """Old releases of Orbax do not store a chunk that is all zeros.

        An OCDBT index at least loses no key.
        """
        if self._use_ocdbt or not self._omits_zeros:
            return None
        present = self._folder.files()
        arrays = [leaf for leaf in self.leaves.values() if leaf.has_chunks]
        gaps = [
            x.label
            for x in arrays
            if any(self.chunk_key(x, at) not in present for at in indices(x.chunk_grid))
        ]
        if not gaps:
            return None
        return (
            f"Chunks are absent from {', '.join(gaps[:5])}{f' and {len(gaps) - 5} more' * (len(gaps) > 5)}, "
            "and read as zeros. The Orbax that wrote this left out chunks of zeros, so one that is missing "
            "because it was lost cannot be told from those."
        )

    def _json(self, path: str, required: bool = True) -> Any:
        if not required and not (self._folder / path).exists():
            return {}
        return read_small_file(self._folder, path, _parse)

    def _open_arrays(self, leaves: list[Leaf]) -> dict[str, Any]:
        import tensorstore

        files = self._folder.kvstore_spec()
        if self._use_ocdbt and leaves:
            read_small_file(
                self._folder, ocdbt_writer.MANIFEST, len
            )  # without it, the store would look empty
        store = tensorstores.open_store(
            {"driver": "ocdbt", "base": files} if self._use_ocdbt else files, cached=True
        )
        spec = {
            "driver": "zarr3" if self._use_zarr3 else "zarr",
            "fill_missing_data_reads": self._omits_zeros,  # if not, a chunk that is absent is lost
        }
        openers = [
            functools.partial(tensorstore.open, spec, kvstore=store / f"{leaf.name}/", open=True, write=False)
            for leaf in leaves
        ]
        opening = zip(leaves, [start() for start in openers], openers, strict=True)
        return {leaf.name: self.finish(leaf.label, started, start) for leaf, started, start in opening}

    def _complete(self, leaves: list[Leaf]) -> list[Leaf]:
        strings = self._json(orbax.STRINGS, any(leaf.kind is Kind.STRING for leaf in leaves))
        shardings = self._json(orbax.SHARDINGS, required=False)
        entries = self._json(orbax.ARRAY_METADATA, required=False).get("array_metadatas", [])
        extras = {
            entry["array_metadata"]["param_name"]: entry["array_metadata"].get("ext_metadata")
            for entry in entries
        }

        def complete(leaf: Leaf) -> Leaf:
            if not leaf.has_chunks:
                return (
                    dataclasses.replace(leaf, text=strings[leaf.name]) if leaf.kind is Kind.STRING else leaf
                )
            array = self._arrays[leaf.name]
            spec = json.loads(shardings.get(orbax.encode_name(leaf.name), "{}")).get("partition_spec")
            return dataclasses.replace(
                leaf,
                shape=array.shape,
                dtype=array.dtype.name,
                chunk_shape=array.chunk_layout.read_chunk.shape or (),
                key_impl=(extras.get(leaf.name) or {}).get("random_key_impl"),
                sharding="" if spec is None else f"P({', '.join(map(repr, spec))})",
            )

        return [complete(leaf) for leaf in leaves]


def _parse(data: bytes) -> Any:
    with parsing("it"):
        return json.loads(data)


def _handlers(step: Location) -> dict[str, str]:
    """By item. They only help to tell what an item is, so a file that cannot be understood is no damage."""
    try:
        return dict(read_small_file(step, orbax.STEP_METADATA, _parse)["item_handlers"])
    except (DamageError, KeyError, TypeError, ValueError):
        return {}


def _item(name: str, contents: list[str], handler: str | None) -> Item:
    reader = (handler or "").rpartition(".")[2]
    if reader == "ArrayCheckpointHandler":
        return Item(ItemKind.ARRAY, handler)
    if orbax.TREE_METADATA in contents or name == STATE or reader.startswith(("PyTree", "Standard")):
        return Item(ItemKind.TREE, handler)
    is_json = reader.startswith("Json") or set(contents) - {orbax.MARKER} == {orbax.JSON_FILE}
    return Item(ItemKind.JSON if is_json else ItemKind.FILES, handler)


def _outline(item: str, entry: dict[str, Any]) -> Leaf:
    """A leaf as far as _METADATA describes it."""
    keys = tuple(
        int(key["key"]) if key["key_type"] == orbax.SEQUENCE_KEY else key["key"]
        for key in entry["key_metadata"]
    )
    kind = entry["value_metadata"]["value_type"]
    if kind in ("None", "Dict", "List", "Tuple", "NamedTuple"):
        return Leaf(keys, Kind.EMPTY, text=kind, item=item)
    return Leaf(keys, Kind(kind), text="" if kind == Kind.STRING else None, item=item)
