"""Loops that hang, and loops that are only slow."""

import signal
import textwrap
import time

import pytest

from MaxText import checkpointing
from MaxText.runtime.job import watchdog
from tests.support.processes import Job, run_job

PREAMBLE = """
import os, sys, time
import jax, numpy as np
from jax.experimental import multihost_utils
from MaxText.checkpointing import *
initialize_distributed(heartbeat_timeout_seconds=1000)
folder, me = sys.argv[1], jax.process_index()

def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
"""


def program(text, folder):
    return ["-c", PREAMBLE + textwrap.dedent(text), folder]


def test_the_default_limit_follows_the_slowest_work_and_is_generous_with_new_kinds(monkeypatch):
    now = [0]
    monkeypatch.setattr(watchdog.clock, "now", lambda: now[0])
    limits = []
    with checkpointing.Watchdog(0) as dog:
        for what, seconds in [
            ("step 0", 1),
            ("step 1", 50),
            ("step 2", 1),
            ("evaluating", 90),
            ("step 3", 1),
        ]:
            dog.begin(what)
            limits.append(dog._limit(dog._task))
            now[0] += seconds
    assert limits == [1800, 120, 500, 1800, 900]


@pytest.mark.parametrize("seconds", [-1, float("nan")])
def test_a_limit_that_makes_no_sense_is_refused(seconds):
    with pytest.raises(checkpointing.UsageError, match="timeout_seconds must be"):
        checkpointing.Watchdog(seconds)


@pytest.mark.slow
def test_slow_work_with_an_excuse_goes_on_and_a_step_that_is_stuck_inside_xla_does_not(tmp_path):
    loop = """
        slow = {"w": Deferred((3,), np.float64, lambda: time.sleep(3) or np.ones(3))}
        with Watchdog(2) as dog, CheckpointManager(folder) as manager:
            work(3)
            dog.begin("compiling")
            endless = jax.jit(lambda x: work(3) or jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
            endless(0.0)
            dog.begin("saving")
            manager.save(0, slow)
            manager.wait_until_finished()
            dog.begin("a long one", seconds=60)
            time.sleep(3)
            dog.begin("step 1")
            endless(1.0).block_until_ready()
    """
    (result,) = run_job(program(loop, tmp_path), timeout=120)
    assert result.returncode == 1
    assert "Process 0 made no progress in step 1" in result.stderr
    assert all(text in result.stderr for text in ("MainThread", "watchdog", 'File "<string>"'))
    assert checkpointing.load(tmp_path)["w"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_start_up_that_only_waits_is_ended(tmp_path):
    (result,) = run_job(program("with Watchdog(1): time.sleep(1000)", tmp_path), timeout=120)
    assert (result.returncode, "made no progress in the start-up" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_suspension_in_a_save_is_no_hang_and_native_code_that_keeps_pythons_lock_is(tmp_path):
    loop = """
        import ctypes
        from MaxText.runtime.job import watchdog
        watchdog._LAST_RESORT_SECONDS = 1
        def slow():
            print("saving")
            while not os.path.exists(f"{folder}/go"):
                time.sleep(0.01)
            time.sleep(0.3)
            return np.ones(3)
        manager = CheckpointManager(f"{folder}/run", Options(checkpoint_timeout_seconds=4))
        with Watchdog(3) as dog, manager:
            dog.begin("a save")
            time.sleep(1)
            manager.save(0, {"w": Deferred((3,), np.float64, slow)})
            manager.wait_until_finished()
            ctypes.PyDLL(None).sleep(1000)
    """
    with Job(program(loop, tmp_path), timeout=120) as job:
        job.wait_for("saving")
        job.signal(0, signal.SIGSTOP)
        time.sleep(5)
        (tmp_path / "go").touch()
        job.signal(0, signal.SIGCONT)
        (result,) = job.wait()
    assert checkpointing.load(tmp_path / "run")["w"].tolist() == [1, 1, 1]
    assert result.returncode == -signal.SIGKILL
    assert "Native code hangs" in result.stderr
    assert 'File "<string>"' in result.stderr


@pytest.mark.slow
def test_all_name_the_late_process_and_nobody_gives_up_on_one_that_compiles(tmp_path):
    loop = """
        multihost_utils.sync_global_devices("ready")
        with Watchdog(3) as dog:
            for step in range(3):
                dog.begin(f"batch {step}")
                if (me, step) == (1, 1):
                    jax.jit(lambda: work(5))()
                if (me, step) == (1, 2):
                    time.sleep(1000)
                dog.begin(f"step {step}")
                multihost_utils.sync_global_devices("step")
    """
    for process, result in enumerate(run_job(program(loop, tmp_path), processes=2, timeout=120)):
        assert result.returncode == 1
        assert "Process 1 made no progress in batch 2" in result.stderr
        assert "Waiting further on: process 0" in result.stderr
        assert f"The threads of process {process}" in result.stderr


@pytest.mark.slow
def test_a_death_ends_the_others_with_no_heartbeat_but_a_commit_that_can_finish_does(tmp_path):
    loop = """
        from MaxText.checkpointing.directory.commit import ByRename
        commit = ByRename.commit
        def late(*arguments):
            print("committing")
            while not os.path.exists(f"{folder}/go"):
                time.sleep(0.01)
            return commit(*arguments)
        with FailureWatch(), CheckpointManager(f"{folder}/run") as manager:
            ByRename.commit = late
            manager.save(0, {"w": np.ones(3)})
            time.sleep(1000)
    """
    with Job(program(loop, tmp_path), processes=3, timeout=120) as job:
        job.wait_for("committing")
        job.signal(2, signal.SIGKILL)
        job.wait_for("Process 2 has died")
        time.sleep(3)  # longer than a clean-up may take
        (tmp_path / "go").touch()
        results = job.wait()
    assert [result.returncode for result in results] == [1, 1, -signal.SIGKILL]
    assert "Process 2 has died" in results[1].stderr
    assert checkpointing.load(tmp_path / "run")["w"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_save_that_needs_a_dead_process_is_not_waited_for(tmp_path):
    loop = """
        def load():
            print("writing")
            time.sleep(1000)
        with FailureWatch(), CheckpointManager(folder, Options(checkpoint_timeout_seconds=1000)) as manager:
            manager.save(0, {name: Deferred((3,), np.float64, load) for name in "ab"})
            time.sleep(1000)
    """
    with Job(program(loop, tmp_path), processes=2, timeout=120) as job:
        job.wait_for("writing")
        job.signal(1, signal.SIGKILL)
        assert job.wait()[0].returncode == 1
    assert not (tmp_path / "0").exists()


@pytest.mark.slow
def test_a_program_may_clear_jaxs_listeners_as_tunix_does():
    program = "with Watchdog():\n    time.sleep(1)\n    jax.monitoring.clear_event_listeners()"
    (result,) = run_job(["-c", f"import jax, time\nfrom MaxText.checkpointing import Watchdog\n{program}"])
    assert (result.returncode, result.stderr) == (0, "")
