"""Batches that a rewind strikes out stay out, whatever happens to the run afterwards."""

import shutil

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from MaxText import checkpointing
from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.checkpointing.run import Skips
from tests.ckpt.tool import ckpt, ckpt_json, refusal
from tests.support.states import Counter, Position, flip_bit, manager, save


def train(folder, steps, **options):
    """Returns the batches that the state has seen."""
    with manager(folder, **{"checkpoint_period": 4} | options) as saver:
        restored = saver.restore({"seen": ""}, batches := Counter(0))
        seen, start = (restored.state["seen"], restored.step + 1) if restored else ("", 0)
        for step in range(start, steps):
            seen += f" {next(batches)}"
            saver.save(step, {"seen": seen}, batches)
    return list(map(int, seen.split()))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6)), max_size=6))
def test_skips_are_deletions_from_the_list_of_batches(rewinds):
    batches, skips = list(range(100)), Skips()
    for step, count in rewinds:
        del batches[step + 1 : step + 1 + count]
        skips = skips.adding(step, count)
    assert [skips.batch_of(step) for step in range(50)] == batches[:50]
    assert [skips.after(step) for step in range(50)] == list(np.diff(batches[:51]) - 1)


def test_a_skip_outlasts_a_launch_that_saved_nothing_a_fallback_and_an_earlier_rewind(tmp_path):
    train(tmp_path, 10)
    assert "without the next 3 of its batches" in ckpt("rewind", tmp_path, 4, "--skip", 3).stdout
    expected = [0, 1, 2, 3, 4, *range(8, 16)]
    assert train(tmp_path, 7) == expected[:7]
    assert train(tmp_path, 13) == train(tmp_path, 13) == expected
    for step in (4, 8, 12):
        shutil.rmtree(tmp_path / str(step))
    assert train(tmp_path, 13, checkpoint_period=3) == expected
    checkpointing.rewind(tmp_path, 3)
    assert train(tmp_path, 13) == expected


def test_a_repeat_replaces_the_number_a_later_rewind_adds_to_it_and_undoing_takes_it_back(tmp_path):
    train(tmp_path, 10)
    assert [ckpt_json("rewind", tmp_path, 4, "--skip", count)["skips"] for count in (3, 3, 1)] == [3, 3, 1]
    assert ckpt_json("rewind", tmp_path, "--undo")["continues_from"] == 8
    assert train(tmp_path, 10) == list(range(10))
    checkpointing.rewind(tmp_path, 4, skip=1)
    train(tmp_path, 10)
    checkpointing.rewind(tmp_path, 4, skip=2)
    assert train(tmp_path, 7) == [0, 1, 2, 3, 4, 8, 9]


def test_skipping_can_begin_after_a_later_step(tmp_path):
    train(tmp_path, 10)
    checkpointing.rewind(tmp_path, 4, skip=2, skip_after=6)
    assert train(tmp_path, 8) == train(tmp_path, 8) == [0, 1, 2, 3, 4, 5, 6, 9]


def test_what_cannot_be_skipped_is_refused(tmp_path):
    save(tmp_path / "bare", {"w": np.ones(2)})
    assert "has the positions of 0" in refusal("rewind", tmp_path / "bare", 0, "--skip", 1)
    train(run := tmp_path / "run", 6)
    assert "-1 batches" in refusal("rewind", run, 0, "--skip", -1)
    assert "takes no --skip" in refusal("rewind", run, "--undo", "--skip", 1)
    checkpointing.rewind(run, 0, skip=2)
    with manager(run) as forgetful, pytest.raises(checkpointing.UsageError, match="one data iterator"):
        forgetful.restore({"seen": ""}, Position())


def test_a_damaged_record_stops_the_run_instead_of_bringing_the_batches_back(tmp_path):
    train(tmp_path, 6)
    checkpointing.rewind(tmp_path, 0, skip=2)
    file = tmp_path / "_launches/skips.json"
    flip_bit(file, file.read_bytes().index(b"3"))
    with pytest.raises(checkpointing.DamageError, match=r"skips\.json is damaged"):
        train(tmp_path, 6)


def test_a_loop_that_passes_a_skip_unseen_is_stopped_before_it_saves(tmp_path):
    train(tmp_path, 6)
    checkpointing.rewind(tmp_path, 0, skip=2, skip_after=2)
    with manager(tmp_path) as saver:
        saver.restore({"seen": ""}, batches := Counter(0))
        with pytest.raises(checkpointing.UsageError, match="has gone on without"):
            saver.save(4, {"seen": ""}, batches)
        assert saver.all_steps() == [0]


def test_a_program_for_orbax_skips_with_grains_iterator(tmp_path):
    def run(steps):
        batches, seen = iter(grain.MapDataset.range(100).to_iter_dataset()), []
        with CheckpointManager(tmp_path) as saver:
            if (latest := saver.latest_step()) is not None:
                saver.restore(
                    latest, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(batches))
                )
            for step in range(0 if latest is None else latest + 1, steps):
                seen.append(next(batches))
                saver.save(step, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(batches)))
        return seen

    run(4)
    checkpointing.rewind(tmp_path, 1, skip=3)
    assert run(4) == [5, 6]
    checkpointing.rewind(tmp_path, 0)
    assert run(4) == [1, 5, 6]
