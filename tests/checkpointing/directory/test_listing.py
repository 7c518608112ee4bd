"""Which folders count as steps, and that a run starts afresh only where nothing looks like one."""

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.directory import listing
from tests.support.states import assert_same, contents, restore, save

STATE = {"w": jnp.arange(3.0)}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("100", 100),
        ("000100", 100),
        ("checkpoint_100", 100),
        ("ckpt-100", 100),
        ("step100", 100),
        ("run_2_model_100", 100),
        ("5.orbax-checkpoint-tmp", 5),
        ("5.orbax-checkpoint-tmp-1700000", 5),
        ("best_5.orbax-checkpoint-tmp-1700000", 5),
        ("1.orbax-checkpoint-tmp-maxtext-0000000000000000", 1),
        ("100.bak", None),
        ("tensorboard", None),
    ],
)
def test_the_step_that_a_name_stands_for(name, step):
    assert listing.number_in(name) == step


@pytest.mark.parametrize("name", ["checkpoint_100", "step-000100", "model_100"])
def test_a_step_under_another_writers_name_is_resumed(tmp_path, name):
    ocp.PyTreeCheckpointer().save(tmp_path / name, STATE)
    (tmp_path / "checkpoint_200.orbax-checkpoint-tmp-17").mkdir()
    restored = restore(tmp_path, STATE)
    assert_same((restored.step, restored.state), (100, STATE))


def test_a_copy_of_our_step_under_a_prefix_does_not_outrank_the_run(tmp_path):
    save(tmp_path / "other", STATE, 9)
    save(tmp_path, STATE, 1)
    (tmp_path / "other/9").rename(tmp_path / "best_9")
    assert restore(tmp_path, STATE).step == 1


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("checkpoint_100", b"\x80\x02}", "format that cannot be resumed from"),
        ("checkpoint-100/model.safetensors", b"x", "format that cannot be resumed from"),
        ("step_100.pt", b"x", "format that cannot be resumed from"),
        ("latest/_METADATA", b"{}", "not named as this run's steps are"),
        ("checkpoints/100/commit_success.txt", b"", "holds steps; name that folder"),
        ("_CHECKPOINT_METADATA", b"{}", "is itself a checkpoint"),
    ],
)
def test_what_only_looks_like_a_step_stops_the_launch_by_name(tmp_path, file, content, reason):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(checkpointing.UsageError, match=reason):
        restore(tmp_path, STATE)
    assert contents(tmp_path)[tmp_path / file] == content


def test_a_users_other_files_are_no_checkpoint(tmp_path):
    for file in ("config.yml", "logs_1/events.txt", "samples/100.png", "notes_2"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("text")
    assert restore(tmp_path, STATE) is None
