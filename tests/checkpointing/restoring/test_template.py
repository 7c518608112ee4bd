"""A restore gives what was saved, in the form and the place that the template asks for, or refuses it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, AxisType, NamedSharding, SingleDeviceSharding

from MaxText import checkpointing
from MaxText.checkpointing import MismatchError, UsageError
from MaxText.checkpointing.restoring import buffers
from MaxText.checkpointing.restoring.assembly import Assembly
from MaxText.runtime.jax_settings import NO_MESH
from tests.support.states import abstract, assert_holds, damage_value, manager, mesh_of, noise, restore, save

VALUES = noise((8, 4))


def round_trip(folder, value, template):
    checkpointing.save(folder / "saved", {"x": value})
    return checkpointing.load(folder / "saved", {"x": template})["x"]


@pytest.mark.parametrize("number", [5_000_000_000, -(2**31) - 1, 1e300, 1e-300, float(2**24 + 1), 1e300j])
def test_a_python_number_that_does_not_fit_the_template_is_refused(tmp_path, number):
    with pytest.raises(MismatchError, match=r"x was saved as the number .* does not fit"):
        round_trip(tmp_path, number, jnp.asarray(type(number)(0)))
    assert checkpointing.load(tmp_path / "saved", {"x": type(number)(0)})["x"] == number


@pytest.mark.parametrize("number", [2**31 - 1, 0.1, float("inf"), 1e20, True])
def test_a_python_number_that_fits_is_what_jax_makes_of_it(tmp_path, number):
    found = round_trip(tmp_path, number, jnp.asarray(type(number)(0)))
    assert (found, jax.typeof(found)) == (jnp.asarray(number), jax.typeof(jnp.asarray(number)))


@pytest.mark.parametrize(
    "template", [jnp.asarray(0.0), jnp.float32(0), 0.0], ids=["weak", "strong", "number"]
)
@pytest.mark.parametrize("saved", [jnp.asarray(0.5), jnp.float32(0.5)], ids=["weak", "strong"])
def test_a_value_promotes_as_the_saved_one_did(tmp_path, saved, template):
    weights = jnp.ones(2, jnp.bfloat16)
    assert (weights * round_trip(tmp_path, saved, template)).dtype == (weights * saved).dtype


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_memory_kind_is_honoured(tmp_path, is_abstract):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,))
    sharding = NamedSharding(
        mesh.abstract_mesh if is_abstract else mesh, jax.P("x"), memory_kind="pinned_host"
    )
    with jax.set_mesh(mesh):
        found = round_trip(tmp_path, VALUES, jax.ShapeDtypeStruct((8, 4), np.float32, sharding=sharding))
    assert found.sharding == NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    assert_holds(found, VALUES)


def test_a_device_and_a_layout_are_honoured(tmp_path):
    there = SingleDeviceSharding(jax.devices()[5])
    place = Format(Layout(major_to_minor=(1, 0)), there)
    found = round_trip(tmp_path, VALUES, jax.ShapeDtypeStruct((8, 4), np.float32, sharding=place))
    assert (found.sharding, found.format.layout.major_to_minor) == (there, (1, 0))
    assert_holds(found, VALUES)


@pytest.mark.parametrize(
    ("mesh", "spec", "active", "reason"),
    [
        (AbstractMesh((8,), ("x",)), jax.P("x"), None, "has no devices"),
        (AbstractMesh((8,), ("x",)), jax.P("x"), mesh_of((2, 4)), "but the active one is"),
        (mesh_of((8,)), jax.P(jax.P.UNCONSTRAINED), None, "unconstrained"),
        (mesh_of((8,)), jax.P(None, "x"), None, "cannot be split evenly"),
    ],
    ids=["no mesh", "another mesh", "unconstrained", "uneven"],
)
def test_a_placement_that_cannot_be_honoured_is_refused_by_leaf(tmp_path, mesh, spec, active, reason):
    template = jax.ShapeDtypeStruct((8, 4), np.float32, sharding=NamedSharding(mesh, spec))
    with jax.set_mesh(active or NO_MESH), pytest.raises(UsageError, match=f"x: .*{reason}"):
        round_trip(tmp_path, VALUES, template)


def test_the_callers_settings_hold_on_our_threads(tmp_path):
    with jax.enable_x64(True), jax.default_device(jax.devices()[3]):
        value = jnp.asarray(1 + 2**-40, jnp.float64)
        late = checkpointing.Deferred((), np.float64, lambda: jnp.asarray(1 + 2**-40))
        save(tmp_path, [value, late])
        found = restore(tmp_path, [jax.ShapeDtypeStruct((), np.float64), value]).state
        assert [(x.dtype, x.item(), x.devices()) for x in found] == [
            (np.float64, 1 + 2**-40, {jax.devices()[3]})
        ] * 2


def test_a_fallback_keeps_nothing_of_its_failed_attempts_on_the_devices(tmp_path, monkeypatch):
    shape, live = (256, 1031), []
    states = [[noise(shape, seed=8 * step + leaf) for leaf in range(8)] for step in range(3)]
    with manager(tmp_path) as saver:
        for step, state in enumerate(states):
            saver.save(step, state)
    for step in (1, 2):
        damage_value(tmp_path / str(step), states[step][-1])
    take = Assembly.take

    def counting(assembly):
        live.append(sum(array.shape == shape and not array.is_deleted() for array in jax.live_arrays()))
        return take(assembly)

    monkeypatch.setattr(Assembly, "take", counting)
    gc.disable()  # which a job cannot count on
    try:
        template = [abstract(states[0][0], mesh_of((8,)), "x")] * 8
        assert restore(tmp_path, template, checkpoint_storage_concurrent_gb=2**-7).step == 0
    finally:
        gc.enable()
    assert max(live) == 8


@pytest.mark.parametrize("rows", [8, 8 * 1024], ids=["small", "large"])
@pytest.mark.parametrize("spec", [(("x", "y"),), ("y",), ()], ids=["sharded", "partly", "replicated"])
def test_the_first_donating_step_reuses_the_restored_buffers(tmp_path, rows, spec):
    values = np.ones((rows, 1024), np.float32)
    restored = round_trip(tmp_path, values, abstract(values, mesh_of((2, 4)), *spec))
    before = [shard.data.unsafe_buffer_pointer() for shard in restored.addressable_shards]
    stepped = jax.jit(lambda x: x + 1, donate_argnums=0)(restored)
    assert [shard.data.unsafe_buffer_pointer() for shard in stepped.addressable_shards] == before
    assert_holds(stepped, values + 1)


def test_many_arrays_get_buffers_of_their_own_from_programs_of_a_bounded_size(tmp_path, monkeypatch):
    shapes = [(16, 1024)] * 500 + [(17, 1024)] * 3 + [(18 + number, 1024) for number in range(70)]
    state = {f"w{number}": np.full(shape, number, np.float32) for number, shape in enumerate(shapes)}
    template = {name: abstract(values, mesh_of((1, 1))) for name, values in state.items()}
    allocator, sizes = buffers._allocator, []
    monkeypatch.setattr(buffers, "_allocator", lambda wishes: sizes.append(len(wishes)) or allocator(wishes))
    save(tmp_path, state)
    restored = restore(tmp_path, template).state
    for name, values in state.items():
        assert_holds(restored[name], values)
    assert max(sizes) <= 128
