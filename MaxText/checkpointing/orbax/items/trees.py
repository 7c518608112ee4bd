"""From what Orbax's arguments say of a tree's leaves to what we save, and to our templates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental.layout import Format

from ....runtime.errors import listing
from ....runtime.log import logger
from ...arrays import tree
from ...arrays.tree import Kind, Leaf
from ...format.checkpoint import Checkpoint
from ...format.manifest import ItemKind
from ...format.orbax_metadata import ONLY_LEAF
from ...format.stock.old_layouts import LayoutError
from ...restoring import template
from ...restoring.step_reader import Adaptation
from .. import internals
from ..errors import MismatchError

_NUMBERS = (bool, int, float, complex)


def cast(values: Any, dtype_at: Callable[[Any, Any], Any]) -> Any:
    """`dtype_at(path, value)` is the type that a leaf is to be saved as, or None."""

    def convert(path: Any, value: Any) -> Any:
        if (dtype := dtype_at(path, value)) is None or isinstance(value, str):
            return value
        if isinstance(value, jax.Array):
            return value if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value.astype(dtype)
        return np.asarray(value, dtype) if isinstance(value, np.ndarray) else np.dtype(dtype).type(value)

    return jax.tree.map_with_path(convert, values)


def other_types(values: Any) -> set[type]:
    """Those of the leaves that only a type handler of the program's own could store."""
    usual = (jax.Array, np.ndarray, np.generic, str, *_NUMBERS)
    return {type(leaf) for leaf in jax.tree.leaves(values) if not isinstance(leaf, usual)}


def is_readable(source: Checkpoint, item: str) -> bool:
    """Whether the item is a tree in a layout that we read."""
    try:
        return source.items[item].has_leaves and source.tree(item) is not None
    except LayoutError:
        return False


def by_name(arguments: Any) -> dict[str, Any]:
    """Orbax's trees of arguments need only have the state's paths, and not its containers."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(arguments)}


def name_of(path: Any) -> str:
    return Leaf(tree.keys_of(path), Kind.EMPTY).name


@dataclasses.dataclass(frozen=True)
class Reading:
    """How one tree is to be read.

    Attributes:
        target: its structure, or None for the stored one. A leaf that is `ocp.PLACEHOLDER` is not read.
        arguments: a tree of Orbax's `RestoreArgs`, which win over the target's leaves.
        typed: whether the target's leaves give type and place. `PyTreeRestore` ignores them.
        partial: whether the target and the stored tree may each have leaves that the other lacks.
        fallback_sharding: for an array whose stored sharding needs devices that this job lacks.
        strict: whether arrays must have the stored shapes.
    """

    target: Any = None
    arguments: Any = None
    typed: bool = True
    partial: bool = False
    fallback_sharding: Any = None
    strict: bool = True

    def resizes(self, source: Checkpoint, item: str) -> bool:
        """Whether an array is to be padded or cut."""
        asked = {} if self.strict else by_name(plain(self.target))
        shapes = {name: getattr(value, "shape", None) for name, value in asked.items()}
        for name, how in by_name(self.arguments).items():
            if not getattr(how, "strict", True):
                shapes[name] = how.global_shape
        stored = source.tree(item)
        arrays = (
            stored[name] for name, shape in shapes.items() if isinstance(shape, tuple) and name in stored
        )
        return any(shapes[leaf.name] != leaf.shape for leaf in arrays if not leaf.key_impl)

    def of(self, source: Checkpoint, item: str) -> Adaptation:
        """Leaves are read by name into a flat dict, and then put into the target's structure."""
        stored, arguments = source.tree(item), by_name(self.arguments)
        outlines = functools.cache(lambda: template.outlines(source, item, placed=True))
        as_stored = self.target is None
        target = template.outline(source, item, placed=False) if as_stored else plain(self.target)
        entries, structure = jax.tree.flatten_with_path(target, is_leaf=tree.is_empty)
        wanted, skipped, absent = {}, set(), []
        for path, value in entries:
            leaf, how = stored.get(name := name_of(path)), arguments.get(name)
            if value is ocp.PLACEHOLDER or getattr(how, "restore_type", None) is type(ocp.PLACEHOLDER):
                skipped.add(name)
            elif leaf and leaf.kind is not Kind.EMPTY:
                given = value if self.typed and not as_stored else None
                wanted[name] = self._template(leaf, given, how, value, outlines)
            elif not (tree.is_empty(value) or tree.is_code(path, value)):
                absent.append(name)
        if absent and not self.partial:
            raise MismatchError(f"{source.folder(item)} lacks leaves that the target has:{listing(absent)}")
        if absent and jax.process_index() == 0:
            logger.warning(
                "%s lacks leaves, which stay as the target has them:%s", source.folder(item), listing(absent)
            )
        if not self.partial and (extra := _unread(stored, wanted.keys() | skipped)):
            raise MismatchError(
                f"{source.folder(item)} has leaves that the target lacks:{listing(extra)}\n"
                "To leave them unread, ask for a partial restore."
            )

        def finish(read: Any) -> Any:
            if source.items[item].kind is ItemKind.ARRAY:  # which comes without a tree around it
                return _as_asked(read, wanted[ONLY_LEAF])
            found = {name: _as_asked(read[name], asked) for name, asked in wanted.items()}
            found |= dict.fromkeys(skipped, ocp.PLACEHOLDER)
            return jax.tree.unflatten(structure, [found.get(name_of(path), value) for path, value in entries])

        return Adaptation(wanted or {"nothing": None}, finish, partial=True)

    def _template(self, leaf: Leaf, given: Any, how: Any, value: Any, outlines: Callable[[], Any]) -> Any:
        def stored_sharding() -> Any:
            return outlines()[leaf.name].sharding or self.fallback_sharding

        if not leaf.has_chunks:
            return template.outline_of(leaf, None) if given is None or given is str else given
        if how is not None:
            given = _from_restore_args(leaf, how, value)
        if isinstance(given, jax.Array) or tree.is_python_scalar(given):
            return given
        if isinstance(given, type):  # int, np.ndarray and so on
            given = _from_restore_args(leaf, ocp.RestoreArgs(given), None)
            return self._template(leaf, given, None, None, outlines)
        if isinstance(given, ocp.metadata.ScalarMetadata) or (given is None and leaf.kind is Kind.SCALAR):
            return np.zeros((), leaf.numpy_dtype).item()
        if isinstance(given, np.generic | str):
            return given
        shape, dtype = getattr(given, "shape", leaf.shape), getattr(given, "dtype", leaf.numpy_dtype)
        sharding = _sharding_of(given)
        if isinstance(given, np.ndarray):  # whose shape Orbax ignores, so it may grow from step to step
            return _numpy(leaf.shape, dtype)
        if sharding is None and leaf.kind is not Kind.ARRAY:
            return _numpy(shape, dtype)
        if leaf.key_impl and not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):  # it describes the data
            return template.outline_of(leaf, sharding or stored_sharding())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or stored_sharding())


def plain(target: Any) -> Any:
    """What Orbax has described of a checkpoint can be a target."""
    if isinstance(target, ocp.v1.CheckpointMetadata | ocp.v1.training.CheckpointMetadata):
        return target.metadata
    return target.tree if isinstance(target, internals.TreeMetadata) else target


def _unread(stored: dict[str, Leaf], named: set[str]) -> list[str]:
    return [name for name, leaf in stored.items() if leaf.kind is not Kind.EMPTY and name not in named]


def _from_restore_args(leaf: Leaf, how: Any, value: Any) -> Any:
    """A template that says the same."""
    dtype, kind = how.dtype or leaf.numpy_dtype, how.restore_type
    if kind in _NUMBERS:
        return kind()
    if kind is np.ndarray or (kind is None and leaf.kind is not Kind.ARRAY):
        return (
            np.zeros((), dtype).item()
            if kind is None and leaf.kind is Kind.SCALAR
            else _numpy(leaf.shape, dtype)
        )
    if isinstance(kind, type) and issubclass(kind, np.generic):
        return kind(0)
    shape, sharding = getattr(how, "global_shape", None), _sharding_of(how)
    if getattr(how, "mesh", None) is not None and sharding is None:
        sharding = jax.sharding.NamedSharding(how.mesh, how.mesh_axes or jax.sharding.PartitionSpec())
    if isinstance(value, jax.ShapeDtypeStruct) and isinstance(how, ocp.ArrayRestoreArgs):
        dtype, sharding = how.dtype or value.dtype, sharding or value.sharding
        shape = value.shape if shape is None else shape
    if leaf.key_impl:
        return template.outline_of(leaf, sharding)
    return jax.ShapeDtypeStruct(leaf.shape if shape is None else shape, dtype, sharding=sharding)


def _sharding_of(described: Any) -> Any:
    if isinstance(described, jax.ShapeDtypeStruct) and described.format.layout is not None:
        return described.format
    sharding = getattr(described, "sharding", None)
    if sharding is None or isinstance(sharding, jax.sharding.Sharding | Format):
        return sharding
    return sharding.to_jax_sharding()  # Orbax's metadata of one


def _numpy(shape: Any, dtype: Any) -> np.ndarray:
    """It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _as_asked(value: Any, asked: Any) -> Any:
    """Orbax gives a Python number even where we would keep its precision in a NumPy scalar."""
    return type(asked)(value) if tree.is_python_scalar(asked) else value


def outlines_of(source: Checkpoint) -> dict[str, Any]:
    """For each item, the shapes and types of a tree, or None."""
    return {
        name: template.outline(source, name, placed=True) if name in source.trees else None
        for name in source.items
    }
