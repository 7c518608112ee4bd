"""A save's named items: sorting them by kind, and copying all but the trees at the moment of the call."""

import dataclasses
import functools
import json
import os
import pathlib
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import StorageError, UsageError
from ...runtime.log import format_bytes
from ...runtime.storage import Location
from ..arrays.tree import STATE, Deferred
from ..format import iterator_state, orbax_metadata
from ..format.checkpoint import Checkpoint, Files
from ..format.iterator_state import Position
from ..format.manifest import MAX_FILE_BYTES, Item, ItemKind, is_inside
from ..format.range_reader import reading

_NAME = re.compile(r"[^\W_][^/\\\0]*")


@runtime_checkable
class SelfSaving(Protocol):
    """An item that writes its own files into the step. The manifest then covers whatever it wrote."""

    def start_saving(self, folder: Location, created: Future[None]) -> Callable[[], None]:
        """Runs in the pause on every process.

        What it returns runs in the background, and ends the writing.
        """

    def finalize(self, folder: Location) -> None:
        """Runs on process 0, once all have written."""


@dataclasses.dataclass(frozen=True)
class Copied:
    """An item of another checkpoint that is not a tree. Its files may be of any size."""

    stored: Checkpoint
    item: str

    def start_saving(self, folder: Location, created: Future[None]) -> Callable[[], None]:
        def copy(name: str) -> None:
            with reading(f"{self.item}/{name}", (self.stored.folder(self.item) / name).open) as stream:
                (folder / name).create(iter(functools.partial(stream.read, 2**20), b""))

        def copy_all() -> None:
            for_each(self.stored.file_names(self.item), copy)

        return copy_all

    def finalize(self, folder: Location) -> None:
        source, manifest = self.stored.folder(self.item), self.stored.reader_of(self.item).manifest

        def compare(name: str) -> None:
            crc = manifest.files[f"{self.item}/{name}"] if manifest else (source / name).crc32c()
            if (folder / name).crc32c() != crc:
                raise StorageError(f"{folder / name} does not read back as {source / name}.")

        for_each(self.stored.file_names(self.item), compare)


class Declared(NamedTuple):
    """A value whose kind is stated, rather than told from the value."""

    item: Item
    value: Any
    file: str = orbax_metadata.JSON_FILE
    """Where JSON goes."""
    custom_metadata: Any = None
    """JSON that stock Orbax keeps with a tree."""


@dataclasses.dataclass
class Items:
    described: dict[str, Item] = dataclasses.field(default_factory=dict)
    trees: dict[str, Any] = dataclasses.field(default_factory=dict)
    custom_metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """By path in the step. Those of process 0 are stored."""
    positions: dict[str, Position] = dataclasses.field(default_factory=dict)
    self_saving: dict[str, SelfSaving] = dataclasses.field(default_factory=dict)


def named(state: Any, data_iterator: Any, items: Mapping[str, Any] | None) -> dict[str, Any]:
    """All items of a save, given the arguments of one."""
    own = {
        name: Declared(Item(ItemKind.ITERATOR), each)
        for name, each in iterator_state.by_item(data_iterator).items()
    }
    if state is not None or not items:
        own = {STATE: Declared(Item(ItemKind.TREE), state), **own}
    if taken := own.keys() & (items or {}).keys():
        raise UsageError(
            f"An item cannot be called {min(taken)}: that is where the state or its data position goes."
        )
    return {**own, **(items or {})}


def collect(values: Mapping[str, Any]) -> Items:
    items = Items()
    for name, given in values.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name == orbax_metadata.MARKER:
            raise UsageError(
                f"{name!r} cannot name an item: it must begin with a letter or digit, and have no /."
            )
        item, value, file, notes = (
            given if isinstance(given, Declared) else Declared(Item(_kind_of(given)), given)
        )
        items.described[name] = item
        if item.has_leaves:
            items.custom_metadata[name] = as_json("custom_metadata", notes)
            items.trees[name] = {orbax_metadata.ONLY_LEAF: value} if item.kind is ItemKind.ARRAY else value
        elif item.kind is ItemKind.ITERATOR:
            items.positions[name] = iterator_state.take(value, jax.process_index(), jax.process_count())
        elif item.kind is ItemKind.JSON:
            items.files[f"{name}/{file}"] = json.dumps(as_json(name, value)).encode()
        elif isinstance(value, SelfSaving):
            items.self_saving[name] = value
        else:
            items.files |= {f"{name}/{path}": content for path, content in _files(name, value).items()}
    for path, content in items.files.items():
        require_small(path, len(content))
    return items


def _kind_of(value: Any) -> ItemKind:
    if isinstance(value, Files | pathlib.Path | SelfSaving):
        return ItemKind.FILES
    if _is_plain_json(value):
        return ItemKind.JSON
    if isinstance(value, jax.Array | np.ndarray | np.generic | Deferred):
        return ItemKind.ARRAY
    # Some trees have methods of those names too.
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(value))
    return ItemKind.ITERATOR if is_leaf and iterator_state.is_iterator(value) else ItemKind.TREE


def _is_plain_json(value: Any) -> bool:
    """Whether JSON gives back just this."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain_json(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_plain_json, value))
    return value is None or type(value) in (bool, int, float, str)


def _files(name: str, value: Files | pathlib.Path) -> Mapping[str, bytes]:
    if isinstance(value, pathlib.Path):
        if not value.exists():
            raise UsageError(f"The item {name} cannot be saved: there is no {value}.")
        root, paths = (value, sorted(value.rglob("*"))) if value.is_dir() else (value.parent, [value])
        paths = [path for path in paths if path.is_file()]
        require_small(f"The item {name}", sum(path.stat().st_size for path in paths))
        value = Files({path.relative_to(root).as_posix(): path.read_bytes() for path in paths})
    for path, content in value.items():
        if not is_inside(path) or path == orbax_metadata.MARKER or not isinstance(content, bytes):
            raise UsageError(f"The item {name} must map relative paths to bytes, but has {path!r}.")
    return value


def require_small(what: str, nbytes: int) -> None:
    """Whatever reading would refuse, saving refuses first."""
    if nbytes > MAX_FILE_BYTES:
        raise UsageError(
            f"{what} takes {format_bytes(nbytes)}, and the limit is {format_bytes(MAX_FILE_BYTES)}. "
            "Store large things as arrays."
        )


def as_json(name: str, value: Any) -> Any:
    """A copy in plain JSON. Paths become strings, and arrays numbers or lists."""

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, np.generic | np.ndarray | jax.Array):
            return item.tolist()
        if isinstance(item, Mapping):
            return dict(item)
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        text = json.dumps(value, default=plain)
        require_small(f"`{name}`", len(text))
        return json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"`{name}` must be JSON, but {error}.") from None
