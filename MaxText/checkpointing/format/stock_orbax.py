"""Checkpoints that stock Orbax or MaxText wrote: zarr2 or zarr3, with or without OCDBT."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.tiling import box_of
from ..arrays.tree import Kind, Leaf, name_problems
from . import ocdbt as stores
from . import orbax_metadata as orbax
from .manifest import check_limits
from .native import Checkpoint, ChunkId, read_small_file


class ForeignCheckpoint(Checkpoint):
    """TensorStore's zarr drivers decode the chunks. Most such checkpoints carry no checksums."""

    def __init__(self, location: Location, items: Location) -> None:
        """`items` is the folder of the tree: `location` itself, or one inside it."""
        self.location, self.items, self.manifest = location, items, None
        self.step = int(location.name) if re.fullmatch("[0-9]+", location.name) else None
        with _parsing("Orbax's metadata"):
            metadata = self._json(orbax.TREE_METADATA)
            leaves = [_outline(entry) for entry in metadata["tree_metadata"].values()]
            if problems := name_problems(leaves):
                raise ValueError(problems[0])
            self._arrays = self._open_arrays(metadata, [leaf for leaf in leaves if leaf.has_chunks])
            leaves = self._complete(leaves)
            check_limits(leaves)
        self.leaves = {leaf.name: leaf for leaf in leaves}

    def _json(self, path: str, required: bool = True) -> Any:
        if not required and not (self.items / path).exists():
            return {}
        with _parsing(path):
            return json.loads(read_small_file(self.items, path))

    def _open_arrays(self, metadata: dict[str, Any], leaves: list[Leaf]) -> dict[str, Any]:
        use_ocdbt = metadata.get("use_ocdbt")
        if use_ocdbt or (use_ocdbt is None and (self.items / stores.OCDBT_MANIFEST).exists()):
            store = stores.Ocdbt(self.items, read_small_file(self.items, stores.OCDBT_MANIFEST)).store
        else:
            store = stores.open_files(self.items)
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            # If every chunk was stored, one that is absent is lost, not zero.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        opening = [ts.open(spec, kvstore=store / f"{leaf.name}/", open=True, write=False) for leaf in leaves]
        return {
            leaf.name: stores.reading(leaf.path, array.result)
            for leaf, array in zip(leaves, opening, strict=True)
        }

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

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        parts = [
            self._arrays[leaf.name][box_of(leaf.shape, leaf.chunk_shape, index)] for leaf, index in chunks
        ]
        with ts.Batch() as batch:
            reads = [part.read(batch=batch) for part in parts]
        return [
            stores.finish_reading(leaf.path, read, part.read)
            for (leaf, _), part, read in zip(chunks, parts, reads, strict=True)
        ]

    def check_files(self) -> None:
        """There are no checksums, and opening has parsed all that matters."""

    def data_states(self) -> list[Any] | None:
        """From Grain's files, one a process."""
        found = (
            re.fullmatch(r"process_\d+-of-(\d+)\.json", name) for name in (self.location / "iter").children()
        )
        count = next((int(match[1]) for match in found if match), 0)
        with _parsing("iter"):
            paths = (f"iter/process_{process}-of-{count}.json" for process in range(count))
            return [json.loads(read_small_file(self.location, path)) for path in paths] or None


def _outline(entry: dict[str, Any]) -> Leaf:
    """A leaf as far as _METADATA describes it."""
    keys = tuple(
        int(key["key"]) if key["key_type"] == orbax.SEQUENCE_KEY else key["key"]
        for key in entry["key_metadata"]
    )
    kind = entry["value_metadata"]["value_type"]
    if kind in ("None", "Dict", "List", "Tuple", "NamedTuple"):
        return Leaf(keys, Kind.EMPTY, text=kind)
    return Leaf(keys, Kind(kind), text="" if kind == Kind.STRING else None)


@contextlib.contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"{what} cannot be understood: {error}") from error
