"""What the loop waits for, saves and keeps."""

import errno
import io
import math
import signal

import pytest

from MaxText import checkpointing
from MaxText.runtime import journal
from MaxText.runtime.errors import UsageError
from MaxText.training import evaluation

RANKING = {
    "checkpoint_keep_best": 1,
    "checkpoint_best_metric": "eval/avg_loss",
    "grain_eval_files": "builtin:pydoc_eval",
    "eval_interval": 3,
}


def test_a_step_is_dispatched_before_the_last_is_waited_for_unless_that_one_is_saved(train):
    run = train(steps=7)
    assert run.error is None
    order = " ".join(f"{kind[0]}{step}" for kind, step in run.events)
    assert order == "d0 r0 d1 d2 r1 d3 r2 d4 r3 r4 d5 d6 r5 r6"
    assert run.steps() == [0, 4, 6]


@pytest.mark.parametrize("bad", [6, 7, 8])
def test_a_step_that_is_not_finite_is_named_and_nothing_from_it_on_is_saved(train, bad):
    run = train(loss=lambda step: float("nan") if step == bad else 1.0)
    assert isinstance(run.error, UsageError)
    assert f"Step {bad} is not finite" in str(run.error)
    assert (run.steps(), len(run.history())) == ([0, 4], bad)


def test_any_of_a_steps_metrics_can_rank_it(train):
    run = train(
        grad_norm=lambda step: abs(step - 5.0),
        checkpoint_keep_best=1,
        checkpoint_best_metric="learning/grad_norm",
    )
    assert (run.error, run.steps()) == (None, [4, 11])


def test_the_step_with_the_best_evaluation_is_saved_and_kept_across_launches(train):
    def eval_loss(step):
        return float("nan") if step == 9 else 1 + abs(step - 6)

    assert train(eval_loss=eval_loss, steps=8, **RANKING).steps() == [6, 7]
    run = train(eval_loss=eval_loss, steps=14, **RANKING)
    assert (run.error, run.steps()) == (None, [6, 13])
    assert [line["step"] for line in run.lines() if evaluation.LOSS in line] == [3, 6, 7, 9, 12, 13]
    assert checkpointing.open_checkpoint(f"{run.checkpoints}/6").manifest.metrics == {
        "loss": 6,
        evaluation.LOSS: 1,
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"checkpoint_best_metric": "eval_loss"}, "eval_loss is not one of loss, learning/loss"),
        ({"eval_interval": -1}, "needs evaluations"),
    ],
)
def test_a_metric_that_no_step_would_have_is_refused_at_the_start(train, tmp_path, flags, message):
    assert message in str(train(**RANKING | flags).error)
    assert not list(tmp_path.iterdir())


class FillingDisk(io.FileIO):
    """Takes a few bytes a write, and none once `room` is used up."""

    room = 0

    def write(self, data):
        if self.name.endswith("metrics.jsonl") and self.tell() >= self.room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data[:50])


@pytest.mark.parametrize("room", [700, math.inf])
def test_no_run_finishes_with_lines_of_its_metrics_missing(train, monkeypatch, room):
    with monkeypatch.context() as patch:
        patch.setattr(FillingDisk, "room", room)
        patch.setattr(journal, "open", lambda path, mode, buffering: FillingDisk(path, mode), raising=False)
        run = train()
    if room < math.inf:
        assert (run.error.exit_status, "could not be written" in str(run.error)) == (1, True)
        run = train()
    assert (run.error, [step for step, _, _ in run.history()]) == (None, list(range(12)))


def test_the_first_and_last_steps_of_a_launch_carry_the_runs_status(train):
    train(steps=3)
    lines = {line["step"]: line for line in train(steps=7).lines() if "status/goodput" in line}
    assert [lines[step]["status/restarts"] for step in (0, 2, 3, 6)] == [0, 0, 1, 1]
    assert (lines[3]["status/checkpoint_step"], lines[3]["status/hosts"]) == (2, 1)
    assert 0 < lines[6]["status/goodput"] < 1


def test_a_run_that_is_preempted_at_its_last_step_has_finished(train):
    run = train(steps=3, loss=lambda step: (step == 2 and signal.raise_signal(signal.SIGTERM)) or 1.0)
    assert [x.step for x in checkpointing.follow(run.checkpoints, items=(), timeout_seconds=0)] == [2]
