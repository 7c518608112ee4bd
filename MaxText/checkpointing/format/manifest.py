"""The manifest: what a step holds, where it came from, and the checksums of its other small files.

The attributes of `Manifest` have the names of the file's fields, so they are never renamed. A field that this
release does not know is ignored, and is never damage; a change that readers must understand takes a new
version.
"""

import dataclasses
import enum
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.errors import DamageError, UsageError
from ...runtime.redaction import redact
from ..arrays import tree
from ..arrays.checksums import checksum
from ..arrays.finite import Flaw
from ..arrays.tree import STATE, Kind, Leaf
from .zarr import Codec

FILE = "_MANIFEST.json"
TREE_FILE = "_TREE.json"
"""In each tree's folder: the manifest narrowed to that tree, since people copy such a folder alone."""
FORMAT_VERSION = 3
ITERATOR = "iter"
"""The name of the item that holds the data position, as in MaxText."""

# Metadata that claims more than this is refused before anything is allocated, and so it is never written.
MAX_FILE_BYTES = 2**30
MAX_RANK = 32
MAX_ARRAY_BYTES = 2**44
MAX_CHUNK_BYTES = 2**36
MAX_CHUNKS = 2**24

_CHECKSUM = re.compile(rb'"crc32c": "([0-9a-f]{8})"')
_BLANK = b"00000000"

_NOT_PLAIN = ("format_version", "items", "leaves", "is_bare")


class ItemKind(enum.StrEnum):
    TREE = "tree"
    ARRAY = "array"
    """One array, stored as a tree of one leaf."""
    JSON = "json"
    ITERATOR = "iterator"
    FILES = "files"


class Item(NamedTuple):
    """One of a step's named parts. Each has a folder of its name."""

    kind: ItemKind
    handler: str | None = None
    """The class that stock Orbax reads it with, if that is not the usual one for its kind."""

    @property
    def has_leaves(self) -> bool:
        return self.kind in (ItemKind.TREE, ItemKind.ARRAY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    step: int
    time: float
    run_id: str = ""
    launch_id: str = ""
    branch: str = ""
    """Of the run's history. Before format 3, the launch's id served as that."""
    resumed_from: int | None = None
    due_step: int | None = None
    """In a local step: the newest one that the checkpoint folder was to get by then."""
    previous_step: int | None = None
    """The newest step in the checkpoint folder when this one was taken."""
    previous_identity: str | None = None
    """Tells that step from any other of its number."""
    metrics: dict[str, Any] | None = None
    metadata: Any = None
    config: dict[str, Any] | None = None
    layout: Literal["native", "orbax"] = "native"
    """Whose layout the state has: that of a program written for this package, or of one written for Orbax."""
    mesh: dict[str, int] | None = None
    process_count: int = 1
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    use_ocdbt: bool = True
    compressed: bool = False
    doubts: list[str] = dataclasses.field(default_factory=list)
    """Those of the steps that this is a copy or an average of. Its own checksums do not settle them."""
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    """The CRC-32C of every file that holds no chunks, by its path in the step."""
    chunk_files: dict[str, int] = dataclasses.field(default_factory=dict)
    """Only in format 1 without OCDBT: the CRC-32C of each chunk, by its key."""
    items: dict[str, Item] = dataclasses.field(default_factory=lambda: {STATE: Item(ItemKind.TREE)})
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    """Of all its trees."""
    not_finite: dict[str, Flaw] | None = None
    """The leaves that hold NaN or an infinity, by label. None before format 3."""
    is_bare: bool = False
    """Only while it is written: its one tree lies in the folder itself, as Orbax's `Checkpointer` has it."""

    def place_of(self, path: str) -> str:
        return path.partition("/")[2] if self.is_bare else path

    @property
    def codec(self) -> Codec:
        return None if not self.compressed else "blosc" if self.format_version >= 3 else "zstd"

    def narrowed(self, item: str) -> "Manifest":
        return dataclasses.replace(
            self,
            metadata=None,
            files={path: crc for path, crc in self.files.items() if path.startswith(f"{item}/")},
            items={item: self.items[item]},
            leaves=[leaf for leaf in self.leaves if leaf.item == item],
        )

    @gc_paused()
    def encode(self) -> bytes:
        """JSON, whose "crc32c" is that of the whole file with zeros in its place."""
        content = {
            "format_version": self.format_version,
            "crc32c": _BLANK.decode(),
            **{name: getattr(self, name) for name in _FIELDS},
            "config": redact(self.config),
            "items": {
                name: {"kind": item.kind, "handler": item.handler} for name, item in self.items.items()
            },
            "leaves": [_leaf_to_json(leaf) for leaf in self.leaves],
        }
        blank = json.dumps(content).encode()
        return blank.replace(_BLANK, b"%08x" % checksum(blank), 1)

    @classmethod
    def decode(cls, data: bytes, where: object) -> "Manifest":
        try:
            content = json.loads(data)
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise UsageError(
                    f"{where} has format version {version}, and this release reads up to version "
                    f"{FORMAT_VERSION}. Upgrade maxtext-checkpointing."
                )
            if not _is_sealed(data):
                raise ValueError("its checksum does not match")
            manifest = cls(
                format_version=version,
                **{name: content[name] for name in _FIELDS if name in content},
                items=_items_from_json(content),
                leaves=[_leaf_from_json(entry) for entry in content["leaves"]],
            )
            if outside := [path for path in (*manifest.files, *manifest.items) if not is_inside(path)]:
                raise ValueError(f"it names {outside[0]!r}, which is outside the step")
            check_limits(manifest.leaves)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamageError(str(error)) from error
        return manifest


_FIELDS = [field.name for field in dataclasses.fields(Manifest) if field.name not in _NOT_PLAIN]


def _is_sealed(data: bytes) -> bool:
    found = _CHECKSUM.search(data)
    return found is not None and int(found[1], 16) == checksum(data.replace(found[1], _BLANK, 1))


def _items_from_json(content: Mapping[str, Any]) -> dict[str, Item]:
    if content["format_version"] == 1:
        position = {ITERATOR: Item(ItemKind.ITERATOR)} if f"{ITERATOR}/metadata" in content["files"] else {}
        return {STATE: Item(ItemKind.TREE), **position}
    return {name: Item(ItemKind(entry["kind"]), entry["handler"]) for name, entry in content["items"].items()}


def _leaf_to_json(leaf: Leaf) -> dict[str, Any]:
    return {
        "item": leaf.item,
        "keys": leaf.keys,
        "kind": leaf.kind,
        "shape": leaf.shape,
        "dtype": leaf.dtype,
        "weak_type": leaf.weak_type,
        "key_impl": leaf.key_impl,
        "text": leaf.text,
        "chunk_shape": leaf.chunk_shape,
        "sharding": leaf.sharding,
    }


def _leaf_from_json(entry: Mapping[str, Any]) -> Leaf:
    return Leaf(
        item=entry.get("item", STATE),
        keys=tuple(entry["keys"]),
        kind=Kind(entry["kind"]),
        shape=tuple(entry["shape"]),
        dtype=entry["dtype"],
        weak_type=entry.get("weak_type"),
        key_impl=entry["key_impl"],
        text=entry["text"],
        chunk_shape=tuple(entry["chunk_shape"]),
        sharding=entry["sharding"],
    )


def is_inside(path: str) -> bool:
    """Whether a relative path stays below its folder. Only on Windows can ":" and "\\" lead out of it."""
    return not (os.name == "nt" and re.search(r"[\\:]", path)) and not {"", ".", ".."} & set(path.split("/"))


def check_limits(leaves: list[Leaf]) -> None:
    """Raises `ValueError` for names or sizes that no real checkpoint has."""
    for item in {leaf.item for leaf in leaves}:
        if problems := tree.name_problems(leaf for leaf in leaves if leaf.item == item):
            raise ValueError(problems[0])
    if beyond := beyond_limits(leaves):
        leaf = beyond[0]
        raise ValueError(f"{leaf.label} claims to be {leaf.type_name} in chunks of {list(leaf.chunk_shape)}")


def beyond_limits(leaves: list[Leaf]) -> list[Leaf]:
    """One leaf for each shape that no reader would accept."""

    def is_plausible(leaf: Leaf) -> bool:
        return (
            leaf.dtype in tree.DTYPES
            and len(leaf.shape) == len(leaf.chunk_shape) <= MAX_RANK
            and all(isinstance(size, int) and size >= 0 for size in leaf.shape)
            and all(isinstance(size, int) and size >= 1 for size in leaf.chunk_shape)
            and leaf.nbytes <= MAX_ARRAY_BYTES
            and leaf.chunk_bytes <= min(MAX_CHUNK_BYTES, max(4 * leaf.nbytes, 2**26))
            and math.prod(leaf.chunk_grid) <= MAX_CHUNKS
        )

    distinct = {(leaf.shape, leaf.chunk_shape, leaf.dtype): leaf for leaf in leaves if leaf.has_chunks}
    return [leaf for leaf in distinct.values() if not is_plausible(leaf)]
