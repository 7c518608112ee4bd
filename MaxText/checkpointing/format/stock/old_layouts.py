"""Trees in a msgpack file, as Flax and Orbax before 0.6 wrote them.

Orbax calls the file `checkpoint`. It holds the tree's structure and its small leaves, and a placeholder for
each array that lies beside it. Flax without Orbax puts the whole tree into one file, `checkpoint_100`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....runtime.errors import DamageError, UsageError
from ....runtime.storage import Location
from ...arrays.tree import PYTHON_DTYPES, Keys, Kind, Leaf, Shape, is_empty
from ..range_reader import reading, twice_if_damaged

FILE = "checkpoint"

_PLACEHOLDER = "PLACEHOLDER://"
_MOST_CHUNK_BYTES = 2**26


class LayoutError(UsageError):
    """A checkpoint may well be intact, but is laid out in a way that we do not read."""

    def __init__(self, location: Location, what: str) -> None:
        super().__init__(
            f"{location} has a layout that cannot be read here: {what}. Nothing was changed. Load it with "
            "the library that wrote it, and save it again."
        )


@dataclasses.dataclass(frozen=True)
class PackedTree:
    leaves: list[Leaf]
    """One that lies beside the file has only its keys."""
    values: dict[str, np.ndarray]
    """Of the arrays and numbers in the file, by stored name."""


def is_packed_tree(file: Location) -> bool:
    """Whether it begins as msgpack does for a dict with something in it, under a string."""
    start = bytes(file.read_range(0, 6))
    size = {0xDE: 3, 0xDF: 5}.get(start[0], 1 if 0x81 <= start[0] <= 0x8F else 0) if start else 0
    return 0 < size < len(start) and (0xA1 <= start[size] <= 0xBF or start[size] == 0xD9)


def read(file: Location, item: str) -> PackedTree:
    """The whole file is held in memory, as it is by those who wrote it."""
    from orbax.checkpoint import msgpack_utils

    def unpack() -> Any:
        data = reading(file.name, file.read_bytes)
        try:
            return msgpack_utils.msgpack_restore(data)
        except (ValueError, TypeError, KeyError) as error:
            if data[:1].isalpha():  # TensorFlow has a text file of this name
                raise LayoutError(file, "it is not a msgpack file") from None
            raise DamageError(f"{file.name} cannot be understood: {error}") from error

    packed = PackedTree([], {})
    for keys, value in _flatten(twice_if_damaged(unpack, lambda: [file]), (), file):
        packed.leaves.append(leaf := _describe(Leaf(keys, Kind.NUMPY, item=item), value, file))
        if leaf.dtype:
            packed.values[leaf.name] = np.asarray(value, leaf.dtype)
    return packed


def _flatten(node: Any, keys: Keys, file: Location) -> Iterator[tuple[Keys, Any]]:
    if isinstance(node, dict) and {"driver", "kvstore"} <= node.keys():
        raise LayoutError(file, "it describes its arrays by TensorStore specs, as T5X does")
    if isinstance(node, dict) and node:
        for key, child in node.items():
            yield from _flatten(child, (*keys, str(key)), file)
    elif type(node) in (list, tuple) and node:
        for position, child in enumerate(node):
            yield from _flatten(child, (*keys, position), file)
    elif keys:
        yield keys, node
    else:
        raise LayoutError(file, "it holds a single value and no tree")


def _describe(leaf: Leaf, value: Any, file: Location) -> Leaf:
    if is_empty(value):
        name = "None" if value is None else type(value).__name__.capitalize()
        return dataclasses.replace(leaf, kind=Kind.EMPTY, text=name)
    if isinstance(value, str):
        if value.startswith("//GDAPlaceholder:"):
            raise LayoutError(file, f"Flax has put {leaf.path} into a folder for arrays that span hosts")
        return (
            leaf
            if value.startswith(_PLACEHOLDER)
            else dataclasses.replace(leaf, kind=Kind.STRING, text=value)
        )
    if isinstance(value, np.ndarray):
        shapes = {"shape": value.shape, "chunk_shape": _chunk_shape(value)}
        return dataclasses.replace(leaf, dtype=value.dtype.name, **shapes)
    if isinstance(value, np.generic):
        return dataclasses.replace(leaf, kind=Kind.SCALAR, dtype=value.dtype.name, weak_type=False)
    if type(value) not in PYTHON_DTYPES:
        raise LayoutError(file, f"{leaf.path} is a {type(value).__name__}")
    dtype = "uint64" if isinstance(value, int) and value >= 2**63 else PYTHON_DTYPES[type(value)]
    return dataclasses.replace(leaf, kind=Kind.SCALAR, dtype=dtype)


def _chunk_shape(array: np.ndarray) -> Shape:
    shape = [max(1, size) for size in array.shape]
    while math.prod(shape) * array.itemsize > _MOST_CHUNK_BYTES and max(shape) > 1:
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        shape[axis] = -(-shape[axis] // 2)
    return tuple(shape)
