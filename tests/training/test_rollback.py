"""Spikes, and steps that are not finite."""

import json
import logging
import math
import pathlib
import platform
import random

import pytest

from MaxText import checkpointing
from MaxText.checkpointing.guard import rollback
from MaxText.checkpointing.guard.spikes import Spikes
from MaxText.runtime.errors import UsageError
from tests.ckpt.tool import ckpt, ckpt_json

BAD = 200


@pytest.fixture
def poisoned(train, tmp_path):
    """Batch N is documents N and on, eight of them. The loss is `loss` in the batches `at`, and else 2."""

    def launch(at, loss=9.0, **flags):
        documents = [[BAD if number // 8 in at else 1 + number // 8] * 17 for number in range(800)]
        (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
        run = train(
            by_batch=lambda tokens: seen.append(int(tokens.max())) or (loss if seen[-1] == BAD else 2.0),
            grain_train_files=tmp_path / "corpus.jsonl",
            **{"tokenize_train_data": False, "enable_data_shuffling": False, "packing": False},
            **{"global_batch_size": 8, "data_streams": 1, "steps": 24} | flags,
        )
        run.evidence = [json.loads(x.read_text()) for x in sorted(tmp_path.glob("*/_launches/rollbacks/*"))]
        return run

    launch.seen = seen = []
    return launch


def test_noise_and_a_falling_loss_are_no_spike_but_a_jump_is():
    dice, spikes = random.Random(0), Spikes()
    assert not any(spikes.judge(2 + 8 * 0.99**step + dice.gauss(0, 0.15)) for step in range(5000))
    assert "its loss is 4.0000, after about" in spikes.judge(4.0)
    assert Spikes([0.001] * 20).judge(0.1) is Spikes([1.0] * 3).judge(50.0) is None


def test_rows_that_run_out_are_no_spike_however_slowly_and_a_jump_in_a_thin_batch_is_one():
    spikes = Spikes([1.0] * 20, [512] * 20)
    for rows in [*range(16, 0, -1), *[1] * 200]:  # One row is hard, and it is the last to end.
        assert spikes.judge((8.5 + (rows - 1) * 0.5) / rows, 32 * rows) is None
    assert spikes.judge(0.0, 0) is None
    assert spikes.judge(4.0, 256)


def test_the_last_rows_of_the_data_roll_nothing_back_also_after_a_resume(train, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    documents = [[BAD] * 16 * 30] + [[1] * 17] * 8 * 15
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
    flags = {"tokenize_train_data": False, "enable_data_shuffling": False, "global_batch_size": 8}
    flags |= {"grain_train_files": tmp_path / "corpus.jsonl", "num_epoch": 1, "max_rollbacks": 1}
    for steps in (20, 100):
        run = train(by_batch=lambda tokens: 2.0 if (tokens == 1).sum() > 16 else 9.0, steps=steps, **flags)
        assert run.error is None
    assert "spike" not in caplog.text
    assert {loss for _, _, loss in run.history()} == {2, 9}
    assert f"Finished after {len(run.history())} steps: the data is at its end" in caplog.text


@pytest.mark.parametrize("loss", [9.0, math.nan])
def test_the_run_goes_back_skips_the_batches_and_keeps_the_evidence(poisoned, loss):
    run = poisoned({14}, loss, max_rollbacks=1)
    assert run.error is None
    assert (poisoned.seen.count(BAD), run.evidence[0]["recurred"]) == (2, True)
    assert poisoned.seen[-11:] == list(range(16, 27))  # steps 13 to 23, on batches 15 to 25
    assert [(step, loss) for step, _, loss in run.history()] == [(step, 2) for step in range(24)]
    (evidence,) = run.evidence
    assert (evidence["step"], evidence["went_back_to"], evidence["skipped"]) == (14, 12, 2)
    assert str(evidence["steps"][-1]["learning/loss"]) in ("9.0", "NaN")
    assert evidence["earlier_losses"] == [2] * 14
    assert [int(x.rpartition(" ")[2]) for x in evidence["steps"][-1]["documents"]] == list(range(113, 121))
    assert [x["cause"].split()[0] for x in ckpt_json("report", run.checkpoints)["launches"]] == [
        *("rolled", "rolled", "finished")
    ]


def once(values):
    """A metric that is 2, but for the first time at each of these steps."""
    return lambda step: values.pop(step, 2.0)


@pytest.mark.parametrize(("loss", "norm"), [(math.nan, 2.0), (9.0, 500.0)])
def test_trouble_that_does_not_recur_skips_nothing_and_the_hosts_are_suspected(train, tmp_path, loss, norm):
    undisturbed = train(folder=tmp_path / "undisturbed", loss=once({}), steps=20)
    run = train(loss=once({14: loss}), grad_norm=once({13: norm}), max_rollbacks=1, steps=20)
    assert (run.error, run.history()) == (None, undisturbed.history())
    (note,) = [x for x in ckpt("report", run.checkpoints).stdout.splitlines() if x.startswith("Launch ")]
    assert f"Suspect the hardware of launch 1 (on {platform.node()}), which reported: Step 14 is" in note
    evidence = json.loads((tmp_path / "checkpoints/_launches/rollbacks/14.14.json").read_text())
    assert (evidence["recurred"], evidence["skipped"], evidence["hosts"]) == (False, 0, [platform.node()])


def test_trouble_at_another_step_is_no_recurrence_and_uses_up_a_rollback(train):
    def loss(step, seen=[]):  # noqa: B006
        seen.append(step)
        return math.nan if (step, seen.count(step)) in [(7, 1), (6, 2), (10, 1)] else 2.0

    run = train(loss=loss, max_rollbacks=2)
    assert "Step 10 is not finite" in str(run.error)
    assert "All 2 rollbacks" in str(run.error)
    assert not pathlib.Path(run.checkpoints, "_launches/skips.json").exists()


@pytest.mark.parametrize(
    ("flags", "verdict"), [({}, "Suspect the hardware"), ({"learning_rate": 0.5}, "settings have changed")]
)
def test_a_later_launch_finishes_the_second_try(train, flags, verdict):
    def fails_in_the_second_try(step, seen=[]):  # noqa: B006
        assert seen.count(6) == 0 or step > 6
        seen.append(step)
        return math.nan if step == 6 else 2.0

    assert isinstance(train(loss=fails_in_the_second_try, max_rollbacks=1).error, AssertionError)
    run = train(loss=once({}), max_rollbacks=1, **flags)
    assert verdict in ckpt_json("report", run.checkpoints)["launches"][-1]["alarms"][-1]


def test_a_kill_before_the_rewind_does_not_count_as_a_try(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rollback.CheckpointManager, "rewind", None)
        assert train(loss=once({6: math.nan}), max_rollbacks=1).error
    run = train(loss=once({6: math.nan}), max_rollbacks=1)
    assert run.error is None
    assert not pathlib.Path(run.checkpoints, "_launches/skips.json").exists()


def test_trouble_that_recurs_stops_a_run_that_may_skip_nothing(poisoned):
    assert "It has come twice" in str(poisoned({14}, max_rollbacks=5, rollback_skip_batches=0).error)


def test_the_step_just_before_the_trouble_is_not_trusted(poisoned):
    (evidence,) = poisoned({13}, max_rollbacks=1, rollback_skip_batches=3).evidence
    assert (evidence["went_back_to"], evidence["skipped_after_step"]) == (8, 10)
    assert poisoned.seen[-15:] == [10, 11, *range(15, 28)]


def test_tries_are_counted_across_launches_and_then_the_job_stops(poisoned):
    assert poisoned({14, 30, 45}, max_rollbacks=2).error is None
    for _ in range(2):
        run = poisoned({14, 30, 45}, max_rollbacks=2, steps=60)
        assert isinstance(run.error, UsageError)
        assert "All 2 rollbacks (max_rollbacks) are used up" in str(run.error)
        assert len(run.evidence) == 2
        assert {loss for _, _, loss in run.history()} == {2}


def test_a_resumed_run_finds_the_spike_that_an_undisturbed_one_finds(poisoned):
    poisoned({14}, max_rollbacks=1, steps=13)
    assert [x["step"] for x in poisoned({14}, max_rollbacks=1).evidence] == [14]


def test_without_rollbacks_a_spike_is_a_warning_and_the_last_step_before_it_is_kept(poisoned, caplog):
    run = poisoned({14}, max_num_checkpoints_to_keep=1, steps=30)
    assert (run.error, run.steps()) == (None, [12, 29])
    assert "Step 14 is a spike" in caplog.text
    assert "rewind RUN 12 --skip N" in caplog.text
    checkpointing.rewind(pathlib.Path(run.checkpoints), 12, skip=2)
    assert {loss for _, _, loss in poisoned({14}, steps=30).history()} == {2}
