"""All that was stored in formats 1 and 2 still opens. Those releases' own code wrote these fixtures."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from tests.ckpt.tool import ckpt_json
from tests.support.states import Counter, Position, assert_same, manager, noise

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


def train_format_2(folder, steps):
    """The fixture has steps 0 (pinned), 4 and 8, a rewind to 4 that skips 3 batches after step 7, and then
    the local step 6. Returns what was restored, and the batch that each step has trained on."""
    local = {"local_checkpoint_period": 1, "local_checkpoint_directory": folder / "local"}
    flags = {"checkpoint_period": 4, "max_num_checkpoints_to_keep": 1, "enable_emergency_checkpoint": True}
    with manager(folder / "run", **flags, **local) as saver:
        restored = saver.restore({"seen": np.zeros(16, np.int32)}, batches := Counter(0))
        assert restored.manifest.run_id == saver.run_id
        seen = np.array(restored.state["seen"])
        for step in range(restored.step + 1, steps):
            seen[step] = next(batches)
            saver.save(step, {"seen": seen}, batches)
    return (restored.step, restored.manifest.format_version), list(seen[:steps])


def test_a_run_of_format_2_resumes_with_its_local_step_pin_skips_and_launches(tmp_path):
    shutil.copytree(FIXTURES / "format_2", tmp_path, dirs_exist_ok=True)
    before = ckpt_json("report", tmp_path / "run")["launches"]
    expected = [*range(8), *range(11, 17)]
    assert train_format_2(tmp_path, 10) == ((6, 2), expected[:10])
    assert train_format_2(tmp_path, 14) == ((9, 3), expected)
    assert manager(tmp_path / "run", read_only=True).all_steps() == [0, 12]
    assert [x.name.partition(".")[0] for x in (tmp_path / "local").iterdir()] == ["13"]
    after = ckpt_json("report", tmp_path / "run")["launches"]
    assert (len(before), len(after)) == (3, 5)
    assert [x["cause"] for x in after[:3]] == [x["cause"] for x in before]


def test_a_rewind_of_format_2_is_undone_with_its_skips(tmp_path):
    shutil.copytree(FIXTURES / "format_2", tmp_path, dirs_exist_ok=True)
    assert checkpointing.undo_rewind(tmp_path / "run") == [8]
    assert train_format_2(tmp_path, 11) == ((8, 2), list(range(11)))
