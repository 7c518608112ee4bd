"""All that the first release stored still opens. Its own code wrote these fixtures."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import pytest

from MaxText import checkpointing
from tests.support.states import Position, assert_same, manager, noise

FIXTURES = pathlib.Path(__file__).parents[2] / "fixtures"


def state_at(step):
    return {"w": noise((16, 24), seed=step)}


@pytest.fixture
def tiers(tmp_path):
    """Steps 10 and 20, a rewind to 10, and then the local step 12."""
    shutil.copytree(FIXTURES / "format_1_tiers", tmp_path, dirs_exist_ok=True)
    local = {"local_checkpoint_period": 1, "local_checkpoint_directory": str(tmp_path / "local")}
    return {"checkpoint_period": 10, "enable_emergency_checkpoint": True, **local}


def test_the_first_format_still_opens():
    expected = {
        "w": noise((16, 24)),
        "half": noise((3,), jnp.bfloat16),
        "k": jax.random.key(1),
        "n": 7,
        "s": "é",
    }
    for step in (1, 2):  # with OCDBT; then without, and compressed
        with manager(FIXTURES / "format_1", read_only=True) as reader:
            restored = reader.restore(expected, position := Position(), step)
        assert_same(restored.state, expected)
        assert (position.state, restored.metadata) == ({"at": (step, b"x")}, {"note": "kept"})


def test_a_run_goes_on_from_its_local_step_and_then_holds_both_formats(tmp_path, tiers):
    for start, version in [(12, 1), (21, 3)]:
        with manager(tmp_path / "run", checkpoint_keep_best=1, **tiers) as saver:
            restored = saver.restore(state_at(0), position := Position())
            assert (restored.step, position.state) == (start, {"at": start})
            assert (restored.manifest.format_version, restored.manifest.run_id) == (version, saver.run_id)
            assert_same(restored.state, state_at(start))
            for step in range(start + 1, start + 10):
                saver.save(step, state_at(step), Position({"at": step}), {"loss": step / 10})
    assert (saver.all_steps(), saver.best_step()) == ([10, 30], 10)


def test_its_rewind_can_be_undone(tmp_path, tiers):
    assert checkpointing.undo_rewind(tmp_path / "run") == [20]
    with manager(tmp_path / "run", **tiers) as saver:
        assert_same(saver.restore(state_at(0)).state, state_at(20))
