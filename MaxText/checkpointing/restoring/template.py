"""What a template asks of each leaf (form, type and place), and the template that a checkpoint implies."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from ...runtime.errors import MismatchError, UsageError, listing
from ...runtime.private import SingleDeviceSharding
from ..arrays import tree
from ..arrays.tiling import describe_sharding, shard_shape
from ..arrays.tree import PYTHON_DTYPES, FlatTrees, Kind, Leaf
from ..format import orbax_metadata
from ..format.checkpoint import Checkpoint, parsing
from .matching import Found


class Form(enum.Enum):
    DEVICE = enum.auto()
    NUMPY = enum.auto()
    NUMPY_SCALAR = enum.auto()
    PYTHON = enum.auto()


@dataclasses.dataclass(frozen=True)
class Target:
    """What one stored array is to become."""

    stored: Leaf
    """As it is after any transposition."""
    form: Form
    dtype: np.dtype[Any]
    python_type: type | None = None
    sharding: Any = None
    committed: bool = True
    layout: Any = None
    weak_type: bool = False
    may_round: bool = False
    """Whether the caller has asked for casts. Otherwise `dtype` differs only for a Python number."""
    axes: tuple[int, ...] | None = None
    """Those of the transposition."""


def target_of(stored: Leaf, template: Any, cast: bool) -> Target:
    """Raises `ValueError` with the reason if the template cannot be honoured."""
    if isinstance(template, np.ndarray | np.generic):
        form = Form.NUMPY if isinstance(template, np.ndarray) else Form.NUMPY_SCALAR
        return Target(stored, form, template.dtype, may_round=cast)
    if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return _number_target(stored, type(template))
    dtype = stored.numpy_dtype if stored.key_impl else template.dtype
    if template.sharding is None and stored.kind is not Kind.ARRAY:  # a bare shape: it comes back as it was
        if stored.kind is Kind.NUMPY:
            return Target(stored, Form.NUMPY, dtype, may_round=cast)
        python_type = next((kind for kind, name in PYTHON_DTYPES.items() if name == stored.dtype), None)
        if python_type is bool or (python_type and stored.weak_type is not False):
            return _number_target(stored, python_type)
        return Target(stored, Form.NUMPY_SCALAR, dtype if cast else stored.numpy_dtype, may_round=cast)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"it is {dtype}, which JAX would narrow. Set jax_enable_x64.")
    sharding = template.sharding or _default_sharding(jax.default_device.value)
    if shard_shape(sharding, template.shape) is None:
        raise ValueError(f"{stored.type_name} cannot be split evenly as {describe_sharding(sharding)}")
    # An array that was never committed to its device stays free, so that jit may still move it.
    committed = template.committed if isinstance(template, jax.Array) else template.sharding is not None
    weak = stored.weak_type if stored.weak_type is not None else not stored.key_impl and template.weak_type
    return Target(
        stored,
        Form.DEVICE,
        dtype,
        sharding=sharding,
        committed=committed or sharding.num_devices > 1,
        layout=None if stored.key_impl else _layout_of(template),
        weak_type=weak,
        may_round=cast,
    )


def _number_target(stored: Leaf, python_type: type) -> Target:
    """A Python float is weakly typed, so a value that was not comes back as a NumPy scalar.

    Where JAX reads float64 as the stored type, it is that one, which is a `float` too.
    """
    if python_type is float and stored.weak_type is False:
        same_to_jax = jax.dtypes.canonicalize_dtype(np.float64) == stored.numpy_dtype
        return Target(stored, Form.NUMPY_SCALAR, np.dtype(np.float64) if same_to_jax else stored.numpy_dtype)
    return Target(stored, Form.PYTHON, stored.numpy_dtype, python_type)


@functools.cache
def _default_sharding(default_device: Any) -> SingleDeviceSharding:
    if default_device is None or isinstance(default_device, str):
        default_device = jax.local_devices(backend=default_device)[0]
    return SingleDeviceSharding(default_device)


def _layout_of(template: Any) -> Any:
    if isinstance(template, jax.Array) and (template.is_deleted() or template.ndim < 2):
        return None
    return template.format.layout


def with_devices(flat: FlatTrees) -> FlatTrees:
    """`jax.eval_shape` gives shardings with no devices; the active mesh supplies them. Refuses by leaf."""
    values, problems, mesh = [], [], jax.sharding.get_mesh()
    for leaf, value in zip(flat.leaves, flat.values, strict=True):
        try:
            values.append(_with_devices(value, mesh) if isinstance(value, jax.ShapeDtypeStruct) else value)
            if tree.is_unreduced(getattr(value, "sharding", None)):
                raise ValueError("a checkpoint holds no unreduced partial sums")
        except (ValueError, TypeError) as problem:
            problems.append(f"{leaf.label}: {problem}")
    if problems:
        raise UsageError(f"The template's placement cannot be honoured:{listing(problems)}")
    return dataclasses.replace(flat, values=values)


def _with_devices(value: jax.ShapeDtypeStruct, active: Mesh) -> jax.ShapeDtypeStruct:
    sharding = value.sharding
    if not isinstance(sharding, NamedSharding):
        return value
    if jax.sharding.PartitionSpec.UNCONSTRAINED in tuple(sharding.spec):
        raise ValueError(f"{describe_sharding(sharding)} leaves an axis unconstrained")
    if not isinstance(sharding.mesh, AbstractMesh):
        return value
    concrete = _on_mesh(sharding, active, jax.default_device.value)
    place = concrete and value.format.layout and Format(value.format.layout, concrete)
    return jax.ShapeDtypeStruct(
        value.shape, value.dtype, sharding=place or concrete, weak_type=value.weak_type
    )


@functools.lru_cache(maxsize=1024)
def _on_mesh(sharding: NamedSharding, active: Mesh, default_device: Any) -> jax.sharding.Sharding | None:
    wanted, kind = sharding.mesh, sharding.memory_kind
    if active.empty and wanted.size <= 1:
        return (
            _default_sharding(default_device).with_memory_kind(kind) if kind not in (None, "device") else None
        )
    if active.empty:
        raise ValueError(f"its mesh {dict(wanted.shape)} has no devices; restore under jax.set_mesh(mesh)")
    if wanted.empty:
        return NamedSharding(active, sharding.spec, memory_kind=kind)
    if tuple(wanted.shape.items()) != tuple(active.shape.items()):
        raise ValueError(f"its mesh is {dict(wanted.shape)}, but the active one is {dict(active.shape)}")
    return NamedSharding(
        Mesh(active.devices, wanted.axis_names, wanted.axis_types), sharding.spec, memory_kind=kind
    )


def targets_of(flat: FlatTrees, stored: list[Found | None]) -> list[Target | None]:
    """For each leaf of a template that is read from chunks."""
    targets: list[Target | None] = []
    problems = []
    for found, value in zip(stored, flat.values, strict=True):
        if not (found and found.leaf.has_chunks):
            targets.append(None)
            continue
        try:
            target = target_of(found.as_read, value, found.may_cast)
            targets.append(dataclasses.replace(target, axes=found.axes) if found.axes else target)
        except ValueError as problem:
            problems.append(f"{found.leaf.label}: {problem}")
    if problems:
        raise MismatchError(f"The template cannot be honoured:{listing(problems)}")
    return targets


def outline(source: Checkpoint, item: str, placed: bool) -> Any:
    """A stored tree as dicts and lists of `jax.ShapeDtypeStruct`.

    If `placed`, an array has the sharding that it was saved with, where this job has those devices.
    """
    return tree.nest(list(source.tree(item).values()), list(outlines(source, item, placed).values()))


def outlines(source: Checkpoint, item: str, placed: bool) -> dict[str, Any]:
    """The leaves of the `outline`, by stored name."""
    shardings = _stored_shardings(source, item) if placed else {}
    return {
        name: outline_of(leaf, shardings.get(orbax_metadata.encode_name(name)))
        for name, leaf in source.tree(item).items()
    }


def _stored_shardings(source: Checkpoint, item: str) -> Mapping[str, Any]:
    if not source.has_file(item, orbax_metadata.SHARDINGS):
        return {}
    entries = source.json(item, orbax_metadata.SHARDINGS)
    with parsing(orbax_metadata.SHARDINGS):
        found = {name: orbax_metadata.sharding_from(text) for name, text in entries.items()}
    # An array on the default device stays free, so that jit may still move it.
    return {name: x for name, x in found.items() if x != _default_sharding(jax.default_device.value)}


def outline_of(leaf: Leaf, sharding: Any) -> Any:
    if leaf.kind is Kind.EMPTY:
        return {"Dict": {}, "List": [], "Tuple": ()}.get(leaf.text or "")
    if leaf.text is not None:
        return int(leaf.text) if leaf.dtype else leaf.text
    shape, dtype = leaf.shape, leaf.numpy_dtype
    if leaf.key_impl:
        wrap = functools.partial(jax.random.wrap_key_data, impl=leaf.key_impl)
        key = jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, dtype))
        shape, dtype = key.shape, key.dtype
        if isinstance(sharding, NamedSharding):  # it is that of the key's data
            sharding = sharding.update(spec=jax.sharding.PartitionSpec(*tuple(sharding.spec)[: len(shape)]))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
