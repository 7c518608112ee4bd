"""Stock Orbax reads our checkpoints, and we read its."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from MaxText import checkpointing
from tests.support.states import (
    Position,
    abstract,
    assert_holds,
    assert_same,
    damage_value,
    mesh_of,
    noise,
    place,
    restore,
    save,
)

VALUES = noise((64, 48))


@pytest.fixture
def state():
    mesh = mesh_of((2, 4))
    return {
        "params": {"w": place(VALUES, mesh, "x", "y"), "half": place(noise((8,), jnp.bfloat16), mesh, "y")},
        "narrow": [jnp.array([-8, 7], jnp.int4), jnp.array([True, False]), jnp.ones(2, jnp.float8_e4m3fn)],
        "key": jax.random.key(7),
        "host": [np.arange(3), None, 2.5, 7],
        "name": "run",
    }


def outline(state):
    return jax.tree.map(
        lambda x: ocp.utils.to_shape_dtype_struct(x) if isinstance(x, jax.Array) else x, state
    )


def stock_restore(folder, state):
    args = ocp.args.PyTreeRestore(outline(state), ocp.checkpoint_utils.construct_restore_args(state))
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(read_only=True)) as stock:
        assert stock.all_steps() == [3]
        return stock.restore(3, args=ocp.args.Composite(items=args, iter=ocp.args.JsonRestore()))


@pytest.mark.parametrize(
    "options", [{}, {"checkpoint_compression": True}, {"checkpoint_storage_use_ocdbt": False}], ids=str
)
def test_stock_orbax_v0_and_v1_restore_our_steps(tmp_path, state, options):
    save(tmp_path, state, 3, Position({"next": 5}), **options)
    (tmp_path / "set_aside").mkdir()
    restored = stock_restore(tmp_path, state)
    assert_same(restored["items"], state)
    assert restored["iter"] == {"states": [{"next": 5}]}
    assert_same(v1.load_checkpointables(tmp_path / "3", {"items": outline(state)})["items"], state)
    assert_holds(v1.load_checkpointables(tmp_path / "3")["items"]["params"]["w"], VALUES)
    untold = ocp.PyTreeCheckpointer().restore(tmp_path / "3/items")
    assert untold["params"]["w"].sharding == state["params"]["w"].sharding


def test_stock_orbax_restores_the_zero_size_arrays_that_it_cannot_save(tmp_path):
    state = {"device": jnp.zeros((0, 3)), "host": np.zeros((2, 0))}
    save(tmp_path, state, 3)
    assert_same(v1.load_checkpointables(tmp_path / "3", {"items": outline(state)})["items"], state)


def test_a_flipped_bit_is_an_error_for_stock_orbax_too(tmp_path, state):
    save(tmp_path, state, 3, Position(0))
    damage_value(tmp_path, VALUES)
    with pytest.raises(Exception, match="error while reading array") as caught:
        stock_restore(tmp_path, state)
    assert "Digest mismatch" in str(caught.value.__cause__)
    with pytest.raises(checkpointing.DamageError, match=r"params/w .*checksum does not match"):
        checkpointing.load(tmp_path, state)


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_we_restore_stock_orbaxs_steps_onto_another_mesh(tmp_path, state, use_ocdbt, use_zarr3):
    handlers = {"items": ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)}
    with ocp.CheckpointManager(tmp_path, item_handlers=handlers) as stock:
        stock.save(3, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state)))
    assert_same(restore(tmp_path, state).state, state)
    moved = checkpointing.load(
        tmp_path, {"params": {"w": abstract(VALUES, mesh_of((3,)), None, "x")}}, partial=True
    )
    assert_holds(moved["params"]["w"], VALUES)


def test_we_read_v1_and_bare_checkpoints_and_notice_a_lost_chunk(tmp_path, state):
    v1.save_checkpointables(tmp_path / "v1", {"pytree": state})
    assert_same(checkpointing.load(tmp_path / "v1", state), state)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "bare", state)
    assert_same(checkpointing.load(tmp_path / "bare", state), state)
    (tmp_path / "bare/params.w/1.1").unlink()
    with pytest.raises(checkpointing.DamageError, match="params/w"):
        checkpointing.load(tmp_path / "bare", state)


def test_our_items_folder_can_be_copied_on_its_own(tmp_path, state):
    save(tmp_path / "run", state)
    (tmp_path / "run/0/items").rename(tmp_path / "items")
    assert_same(checkpointing.load(tmp_path / "items", state), state)
