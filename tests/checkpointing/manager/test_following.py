"""An evaluator beside a job."""

import os
import shutil

import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import MismatchError, StallError, UsageError
from MaxText.checkpointing.manager import following
from MaxText.launching.processes import Reports
from MaxText.runtime.concurrency import threads
from MaxText.runtime.job import launcher
from MaxText.runtime.storage import DiskLocation
from tests.support.states import contents, damage_value, manager, noise

TEMPLATE = {"w": noise(64)}


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(following, "_DISK_POLL_SECONDS", 0.01)
    monkeypatch.setattr(following, "_BUCKET_POLL_SECONDS", 0.05)


def save(job, *steps, seed=0):
    for step in steps:
        job.save(step, {"w": noise(64, seed=step + seed)}, force=True)
    job.wait_until_finished()


def followed(run, **how):
    return [restored.step for restored in checkpointing.follow(run, TEMPLATE, **how)]


@pytest.mark.parametrize(
    "place", ["tmp_path", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bucket", "s3_bucket"))]
)
def test_it_waits_for_the_run_and_follows_it_through_a_rewind_and_a_failure_to_its_end(request, place):
    run = f"{request.getfixturevalue(place)}/run"
    steps = checkpointing.follow(run, TEMPLATE, timeout_seconds=60)
    first = threads.start("following", next, steps)
    with manager(run) as job:
        save(job, 1)
        assert first.result(60).step == 1
        save(job, 2, 3)
        assert next(steps).step == 3
        job.rewind(1)
        job.restore(TEMPLATE)
        save(job, 3, seed=10)
        assert next(steps).state["w"].tobytes() == noise(64, seed=13).tobytes()
        job.close("failed: a lost host")
    with pytest.raises(StallError, match="No new step"):
        followed(run, timeout_seconds=0.05)
    with manager(run) as job:
        job.restore(TEMPLATE)
        save(job, 4, 5)
    assert [restored.step for restored in steps] == [5]


def test_it_passes_over_steps_that_are_damaged_scored_or_deleted_and_changes_nothing(tmp_path, monkeypatch):
    with manager(tmp_path) as job:
        save(job, 1, 2, 3, 4)
        job.add_metrics(1, {"accuracy": 1})
    damage_value(tmp_path / "4", noise(64, seed=4))
    before = contents(tmp_path)
    assert followed(tmp_path) == [3]
    assert followed(tmp_path, every=True, lacking="accuracy") == [2, 3]
    assert contents(tmp_path) == before

    def restore(self, template, step, real=checkpointing.CheckpointManager.restore):
        if step == 2:
            shutil.rmtree(tmp_path / "2")
        return real(self, template, step=step)

    monkeypatch.setattr(checkpointing.CheckpointManager, "restore", restore)
    assert followed(tmp_path, every=True) == [1, 3]


def test_a_wrong_template_or_argument_is_an_error(tmp_path):
    with manager(tmp_path) as job:
        save(job, 1)
    with pytest.raises(MismatchError):
        next(checkpointing.follow(tmp_path, {"w": np.zeros(3)}))
    for how in ({"timeout_seconds": -1}, {"step": 1}):
        with pytest.raises(UsageError, match=next(iter(how))):
            checkpointing.follow(tmp_path, TEMPLATE, **how)


def test_waiting_lists_the_run_only_when_its_history_has_changed(tmp_path, monkeypatch):
    looks, listings, real = [], [], checkpointing.CheckpointManager.infos

    def look(self, began, real=following._Follower._look):
        looks.append(began)
        if len(looks) == 10:
            save(job, 2)
        return real(self, began)

    monkeypatch.setattr(checkpointing.CheckpointManager, "infos", lambda x: listings.append(x) or real(x))
    monkeypatch.setattr(following._Follower, "_look", look)
    with manager(tmp_path) as job:
        save(job, 1)
        steps = checkpointing.follow(tmp_path, TEMPLATE)
        assert [next(steps).step, next(steps).step] == [1, 2]
    assert (len(looks), len(listings)) == (10, 3)


def test_two_evaluators_that_score_a_step_at_once_both_count(tmp_path, monkeypatch):
    def score_meanwhile(file, data):
        monkeypatch.setattr(DiskLocation, "write_bytes", write)
        manager(tmp_path, read_only=True).add_metrics(1, {"bleu": 2})
        write(file, data)

    with manager(tmp_path) as job:
        save(job, 1)
    (tmp_path / "1/_LATER_METRICS.json").write_text('{"old": 0, "accuracy": 0}')  # as in format 2
    reader, write = manager(tmp_path, read_only=True), DiskLocation.write_bytes
    monkeypatch.setattr(DiskLocation, "write_bytes", score_meanwhile)
    for accuracy in range(12):
        reader.add_metrics(1, {"accuracy": accuracy})
    assert reader.infos()[1].metrics == {"old": 0, "bleu": 2, "accuracy": 11}
    files = os.listdir(tmp_path / "1")
    reader.add_metrics(1, {"accuracy": 11})  # as each further process of an evaluator does
    assert os.listdir(tmp_path / "1") == files


def test_a_step_that_was_evaluated_is_progress_for_the_launcher(tmp_path, monkeypatch):
    with manager(tmp_path) as job:
        save(job, 1, 2)
    monkeypatch.setattr(launcher, "_send", (reports := Reports()).take)
    steps = checkpointing.follow(tmp_path, TEMPLATE, every=True)
    assert (next(steps).step, reports.saved) == (1, {})  # or one that always fails at it would never end
    assert (next(steps).step, list(reports.saved.values())) == (2, [1])
