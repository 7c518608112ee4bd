"""Any ordinary state comes back with the same structure, types and bits; any other is refused by path."""

import collections
import dataclasses
import enum
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

from MaxText import checkpointing
from MaxText.checkpointing.arrays.tree import DTYPES
from MaxText.checkpointing.saving import off_device
from tests.support.states import (
    Position,
    abstract,
    array_bytes_read,
    assert_holds,
    assert_same,
    manager,
    mesh_of,
    noise,
    place,
    restore,
    save,
)

PARAMS = {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones(3)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    left: jax.Array
    right: object
    name: str = dataclasses.field(metadata={"static": True}, default="pair")


class Phase(enum.IntEnum):
    WARM = 1


def stepped(optimizer):
    return optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)[1]


def nnx_state():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    return nnx.state((model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))


STATES = {
    "inject_hyperparams": lambda: stepped(
        optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9))
    ),
    "multi_steps": lambda: stepped(optax.MultiSteps(optax.adam(0.1), 3)),
    "masked": lambda: stepped(optax.masked(optax.adam(0.1), {"w": True, "b": False})),
    "train_state": lambda: TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(0.1)),
    "nnx": nnx_state,
    "equinox": lambda: eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)),
    "dataclass": lambda: Pair(jnp.ones(2), Pair(jnp.zeros(()), None)),
    "keys": lambda: [
        jax.random.key(1),
        jax.random.split(jax.random.key(2, impl="rbg"), 3),
        jax.random.PRNGKey(3),
    ],
    "narrow types": lambda: {
        name: jnp.array([0, 1, -1, 2]).astype(name)
        for name in DTYPES
        if "64" not in name and "128" not in name and "int2" not in name
    },
    "numpy": lambda: [np.arange(3), np.array(2.5), np.float16(1), np.bool_(True), np.ones((2, 3), complex).T],
    "python": lambda: {"i": -(2**63), "f": 0.1, "b": True, "c": 1j, "big": 2**100, "e": Phase.WARM},
    "weak": lambda: [jnp.asarray(1.0), jnp.full((2,), 3)],
    "strings": lambda: {"s": "naïve\n\0", "empty": "", "a/b~": "slash"},
    "nothing": lambda: {
        "n": None,
        "d": {},
        "l": [],
        "t": (),
        "o": collections.OrderedDict(),
        "s": optax.EmptyState(),
    },
    "zero size": lambda: [
        jnp.zeros((0, 3)),
        np.zeros((2, 0)),
        place(np.zeros((0, 8), np.float32), mesh_of((8,)), None, "x"),
    ],
    "integer keys": lambda: {3: jnp.ones(1), 10: {0: 1.5}},
    "haiku names": lambda: {"mlp/~/linear_0": {"w": jnp.ones(2)}},
}


def blank(leaf):
    if isinstance(leaf, jax.Array):
        return jax.random.fold_in(leaf, 1) if leaf.ndim == 0 and "key" in str(leaf.dtype) else leaf
    return (
        np.zeros_like(leaf)
        if isinstance(leaf, np.ndarray)
        else type(leaf)()
        if type(leaf) in (int, float, str)
        else leaf
    )


@pytest.mark.parametrize("name", STATES)
def test_an_ordinary_state_comes_back_as_it_was(tmp_path, name):
    state = STATES[name]()
    save(tmp_path, state)
    restored = restore(tmp_path, jax.tree.map(blank, state)).state
    assert_same(restored, state)
    assert not any(
        new is old
        for new, old in zip(*map(jax.tree.leaves, (restored, state)), strict=True)
        if isinstance(old, jax.Array)
    )


@pytest.mark.parametrize(
    "options", [{"checkpoint_compression": True}, {"checkpoint_storage_use_ocdbt": False}], ids=str
)
def test_all_states_survive_the_other_layouts(tmp_path, options):
    state = {name: make() for name, make in STATES.items()} | {"zeros": jnp.zeros(10**6)}
    save(tmp_path, state, **options)
    assert_same(restore(tmp_path, state).state, state)
    stored = sum(path.stat().st_size for path in (tmp_path / "0").rglob("*") if path.is_file())
    assert (stored < 10**6) == ("checkpoint_compression" in options)
    assert (tmp_path / "0/items/zeros/c/0").exists() == ("checkpoint_storage_use_ocdbt" in options)


def test_describe_gives_a_template_and_reads_no_array(tmp_path):
    state = {
        "a": [jnp.ones((512, 512)), np.arange(2)],
        "k": jax.random.key(0),
        "n": 3,
        "s": "x",
        "none": None,
    }
    save(tmp_path, state)
    before = array_bytes_read()
    outline = checkpointing.describe(tmp_path)
    assert array_bytes_read() == before
    assert outline["a"][0] == jax.ShapeDtypeStruct((512, 512), jnp.float32)
    assert_same(checkpointing.load(tmp_path, outline), state)


def test_a_step_count_that_jit_made_an_array_fits_flaxs_fresh_template(tmp_path):
    fresh = STATES["train_state"]()
    save(tmp_path, jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(fresh))
    assert restore(tmp_path, fresh).state.step == 1


def test_an_uncommitted_leaf_can_still_meet_sharded_ones_in_jit(tmp_path):
    state = {"count": jnp.ones(()), "w": place(np.ones(8, np.float32), mesh_of((8,)), "x")}
    save(tmp_path, state)
    assert jax.jit(lambda s: (s["count"] + s["w"]).sum())(restore(tmp_path, state).state) == 16


def test_a_template_from_eval_shape_takes_the_active_mesh(tmp_path):
    save(tmp_path, {"w": jnp.arange(8.0)})
    with jax.set_mesh(jax.make_mesh((8,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        template = jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=jax.P("x"))})
        restored = restore(tmp_path, template).state["w"]
    assert restored.addressable_shards[3].data.tolist() == [3.0]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": object()}}, "a/b: a object is no array"),
        (Pair(1, functools.partial(jnp.dot, jnp.ones(2))), "right: a partial"),
        ({"f": [lambda: 0]}, "f/0: a function"),
        ({"t": np.array(["x"])}, "t: the type <U1 is not supported"),
        ({"a.b": 1, "a": {"b": 2}}, "a/b and a.b would both be stored as 'a.b'"),
        ({"a": 1, "a/c": 2}, "a/c would be stored among the files of a"),
        ({"../up": 1}, "not usable as a name"),
        (
            {"shape": jax.ShapeDtypeStruct((1,), jnp.float32)},
            "shape: a ShapeDtypeStruct has a shape but no value",
        ),
        (jnp.ones(3), "must be a container"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_path_before_anything_is_written(tmp_path, state, message):
    with manager(tmp_path) as saver:
        with pytest.raises(checkpointing.UsageError, match=message):
            saver.save(0, state)
        assert [path.name for path in tmp_path.iterdir()] == ["_launches"]
        assert saver.save(0, PARAMS)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_value_at_the_call_is_saved_whatever_happens_next(tmp_path, on_device):
    mesh, big = mesh_of((8,)), np.arange(2**21, dtype=np.float32)
    make = jax.jit(
        lambda: {"f32": jnp.asarray(big) + 0, "bf16": jnp.ones(2**20, jnp.bfloat16)},
        out_shardings=jax.NamedSharding(mesh, jax.P("x")),
    )
    arrays, host, position, notes = make(), big.copy(), Position({"at": [1]}), {"note": [1]}
    with manager(
        tmp_path, checkpoint_device_snapshot=on_device, checkpoint_storage_concurrent_gb=1e-3
    ) as saver:
        saver.save(0, {**arrays, "host": host}, position, metadata=notes)
        host[:] = position.state["at"][0] = notes["note"][0] = -1
        for _ in range(3):
            arrays = jax.jit(lambda tree: jax.tree.map(lambda x: x * 2 + 1, tree), donate_argnums=0)(arrays)
        restored = saver.restore({**arrays, "host": host}, position)
    assert_same(restored.state, {**make(), "host": big})
    assert (position.state, restored.metadata) == ({"at": [1]}, {"note": [1]})


def test_restored_replicas_can_be_donated_without_harming_each_other(tmp_path):
    save(tmp_path, {"w": np.ones(2**18, np.float32)})
    state = restore(tmp_path, {"w": abstract(np.ones(2**18, np.float32), mesh_of((8,)))}).state
    assert_holds(jax.jit(lambda w: w + 1, donate_argnums=0)(state["w"]), np.full(2**18, 2, np.float32))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_accelerators_ways_off_the_device_give_the_same_bytes(platform):
    values = noise((8, 4))
    shards = [shard.data for shard in place(values, mesh_of((8,)), "x").addressable_shards]
    assert np.concatenate(off_device.to_host(shards, 40, platform)).tobytes() == values.tobytes()


layouts = st.sampled_from([(1, 1), (2, 1), (1, 3), (2, 3), (2, 4), (8, 1)]).flatmap(
    lambda shape: st.tuples(
        st.permutations(range(8)).map(
            lambda order: mesh_of(shape, devices=[jax.devices()[i] for i in order[: np.prod(shape)]])
        ),
        st.sampled_from([(), ("x",), (None, "y"), ("x", "y"), ("y", "x"), (("x", "y"),), (None, ("y", "x"))]),
    )
)


@settings(max_examples=25)
@given(layouts, layouts, st.sampled_from(["float32", "bfloat16", "uint8"]), st.sampled_from([1e-5, 1.0]))
def test_any_mesh_restores_onto_any_other(tmp_path_factory, before, after, dtype, cap):
    folder, values = tmp_path_factory.mktemp("run"), noise((24, 48, 5), dtype)
    save(folder, {"w": place(values, before[0], *before[1])}, checkpoint_storage_concurrent_gb=cap)
    template = abstract(values, after[0], *after[1])
    restored = checkpointing.load(folder, {"w": template})["w"]
    assert restored.sharding == template.sharding
    assert_holds(restored, values)


def test_a_deferred_leaf_is_produced_while_it_is_written(tmp_path):
    values = noise((300, 300))
    save(tmp_path, {"w": checkpointing.Deferred(values.shape, values.dtype, lambda: values)})
    stored = checkpointing.open_checkpoint(tmp_path)
    assert stored.read(stored.leaves["w"]).tobytes() == values.tobytes()
    with pytest.raises(checkpointing.UsageError, match=r"w was promised as float32\[2\]"):
        save(tmp_path, {"w": checkpointing.Deferred((2,), np.float32, lambda: values)}, step=1)


def test_shards_are_saved_in_their_places_however_the_array_was_made(tmp_path):
    values, devices = noise((8, 6), np.int32), jax.devices()
    shuffled = mesh_of((8,), devices=[devices[index] for index in (5, 0, 3, 6, 2, 7, 4, 1)])
    sharding = jax.NamedSharding(shuffled, jax.P("x"))
    boxes = sharding.devices_indices_map(values.shape)
    rows = [jax.device_put(values[boxes[device]], device) for device in devices]
    state = [
        jax.make_array_from_single_device_arrays(values.shape, sharding, rows),
        jax.device_put(place(values, mesh_of((8,)), "x"), sharding),
        jax.jit(lambda array: array + 0)(place(values, shuffled, "x")),
    ]
    save(tmp_path, state)
    assert_same(checkpointing.load(tmp_path, [values] * 3), [values] * 3)
