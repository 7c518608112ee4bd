"""A state as a flat list of described leaves, and the difference between two such lists."""

import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import UsageError, listing

Shape = tuple[int, ...]
Keys = tuple[str | int, ...]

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


class Kind(enum.StrEnum):
    """What a leaf was when it was saved. The values are Orbax's."""

    ARRAY = "jax.Array"
    NUMPY = "np.ndarray"
    SCALAR = "scalar"
    STRING = "string"
    EMPTY = "empty"


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array to save that is produced only when its turn comes, so that a conversion can stream."""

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

    @functools.cached_property
    def name(self) -> str:
        """The name that it is stored under."""
        return ".".join(map(str, self.keys))

    @property
    def path(self) -> str:
        return "/".join(map(str, self.keys))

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

    @property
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
class FlatTree:
    leaves: list[Leaf]
    values: list[Any]
    structure: Any

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


def flatten(tree: Any) -> FlatTree:
    """Describes every leaf of a state or template, and refuses by path what could not be stored."""
    entries, structure = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_empty)
    if len(entries) == 1 and not entries[0][0]:
        raise UsageError('The state must be a container with something in it, such as {"value": value}.')
    leaves, problems = [], []
    for path, value in entries:
        keys = tuple(map(_key, path))
        try:
            # Equinox keeps activation functions among its leaves. They are code, and come from the template.
            is_code = isinstance(path[-1], jax.tree_util.GetAttrKey) and _is_function(value)
            leaves.append(_describe(keys, None if is_code else value))
        except ValueError as problem:
            problems.append(f"{'/'.join(map(str, keys))}: {problem}")
    if problems := problems + name_problems(leaves):
        raise UsageError(f"This state cannot be stored:{listing(problems)}")
    return FlatTree(leaves, [value for _, value in entries], structure)


def _is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, dict | list | tuple) and not node)


def _is_function(value: Any) -> bool:
    """Not just anything callable, which might hold weights."""
    if isinstance(value, functools.partial):
        bound = jax.tree.leaves((value.args, value.keywords))
        return _is_function(value.func) and not any(hasattr(item, "dtype") for item in bound)
    return callable(value) and (
        isinstance(value, jax.numpy.ufunc) or inspect.isroutine(inspect.unwrap(value))
    )


def _key(entry: Any) -> str | int:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return entry.idx
    return str(entry.name if isinstance(entry, jax.tree_util.GetAttrKey) else getattr(entry, "key", entry))


def _describe(keys: Keys, value: Any) -> Leaf:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        dtype, key_impl, key_shape = _element(value.dtype)
        return Leaf(keys, Kind.ARRAY, (*value.shape, *key_shape), dtype, key_impl)
    if _is_empty(value):
        return Leaf(keys, Kind.EMPTY, text=_EMPTY_NAMES.get(type(value), "None"))
    if isinstance(value, str):
        return Leaf(keys, Kind.STRING, text=str.__str__(value))
    if isinstance(value, np.ndarray | np.generic | Deferred) and not isinstance(value, np.ma.MaskedArray):
        kind = Kind.SCALAR if isinstance(value, np.generic) else Kind.NUMPY
        return Leaf(keys, kind, tuple(value.shape), _element(np.dtype(value.dtype))[0])
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # NumPy's generators have such state
        return Leaf(keys, Kind.STRING, dtype="int64", text=str(value))
    for python_type, dtype in PYTHON_DTYPES.items():
        if isinstance(value, python_type):
            return Leaf(keys, Kind.SCALAR, (), dtype)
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
    """Names that would collide in storage, or point outside their folder."""
    named: dict[str, Leaf] = {}
    problems = []
    for leaf in leaves:
        if (other := named.setdefault(leaf.name, leaf)) is not leaf:
            problems.append(f"{other.path} and {leaf.path} would both be stored as {leaf.name!r}")
        parts = leaf.name.split("/")
        if any(part in ("", ".", "..") or part.endswith(".__lock") for part in parts) or "\0" in leaf.name:
            problems.append(f"{leaf.path!r} is not usable as a name in storage")
    for name, leaf in named.items():
        for inner in ("/c", "/zarr.json"):
            outer, found, rest = name.partition(inner)
            if found and rest[:1] in ("", "/") and outer in named:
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


def differences(stored: Mapping[str, Leaf], wanted: FlatTree, may_skip: Callable[[Leaf], bool]) -> list[str]:
    """One aligned line for each leaf that is missing, extra, reshaped or retyped."""
    have = {name: leaf for name, leaf in stored.items() if leaf.kind is not Kind.EMPTY}
    rows = []
    for leaf, value in zip(wanted.leaves, wanted.values, strict=True):
        if leaf.kind is Kind.EMPTY:
            continue
        found = have.pop(leaf.name, None)
        if found is None or not _fits(found, leaf, value):
            rows.append((leaf.path, f"stored {found.type_name}" if found else "not stored", leaf.type_name))
    rows += [(leaf.path, f"stored {leaf.type_name}", "") for leaf in have.values() if not may_skip(leaf)]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return [
        f"{path:<{widths[0]}}   {was:<{widths[1]}}   {f'wanted {want}' if want else 'not wanted'}"
        for path, was, want in rows
    ]


def _fits(stored: Leaf, wanted: Leaf, value: Any) -> bool:
    if (stored.shape, stored.dtype, stored.key_impl) == (wanted.shape, wanted.dtype, wanted.key_impl):
        return stored.has_chunks == wanted.has_chunks or is_python_scalar(value)
    # A Python number has no width. Flax starts `step` as one, and jit turns it into an int32.
    widthless = is_python_scalar(value) or (stored.kind is Kind.SCALAR and getattr(value, "weak_type", False))
    return widthless and stored.shape == wanted.shape == () and _family(stored) == _family(wanted)


def _family(leaf: Leaf) -> str | None:
    return next((family for family in ("int", "float", "complex", "bool") if family in leaf.dtype), None)
