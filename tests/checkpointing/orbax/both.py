"""Running one program on stock Orbax and on the stand-ins, and comparing all that it sees.

A program is a generator that takes two libraries and a folder. It writes with the first, goes on with the
second, and yields whatever it observes.
"""

import builtins
import collections.abc
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from MaxText.checkpointing import orbax as ours
from tests.support.states import finite_noise, mesh_of, place

stock = types.SimpleNamespace(
    CheckpointManager=ocp.CheckpointManager,
    Checkpointer=ocp.v1.training.Checkpointer,
    load=ocp.v1.load,
    load_checkpointables=ocp.v1.load_checkpointables,
)
PAIRS = {"ours then stock": (ours, stock), "stock then ours": (stock, ours), "ours alone": (ours, ours)}


def compare(program, folder, pairs=PAIRS):
    def run(name, first, second):
        return [seen(value) for value in program(first, second, folder / name.replace(" ", "_"))]

    expected = run("stock", stock, stock)
    assert expected
    for name, pair in pairs.items():
        for number, (got, want) in enumerate(zip(run(name, *pair), expected, strict=True)):
            assert got == want, f"With {name}, observation {number} differs at {difference(got, want)}"


def difference(got, want):
    if type(got) is type(want) and isinstance(got, dict) and got.keys() == want.keys():
        return "; ".join(f"{key}/{difference(got[key], want[key])}" for key in got if got[key] != want[key])
    return f" ours {got!r:.500}, stock {want!r:.500}"


def seen(value):
    """In plain values that compare equal only if types, bits and placement do."""
    if isinstance(value, jax.Array):
        data = (
            jax.random.key_data(value) if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value
        )
        shards = [(x.device.id, x.index, np.asarray(x.data).tobytes()) for x in data.addressable_shards]
        return "jax", str(value.dtype), value.shape, sorted(shards, key=lambda shard: shard[0])
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, collections.abc.Mapping):
        return {"type": type(value).__name__, **{repr(key): seen(inner) for key, inner in value.items()}}
    if isinstance(value, list | tuple):
        return {"type": type(value).__name__, **dict(enumerate(map(seen, value)))}
    if jax.tree_util.treedef_is_leaf(structure := jax.tree.structure(value)):
        return type(value).__name__, value
    return {"type": str(structure), **dict(enumerate(map(seen, jax.tree.leaves(value))))}


def attempt(call, *args, **keywords):
    """The result, or the type that a program would catch: Orbax's own, or else Python's."""
    try:
        return call(*args, **keywords)
    except Exception as error:
        kinds = (x for x in type(error).__mro__ if x.__module__.startswith(("orbax", builtins.__name__)))
        return f"raises {next(kinds).__name__}"


def outline(metadata):
    """Of Orbax's metadata of a tree, what does not depend on how the arrays were cut into chunks."""

    def describe(leaf):
        sharding = getattr(leaf, "sharding", None)
        sharding = sharding.to_jax_sharding() if hasattr(sharding, "to_jax_sharding") else sharding
        return f"{type(leaf).__name__} {getattr(leaf, 'shape', '')} {getattr(leaf, 'dtype', '')} {sharding}"

    return jax.tree.map(describe, getattr(metadata, "tree", metadata))


def names_in(folder):
    """Those of the steps, without what either library keeps beside them."""
    names = (path.name for path in folder.iterdir())
    return sorted(name for name in names if name[-1].isdigit() and "-tmp-maxtext-" not in name)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Moments:
    mean: object
    count: object


def state(seed=0):
    mesh = mesh_of((2, jax.device_count() // 2))
    return {
        "params": {
            "w": place(finite_noise((8, 8), seed=seed), mesh, "x", "y"),
            "half": place(finite_noise((8,), seed).astype(jnp.bfloat16), mesh),
        },
        "optimizer": (Moments(place(np.arange(8.0, dtype=np.float32) + seed, mesh, "x"), 3 + seed), None, {}),
        "host": [np.arange(3) + seed, 2.5 + seed],
    }


def abstract(tree):
    return jax.tree.map(lambda x: ocp.utils.to_shape_dtype_struct(x) if isinstance(x, jax.Array) else x, tree)
