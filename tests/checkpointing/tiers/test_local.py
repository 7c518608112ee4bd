"""The local tier of one process, beside a checkpoint folder that people handle by hand."""

import shutil
import time

import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.tiers.local import LocalTier
from tests.support.states import Position, contents, manager


def tiered(folder, **options):
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1, "checkpoint_period": 10}
    return manager(folder / "run", local_checkpoint_directory=str(folder / "local"), **tier | options)


def train(folder, steps, name="first"):
    with tiered(folder, async_checkpointing=False) as saver:
        saver.restore({"by": ""})
        for step in steps:
            saver.save(step, {"by": name})


def resumed(folder):
    with tiered(folder) as restorer:
        restored = restorer.restore({"by": ""})
    return restored.step, restored.state["by"]


@pytest.mark.parametrize("step", [0, 11])
def test_a_refused_save_leaves_the_local_tier_as_it_was(tmp_path, step):
    train(tmp_path, range(10, 14))
    before = contents(tmp_path / "local")
    with tiered(tmp_path) as saver, pytest.raises(checkpointing.UsageError, match="already goes up to step"):
        saver.save(step, {"by": "a program that forgot to restore"})
    assert contents(tmp_path / "local") == before
    assert resumed(tmp_path) == (13, "first")


def test_a_state_that_cannot_be_stored_leaves_the_local_tier_as_it_was(tmp_path):
    train(tmp_path, range(10, 14))
    with tiered(tmp_path) as saver, pytest.raises(checkpointing.UsageError, match="cannot be stored"):
        saver.save(14, {"by": object()})
    assert resumed(tmp_path) == (13, "first")


@pytest.mark.parametrize("step", [10, 12, 13])
def test_a_durable_step_that_someone_has_put_there_wins_over_local_ones(tmp_path, caplog, step):
    train(tmp_path, range(10, 14))
    with manager(tmp_path / "other") as saver:
        saver.save(step, {"by": "hand"})
    shutil.rmtree(tmp_path / f"run/{step}", ignore_errors=True)
    shutil.copytree(tmp_path / f"other/{step}", tmp_path / f"run/{step}")
    assert resumed(tmp_path) == (step, "hand")
    assert f"step {step} in the checkpoint folder is not the one that it follows" in caplog.text


def test_a_superseded_job_leaves_the_local_step_that_its_successor_builds_on(tmp_path):
    with tiered(tmp_path, async_checkpointing=False) as old:
        old.save(1, {"by": "old"})
        assert resumed(tmp_path) == (1, "old")
        with pytest.raises(checkpointing.SupersededError):
            old.save(2, {"by": "a job that has not noticed"})
    assert resumed(tmp_path) == (1, "old")


def test_closing_finishes_the_durable_save_after_a_local_one_has_failed(tmp_path, monkeypatch):
    def slowly():
        time.sleep(0.3)
        return np.ones(2)

    monkeypatch.setattr(LocalTier, "write", lambda *_: 1 / 0)
    saver = tiered(tmp_path)
    saver.save(10, {"w": checkpointing.Deferred((2,), np.float64, slowly)}, Position())
    with pytest.raises(ZeroDivisionError):
        saver.close()
    assert checkpointing.load(tmp_path / "run")["w"].tolist() == [1, 1]
