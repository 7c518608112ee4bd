"""A state as a flat list of described leaves."""

import dataclasses
import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import UsageError, listing

Shape = tuple[int, ...]
Keys = tuple[str | int, ...]

STATE = "items"
"""The name of the item that holds the state, as in MaxText."""
STATE_NAMES = (STATE, "state", "default", "pytree")
"""What other writers call that item, in order of preference."""

DTYPES = frozenset(
    "bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 bfloat16 float16 float32 "  # noqa: SIM905
    "float64 float4_e2m1fn float8_e3m4 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float8_e8m0fnu complex64 complex128".split()
)
PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_EMPTY_NAMES: dict[type, str] = {dict: "Dict", list: "List", tuple: "Tuple"}


def grid_of(shape: Shape, tile: Shape) -> Shape:
    """How many tiles cover each axis."""
    return tuple(-(-size // width) for size, width in zip(shape, tile, strict=True))


def permuted(values: tuple[int, ...], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(values[axis] for axis in axes)


def dotted(path: str) -> str:
    """Keys may hold "/" and "." themselves, so in a path that a user gives, both separate."""
    return path.replace("/", ".")


class Kind(enum.StrEnum):
    """What a leaf was when it was saved. The values are Orbax's."""

    ARRAY = "jax.Array"
    NUMPY = "np.ndarray"
    SCALAR = "scalar"
    STRING = "string"
    EMPTY = "empty"


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array to save that is produced only when its turn comes, so that a conversion can stream.

        manager.save(0, {"w": Deferred((4096, 4096), np.float32, lambda: np.load("w.npy"))})

    Attributes:
        shape: the shape that `load` will return.
        dtype: its type.
        load: called once, on a background thread of each process that writes a part of the array.
    """

    shape: Shape
    dtype: Any
    load: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """All that is known of a leaf without reading it."""

    keys: Keys
    """Its place in the tree: strings for keys and attributes, integers for positions in a sequence."""
    kind: Kind
    shape: Shape = ()
    dtype: str = ""
    key_impl: str | None = None
    """Set for typed random keys; `shape` and `dtype` are then those of their raw data."""
    text: str | None = None
    """The value of a string, or of an integer beyond 64 bits; for an empty node, Orbax's name of its type."""
    chunk_shape: Shape = ()
    sharding: str = ""
    """For people: how it was sharded when it was saved."""
    weak_type: bool | None = None
    """Whether it promotes as a Python number does. None in format 1 and in other writers' steps."""
    item: str = STATE
    """The name of the tree that it belongs to."""

    @functools.cached_property
    def name(self) -> str:
        """The name that it is stored under."""
        return ".".join(map(str, self.keys))

    @property
    def path(self) -> str:
        return "/".join(map(str, self.keys))

    @property
    def label(self) -> str:
        """Its path for messages, which names any item but the state."""
        return self.path if self.item in STATE_NAMES else f"{self.item}/{self.path}"

    def is_below(self, path: str) -> bool:
        """Whether `path` names it or a subtree that holds it. The empty path names the whole tree."""
        return not path or f"{dotted(self.name)}.".startswith(f"{dotted(path)}.")

    def transposed(self, axes: Sequence[int]) -> "Leaf":
        return dataclasses.replace(
            self, shape=permuted(self.shape, axes), chunk_shape=permuted(self.chunk_shape, axes)
        )

    @property
    def has_chunks(self) -> bool:
        return self.text is None

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize if self.has_chunks else 0

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.numpy_dtype.itemsize

    @functools.cached_property
    def chunk_grid(self) -> Shape:
        return grid_of(self.shape, self.chunk_shape)

    @property
    def type_name(self) -> str:
        """As in "float32[320,64]"."""
        if self.kind is Kind.STRING and not self.dtype:
            return "str"
        if self.key_impl:
            return f"key<{self.key_impl}>[{','.join(map(str, self.shape[:-1]))}]"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class FlatTrees:
    """The leaves of one or more named trees, in one list, with their values."""

    leaves: list[Leaf]
    values: list[Any]
    structures: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    def unflatten(self, values: Iterable[Any]) -> dict[str, Any]:
        """The trees by name, with other values."""
        remaining = iter(values)
        return {
            item: structure.unflatten(itertools.islice(remaining, structure.num_leaves))
            for item, structure in self.structures.items()
        }


def flatten(trees: Mapping[str, Any]) -> FlatTrees:
    """Describes every leaf of states or templates, and refuses by path what could not be stored."""
    flat, problems = FlatTrees([], [], {}), []
    for item, tree in trees.items():
        entries, flat.structures[item] = jax.tree_util.tree_flatten_with_path(tree, is_leaf=is_empty)
        if len(entries) == 1 and not entries[0][0]:
            raise UsageError('The state must be a container with something in it, such as {"value": value}.')
        leaves = []
        for path, value in entries:
            keys = keys_of(path)
            try:
                leaves.append(_describe(item, keys, None if is_code(path, value) else value))
            except ValueError as problem:
                problems.append(f"{Leaf(keys, Kind.EMPTY, item=item).label}: {problem}")
        problems += name_problems(leaves)
        flat.leaves.extend(leaves)
        flat.values.extend(value for _, value in entries)
    if problems:
        raise UsageError(f"This state cannot be stored:{listing(problems)}")
    return flat


def raw_values(flat: FlatTrees) -> list[Any]:
    """The values to store: random keys as their data. Refuses what holds no value."""
    problems = []
    for leaf, value in zip(flat.leaves, flat.values, strict=True):
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            problems.append(f"{leaf.label}: a {type(value).__name__} has a shape but no value")
        elif isinstance(value, jax.Array) and value.is_deleted():
            problems.append(f"{leaf.label}: this array was donated or deleted")
        elif isinstance(value, jax.Array) and is_unreduced(value.sharding):
            problems.append(f"{leaf.label}: its devices hold unreduced partial sums; reduce them first")
    if problems:
        raise UsageError(f"This state cannot be stored:{listing(problems)}")
    pairs = zip(flat.leaves, flat.values, strict=True)
    return [jax.random.key_data(value) if leaf.key_impl else value for leaf, value in pairs]


def is_unreduced(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.NamedSharding) and bool(sharding.spec.unreduced)


def is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, dict | list | tuple) and not node)


def is_code(path: Sequence[Any], value: Any) -> bool:
    """Equinox keeps activation functions among its leaves. They come from the template, unstored."""
    return isinstance(path[-1], jax.tree_util.GetAttrKey) and _is_function(value)


def _is_function(value: Any) -> bool:
    """Not just anything callable, which might hold weights."""
    if isinstance(value, functools.partial):
        bound = jax.tree.leaves((value.args, value.keywords))
        return _is_function(value.func) and not any(hasattr(item, "dtype") for item in bound)
    return callable(value) and (
        isinstance(value, jax.numpy.ufunc) or inspect.isroutine(inspect.unwrap(value))
    )


def keys_of(path: Sequence[Any]) -> Keys:
    """Takes one of JAX's key paths."""
    return tuple(map(_key, path))


def _key(entry: Any) -> str | int:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return entry.idx
    return str(entry.name if isinstance(entry, jax.tree_util.GetAttrKey) else getattr(entry, "key", entry))


def _describe(item: str, keys: Keys, value: Any) -> Leaf:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        dtype, key_impl, key_shape = _element(value.dtype)
        weak = not key_impl and value.weak_type
        return Leaf(keys, Kind.ARRAY, (*value.shape, *key_shape), dtype, key_impl, weak_type=weak, item=item)
    if is_empty(value):
        return Leaf(keys, Kind.EMPTY, text=_EMPTY_NAMES.get(type(value), "None"), item=item)
    if isinstance(value, str):
        return Leaf(keys, Kind.STRING, text=str.__str__(value), item=item)
    if isinstance(value, np.ndarray | np.generic | Deferred) and not isinstance(value, np.ma.MaskedArray):
        kind = Kind.SCALAR if isinstance(value, np.generic) else Kind.NUMPY
        dtype = _element(np.dtype(value.dtype))[0]
        return Leaf(keys, kind, tuple(value.shape), dtype, weak_type=False, item=item)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # NumPy's generators have such state
        return Leaf(keys, Kind.STRING, dtype="int64", text=str(value), item=item)
    for python_type, dtype in PYTHON_DTYPES.items():
        if isinstance(value, python_type):
            return Leaf(keys, Kind.SCALAR, (), dtype, weak_type=python_type is not bool, item=item)
    raise ValueError(f"a {type(value).__name__} is no array, number or string, nor a registered pytree")


@functools.cache
def _element(dtype: Any) -> tuple[str, str | None, Shape]:
    """The stored type of one element: dtype and, for a random key, its implementation and raw shape."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        impls = []

        def unwrap(key: jax.Array) -> jax.Array:
            impls.append(str(jax.random.key_impl(key)))
            return jax.random.key_data(key)

        raw = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype))
        return raw.dtype.name, impls[0], raw.shape
    if dtype.name not in DTYPES or not dtype.isnative:
        raise ValueError(f"the type {dtype} is not supported")
    return dtype.name, None, ()


def name_problems(leaves: Iterable[Leaf]) -> list[str]:
    """Names of one tree that would collide in storage, or point outside their folder."""
    named: dict[str, Leaf] = {}
    problems = []
    for leaf in leaves:
        if (other := named.setdefault(leaf.name, leaf)) is not leaf:
            problems.append(f"{other.path} and {leaf.path} would both be stored as {leaf.name!r}")
        parts = leaf.name.split("/")
        if any(part in ("", ".", "..") or part.endswith(".__lock") for part in parts) or "\0" in leaf.name:
            problems.append(f"{leaf.path!r} is not usable as a name in storage")
    for name, leaf in named.items():
        parts = name.split("/")
        for depth in range(1, len(parts)):
            if parts[depth] in ("c", "zarr.json") and (outer := "/".join(parts[:depth])) in named:
                problems.append(f"{leaf.path} would be stored among the files of {named[outer].path}")
    return problems


def nest(leaves: Sequence[Leaf], values: Sequence[Any]) -> Any:
    """Builds plain dicts and lists around values, from the keys of their leaves."""
    root: dict[Any, Any] = {}
    for leaf, value in zip(leaves, values, strict=True):
        node = root
        for key in leaf.keys[:-1]:
            node = node.setdefault(key, {})
        node[leaf.keys[-1]] = value

    def with_lists(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and set(node) == set(range(len(node))):
            return [with_lists(node[position]) for position in range(len(node))]
        return {key: with_lists(child) for key, child in node.items()}

    return with_lists(root)


def is_python_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)
