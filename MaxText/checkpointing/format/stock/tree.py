"""One tree that stock Orbax or Flax wrote: zarr2 or zarr3, with or without OCDBT and a msgpack file."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

from ....runtime.concurrency.bounded_io import for_each
from ....runtime.errors import DamageError, UsageError
from ....runtime.storage import Location, tensorstores
from ...arrays.tiling import Index, box_of, indices
from ...arrays.tree import Kind, Leaf, name_problems
from .. import ocdbt_writer, zarr
from .. import orbax_metadata as orbax
from ..checkpoint import parsing
from ..manifest import beyond_limits
from ..ocdbt_reader import OcdbtIndex
from ..range_reader import read_small_file, reading
from . import old_layouts
from .old_layouts import LayoutError

_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")
ZEROS_MARKER = "absent_chunks_are_zeros"
"""The file with which a user says so of a tree."""


class AbsentChunkError(UsageError):
    """An absent chunk may be lost or may have been all zeros, so the step is not known to be damaged."""


class StockTree:
    """TensorStore's zarr drivers decode the chunks."""

    def __init__(self, folder: Location, item: str) -> None:
        """For Flax without Orbax, `folder` is a file."""
        self._folder, self._item, self._is_readable = folder, item, False
        self._names = folder.children()
        self._packed: dict[str, Any] = {}
        with parsing("Orbax's metadata"):
            is_old = old_layouts.FILE in self._names or (not self._names and folder.is_file())
            metadata = self._json(orbax.TREE_METADATA, required=not is_old)
            leaves = self._described(metadata) if metadata or not is_old else self._undescribed()
            if problems := name_problems(leaves):
                raise LayoutError(folder, problems[0])
            stated, self._use_zarr3 = metadata.get("use_ocdbt"), metadata.get("use_zarr3")
            self._use_ocdbt = ocdbt_writer.MANIFEST in self._names if stated is None else stated
            self._arrays = self._open_arrays(self._beside(leaves), fill=False)
            # By default TensorStore leaves out a chunk that equals the fill value, if there is one.
            stores_all = metadata.get("store_array_data_equal_to_fill_value")
            sparse = [
                x
                for x in self._beside(leaves)
                if not stores_all and self._arrays[x.name].fill_value is not None
            ]
            self._arrays |= self._open_arrays(sparse, fill=True)
            leaves = self._complete(leaves)
        for leaf in beyond_limits(leaves):
            raise LayoutError(
                folder, f"{leaf.path} is {leaf.type_name} in chunks of {list(leaf.chunk_shape)}"
            )
        self.leaves = {leaf.name: leaf for leaf in leaves}
        self._gaps = self._with_absent_chunks([self.leaves[leaf.name] for leaf in sparse])

    def _described(self, metadata: Any) -> list[Leaf]:
        """The leaves as far as _METADATA describes them. Those that it skips are in the msgpack file."""
        leaves, packed = [], functools.cache(lambda: {leaf.name: leaf for leaf in self._unpack()})
        for entry in metadata["tree_metadata"].values():
            keys = tuple(
                int(key["key"]) if key["key_type"] == orbax.SEQUENCE_KEY else key["key"]
                for key in entry["key_metadata"]
            )
            kind, leaf = entry["value_metadata"]["value_type"], Leaf(keys, Kind.EMPTY, item=self._item)
            if kind in _EMPTY_TYPES:
                leaves.append(dataclasses.replace(leaf, text=kind))
            elif kind not in set(Kind):
                raise LayoutError(self._folder, f"{leaf.path} was saved by a type handler for {kind}")
            elif entry["value_metadata"].get("skip_deserialize"):
                leaves.append(dataclasses.replace(packed()[leaf.name], keys=keys, kind=Kind(kind)))
            else:
                leaves.append(dataclasses.replace(leaf, kind=Kind(kind)))
        return self._with_strings(leaves, lambda leaf: leaf.kind is Kind.STRING and leaf.text is None)

    def _undescribed(self) -> list[Leaf]:
        """Before _METADATA, nothing said of which type a leaf was."""
        if (self._folder / old_layouts.FILE).children():  # the one array of an ArrayCheckpointHandler
            return [Leaf((orbax.ONLY_LEAF,), Kind.NUMPY, item=self._item)]
        leaves, strings = self._unpack(), self._json(orbax.STRINGS, required=False)
        return self._with_strings(leaves, lambda leaf: leaf.name in strings)

    def _unpack(self) -> list[Leaf]:
        file = self._folder / old_layouts.FILE if self._names else self._folder
        packed = old_layouts.read(file, self._item)
        self._packed = packed.values
        return packed.leaves

    def _with_strings(self, leaves: list[Leaf], is_string: Callable[[Leaf], bool]) -> list[Leaf]:
        texts = self._json(orbax.STRINGS) if any(map(is_string, leaves)) else {}
        return [
            dataclasses.replace(leaf, kind=Kind.STRING, text=texts[leaf.name]) if is_string(leaf) else leaf
            for leaf in leaves
        ]

    def _beside(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        """Those that are zarr arrays."""
        return [leaf for leaf in leaves if leaf.has_chunks and leaf.name not in self._packed]

    def chunk(self, leaf: Leaf, index: Index) -> Any:
        import tensorstore

        if leaf.name in self._gaps and ZEROS_MARKER not in self._names:
            raise AbsentChunkError(
                f"{self._absence()} Get the missing files back. Or, to read those chunks as zeros, create "
                f"the empty file {self._folder / ZEROS_MARKER}"
            )
        box = box_of(leaf.shape, leaf.chunk_shape, index)
        if leaf.name in self._packed:
            return tensorstore.array(self._packed[leaf.name][(*box, ...)])
        return self._arrays[leaf.name][box]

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

    def doubts(self) -> list[str]:
        if not (self._gaps and ZEROS_MARKER in self._names):
            return []
        return [f"{self._absence()} They are read as zeros, as {ZEROS_MARKER} asks."]

    def _absence(self) -> str:
        labels = list(self._gaps.values())
        more = f" and {len(labels) - 5} more" * (len(labels) > 5)
        return (
            f"Chunks are absent from {', '.join(labels[:5])}{more}. The Orbax that wrote this left out "
            "chunks of zeros, so one that was lost cannot be told from those."
        )

    def _with_absent_chunks(self, leaves: list[Leaf]) -> dict[str, str]:
        """Their labels, by name. A finished OCDBT index has checksums, so what it lacks was never written."""
        if not leaves or (self._use_ocdbt and self._is_finished()):
            return {}
        is_present = self._index_has() if self._use_ocdbt else self._folder.files().__contains__

        def is_whole(leaf: Leaf) -> bool:  # zarr3 may keep several chunks in one file
            files = dataclasses.replace(
                leaf, chunk_shape=self._arrays[leaf.name].chunk_layout.write_chunk.shape or ()
            )
            return all(is_present(self.chunk_key(leaf, index)) for index in indices(files.chunk_grid))

        return {leaf.name: leaf.label for leaf in leaves if not is_whole(leaf)}

    def _is_finished(self) -> bool:
        """In a bucket Orbax writes a step in place, and then a marker. Older releases leave none on a disk,
        so a step without one is either a copy from there, or a save that was cut short."""
        places = (self._folder, self._folder.parent)
        signs = (place / name for place in places for name in (orbax.MARKER, orbax.STEP_METADATA))
        return self._folder.capabilities.file_system or any(sign.exists() for sign in signs)

    def _index_has(self) -> Callable[[str], bool]:
        index = OcdbtIndex(self._folder, lambda: read_small_file(self._folder, ocdbt_writer.MANIFEST, bytes))
        return lambda key: index.find(key, key) is not None

    def _json(self, path: str, required: bool = True) -> Any:
        if not required and (path.partition("/")[0] not in self._names or not (self._folder / path).exists()):
            return {}
        return read_small_file(self._folder, path, parse)

    def _open_arrays(self, leaves: list[Leaf], fill: bool) -> dict[str, Any]:
        import tensorstore

        if not leaves:
            return {}
        files = self._folder.kvstore_spec()
        if self._use_ocdbt:  # without this file, the store would look empty
            read_small_file(self._folder, ocdbt_writer.MANIFEST, len)
        store = tensorstores.open_store(
            {"driver": "ocdbt", "base": files} if self._use_ocdbt else files, cached=True
        )
        spec = {
            "driver": "zarr3" if self._use_zarr3 else "zarr",
            "fill_missing_data_reads": fill,  # if not, a chunk that is absent is lost
            "recheck_cached_data": False,  # a step does not change
            "recheck_cached_metadata": False,
        }
        openers = [
            functools.partial(tensorstore.open, spec, kvstore=store / f"{leaf.name}/", open=True, write=False)
            for leaf in leaves
        ]
        opening = zip(leaves, [start() for start in openers], openers, strict=True)
        return {leaf.name: self.finish(leaf.label, started, start) for leaf, started, start in opening}

    def _complete(self, leaves: list[Leaf]) -> list[Leaf]:
        shardings = self._json(orbax.SHARDINGS, required=False)
        entries = self._json(orbax.ARRAY_METADATA, required=False).get("array_metadatas", [])
        extras = {
            entry["array_metadata"]["param_name"]: entry["array_metadata"].get("ext_metadata")
            for entry in entries
        }

        def complete(leaf: Leaf) -> Leaf:
            if leaf.name not in self._arrays:
                return leaf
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


def parse(data: bytes) -> Any:
    with parsing("it"):
        return json.loads(data)
