"""How the dimensions of parameters and batches map to the axes of the mesh."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The mesh axes that each kind of dimension is split over, as far as they divide it.
_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "norm": ("fsdp", "tensor"),
    "vocab": ("tensor",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "head_dim": (),
    "length": (),
    "layers": (),
}


def array_sharding(mesh: Mesh, dimensions: Sequence[str], shape: Sequence[int]) -> NamedSharding:
    """The sharding of an array whose dimensions are of these kinds and sizes."""
    axes = (_dividing_axes(mesh, _RULES[kind], size) for kind, size in zip(dimensions, shape, strict=True))
    return NamedSharding(mesh, PartitionSpec(*axes))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Rows over data x fsdp. A batch is padded until that divides it."""
    return NamedSharding(mesh, PartitionSpec(_RULES["batch"]))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def shardings_of(abstract_tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract_tree)


def split_only(kind: str, array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Has the compiler split the first dimension of `array`, which is of this kind, and no other."""
    if mesh is None:
        return array
    return jax.lax.with_sharding_constraint(array, array_sharding(mesh, [kind], [len(array)]))


def _dividing_axes(mesh: Mesh, axes: tuple[str, ...], size: int) -> tuple[str, ...] | None:
    """The subset of `axes` that cuts `size` into the most equal parts."""

    def parts(subset: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[axis] for axis in subset)

    subsets = (subset for count in range(len(axes), -1, -1) for subset in itertools.combinations(axes, count))
    return max((subset for subset in subsets if size % parts(subset) == 0), key=parts) or None
