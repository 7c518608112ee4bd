"""`save-now` and `stop`, against a library user's loop on a thread and against the real trainer."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import signal
import threading
import time

import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.run import lease, steering
from tests.ckpt.tool import ckpt, ckpt_json, refusal, save
from tests.support import states
from tests.support.processes import Job
from tests.support.training import Run


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(lease, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(steering, "_POLL_SECONDS", 0.01)


@contextlib.contextmanager
def looping(folder, state=lambda step: {"w": np.full(4, step)}):
    """Yields the future of (the last step, `stop_requested`). No period and no signal causes a save."""
    over = threading.Event()
    options = {"checkpoint_period": 0, "save_checkpoint_on_start": False, "enable_autocheckpoint": False}
    manager = states.manager(folder, **options)

    def loop():
        with manager:
            for step in itertools.count((manager.latest_step() or 0) + 1):
                manager.save(step, state(step))
                if manager.reached_preemption(step) or over.wait(0.005):
                    return step, manager.stop_requested

    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            yield pool.submit(loop)
        finally:
            over.set()


def steps_of(folder):
    return [step["step"] for step in ckpt_json("ls", folder)["steps"]]


def steer(folder):
    with looping(folder) as job:
        first, second = (ckpt_json("save-now", folder)["step"] for _ in range(2))
        assert steps_of(folder) == [first, second]
        last = ckpt_json("stop", folder)["step"]
        assert ckpt_json("rewind", folder, last)["continues_from"] == last  # which a live lease would refuse
        assert job.result() == (last, True)
    assert steps_of(folder) == [first, second, last]
    assert checkpointing.load(f"{folder}/{second}")["w"][0] == second


def test_a_library_users_manager_saves_and_stops_on_request(tmp_path, quickly):
    steer(tmp_path)


@pytest.mark.slow
def test_requests_travel_through_a_bucket(any_bucket, monkeypatch):
    monkeypatch.setattr(lease, "REFRESH_SECONDS", 0.5)
    steer(any_bucket)


@pytest.mark.parametrize("command", ["save-now", "stop"])
def test_with_no_job_they_say_so_and_leave_nothing(tmp_path, command, quickly):
    assert "No job is running" in refusal(command, tmp_path)
    before = states.contents(save(tmp_path, {7: {"w": 1}}))
    assert re.search("No job is running .* newest step is 7", refusal(command, tmp_path))

    record = max((tmp_path / lease.FOLDER).iterdir())  # as a kill leaves it
    record.write_text(json.dumps(json.loads(record.read_text()) | {"ended": False, "refreshed": 0}))
    assert "No job is running" in refusal(command, tmp_path)
    assert states.contents(tmp_path).keys() == before.keys()


def test_a_job_whose_clock_is_far_behind_is_found(tmp_path, quickly, monkeypatch):
    monkeypatch.setattr(lease.Record, "is_alive", False)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 600)
    with looping(tmp_path):
        # The command's patience with a silent record is two of these; the job keeps its quick pace.
        monkeypatch.setattr(steering, "lease", type("Patient", (), vars(lease) | {"REFRESH_SECONDS": 300}))
        assert [ckpt_json("save-now", tmp_path)["step"]] == steps_of(tmp_path)


def test_a_request_that_its_launch_never_saw_does_not_reach_the_next(tmp_path, quickly, monkeypatch):
    monkeypatch.setattr(lease, "REFRESH_SECONDS", 600)
    with states.manager(tmp_path):
        result = ckpt("stop", tmp_path, "--timeout", "0.05")
    assert (result.returncode, "has not picked up the request" in result.stderr) == (1, True)
    [note] = (tmp_path / lease.FOLDER).glob("*.stop.*")

    monkeypatch.setattr(lease, "REFRESH_SECONDS", 0.05)
    with looping(tmp_path) as job:
        assert not note.exists()
        note.touch()  # as if it had been written just after the new launch had tidied up
        for _ in range(2):
            ckpt_json("save-now", tmp_path)
    assert job.result()[1] is False


def test_a_program_that_never_asks_is_ended_after_the_save(tmp_path, quickly):
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        states.manager(tmp_path, checkpoint_period=0) as job,
    ):
        asked = pool.submit(ckpt_json, "stop", tmp_path)
        with pytest.raises(SystemExit, match=r"^0$"):  # noqa: PT012
            for step in itertools.takewhile(lambda _: not asked.done(), itertools.count(1)):
                job.save(step, {"w": step})
    assert [asked.result()["step"]] == steps_of(tmp_path)


def test_a_save_that_fails_is_reported_with_its_cause(tmp_path, quickly):
    def unreadable():
        raise OSError("the tape has snapped")

    with looping(tmp_path, state=lambda _: {"w": checkpointing.Deferred((1,), np.float32, unreadable)}):
        result = ckpt("save-now", tmp_path)
    assert (result.returncode, "the tape has snapped" in result.stderr) == (1, True), result.stderr


def test_a_job_that_ends_first_is_not_waited_for(tmp_path, quickly, monkeypatch):
    manager, sleep = states.manager(tmp_path), time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: manager.close() or sleep(seconds))
    result = ckpt("save-now", tmp_path)
    assert (result.returncode, "has ended before" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_launched_trainer_saves_on_sigusr1_and_on_request_and_stays_stopped(tmp_path):
    run = Run(tmp_path, steps=10**6, checkpoint_period=0, save_checkpoint_on_start=False, hardware="cpu")
    launcher = ["-m", "MaxText.launch", "--processes=2", "--max-restarts=3", "--", *run.arguments()]
    with Job(launcher, env=run.env) as job:
        job.wait_for(r"step +1\b")
        os.kill(int(job.wait_for(r"process 1: pid (\d+)")[1]), signal.SIGUSR1)
        signalled = int(job.wait_for(r"Saved step (\d+)")[1])
        asked, last = (ckpt_json(command, tmp_path)["step"] for command in ("save-now", "stop"))
        (result,) = job.wait()
        assert (result.returncode, job.transcript().count("process 0: pid")) == (0, 1), job.transcript()
    assert run.steps() == [signalled, asked, last]
    assert [step for step, _, _ in run.history()] == list(range(last + 1))


def test_a_stop_outlasts_a_rollback(tmp_path, quickly):
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        states.manager(tmp_path, checkpoint_period=0) as job,
    ):
        job.save(0, {"w": 0})
        asked = pool.submit(steering.ask, job.directory, "stop", 60)
        for step in itertools.count(1):
            if job.should_save(step):  # the step that takes the request turns out to be a spike
                break
            time.sleep(0.005)
        job.rewind(0)
        job.restore()
        assert job.save(1, {"w": 1})
        assert (job.reached_preemption(1), job.stop_requested) == (True, True)
    assert asked.result() == 1
