"""A step that has lost an item, or gained one from stock Orbax, still gives what it holds."""

import shutil

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import DamageError, orbax
from tests.ckpt.tool import ckpt_json
from tests.support.states import assert_same, flip_bit, manager

STATE, EMA, NOTES = {"w": jnp.arange(4.0)}, {"w": jnp.ones(4)}, {"lr": 0.5}


@pytest.fixture
def run(tmp_path):
    with manager(tmp_path / "run") as saver:
        for step in (1, 2):
            saver.save(step, STATE, items={"optimizer": EMA, "notes": NOTES})
    return tmp_path / "run"


def test_the_intact_items_of_a_thinned_step_are_read(run):
    shutil.rmtree(run / "2/optimizer")
    assert_same(checkpointing.load(run, checkpointing.describe(run)), STATE)
    assert checkpointing.load(run / "2/notes") == NOTES
    assert_same(orbax.load(run / "2", STATE), STATE)
    with manager(run, read_only=True) as reader:
        assert reader.restore(STATE).step == 2
    with manager(run) as writer:
        assert writer.restore(STATE, step=2, items=["notes"]).items == {"notes": NOTES}
        with pytest.raises(DamageError, match=r"optimizer/.* is missing"):
            writer.restore(step=2, items=["optimizer"])
    assert not (run / "set_aside").exists()


def test_a_run_does_not_resume_from_a_thinned_step(run):
    shutil.rmtree(run / "2/optimizer")
    with manager(run) as writer:
        assert writer.restore(STATE).step == 1


def test_the_files_of_an_item_that_is_read_are_all_checked(run):
    flip_bit(run / "2/items/_METADATA")
    with pytest.raises(DamageError, match="items/_METADATA"):
        checkpointing.load(run)


def test_items_that_stock_orbax_added_are_read_verified_and_copied(run, tmp_path):
    step = run / "2"
    ocp.PyTreeCheckpointer().save(step / "ema", EMA)
    ocp.Checkpointer(ocp.JsonCheckpointHandler()).save(step / "scores", NOTES)
    shutil.copytree(step / "ema", step / "half.orbax-checkpoint-tmp")
    (step / "plots").mkdir()
    (step / "plots/loss.txt").write_text("mine")
    ckpt_json("copy", step, tmp_path / "copy/2")
    for folder in (run, tmp_path / "copy"):
        with manager(folder, read_only=True) as reader:
            items = reader.restore(step=2).items
        assert_same(items, {"ema": EMA, "notes": NOTES, "optimizer": EMA, "scores": NOTES})
        assert checkpointing.load(folder / "2/scores") == NOTES
    with orbax.CheckpointManager(run) as stand_in:
        found = stand_in.restore(2, args=ocp.args.Composite(ema=ocp.args.StandardRestore(STATE)))
    assert_same(found.ema, EMA)

    (report,) = ckpt_json("verify", step)["steps"]
    assert (report["state"], report["arrays"], report["checksums"]) == ("good", 3, False)
    (step / "ema/manifest.ocdbt").unlink()
    assert "manifest.ocdbt is missing" in str(ckpt_json("verify", step, status=1))
    with manager(run) as writer:
        assert writer.restore(STATE).step == 2


def test_an_added_tree_does_not_become_the_state(tmp_path):
    with orbax.Checkpointer(tmp_path) as saver:
        saver.save_checkpointables(1, {"weights": STATE})
    ocp.PyTreeCheckpointer().save(tmp_path / "1/state", EMA)
    assert_same(checkpointing.load(tmp_path), STATE)
