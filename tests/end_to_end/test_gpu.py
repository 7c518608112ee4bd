import json
import signal
import sys
import types
from unittest import mock

import pytest

from end_to_end.gpu.checks import workers
from tests.support.scripts import AWKWARD, PRINT_RUN_NAME, RESUMED, assert_resumed_without_a_gap, run_names

pytestmark = pytest.mark.slow

SLURM = ["gpu/launch_slurm.sh", "--time=60"]
TIME_IS_NEARLY_UP, SCANCEL = signal.SIGUSR1, signal.SIGUSR2


def test_a_slurm_job_saves_before_its_time_limit_requeues_on_fewer_nodes_and_stays_cancelled(cluster):
    run, free = cluster.tiny_run("gpu/several_nodes.yml"), cluster.folder / "free_nodes"
    free.write_text("2")
    with cluster.start(*SLURM, "--nodes=1-3", "--gpus-per-node=1", *run) as job:
        job.wait_for(r"^\[0\] step +2\b")
        free.write_text("1")
        job.signal(0, TIME_IS_NEARLY_UP)
        job.wait_for(RESUMED)
        job.signal(0, SCANCEL)
        (result,) = job.wait()
    assert result.returncode == 75
    assert result.stdout.count("Requeuing job 7.") == 1
    assert [result.stdout.count(f"process {index}: pid") for index in range(3)] == [2, 1, 0]
    assert_resumed_without_a_gap(cluster, result.stdout)


def test_awkward_values_reach_a_process_for_each_gpu_of_each_node(cluster):
    cluster.use_trainer(PRINT_RUN_NAME + "print('on GPU', os.environ['JAX_LOCAL_DEVICE_IDS'])")
    result = cluster.run(*SLURM, "--nodes=2", "--gpus-per-node=2", "quickstart.yml", AWKWARD)
    assert run_names(result.stdout) == [AWKWARD] * 4
    places = sorted(line for line in result.stdout.splitlines() if "on GPU" in line)
    assert places == ["[0] on GPU 0", "[1] on GPU 1", "[2] on GPU 0", "[3] on GPU 1"]
    assert not list(cluster.folder.rglob("hacked"))


def test_status_2_is_neither_restarted_nor_requeued(cluster):
    cluster.use_trainer("print('launch', launch); sys.exit(2)")
    result = cluster.run(*SLURM, "--gpus-per-node=1", "quickstart.yml")
    assert (result.returncode, result.stdout.count("] launch")) == (2, 1)


def test_requeues_come_to_an_end(cluster):
    cluster.use_trainer("print('launch', launch); sys.exit(75)")
    result = cluster.run(
        *SLURM, "--gpus-per-node=1", "--max-restarts=0", "--max-requeues=2", "quickstart.yml"
    )
    assert (result.returncode, result.stdout.count("] launch")) == (75, 3)
    assert "all 2 requeues are used up" in result.stderr


def test_a_node_on_its_own_uses_the_visible_gpus(cluster):
    cluster.use_trainer("print('one of', os.environ['JAX_NUM_PROCESSES'])")
    cluster.env["CUDA_VISIBLE_DEVICES"] = "2,5,7"
    result = cluster.run("gpu/launch_node.sh", "quickstart.yml")
    assert (result.returncode, result.stdout.count("one of 3")) == (0, 3)


@pytest.mark.timeout(0)  # `Cluster.run` bounds silence instead
def test_the_gpu_check_passes_in_its_small_form_and_writes_its_figures(cluster):
    result = cluster.run("gpu/check.sh", "--size=small", "--seconds=3600", f"--folder={cluster.folder}")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((cluster.folder / "gpu_check.json").read_text())
    order = ["snapshot", "orbax", "disk", "ours", "copy", "leaves", "resume", "attention"]
    assert [name for name, part in report["parts"].items() if part["passed"]] == order
    assert report["parts"]["orbax"]["restore"]["seconds"] > 0
    assert len(report["aims"]) == 4
    assert not list(cluster.folder.glob("maxtext-check-*"))


def test_a_worker_is_ended_at_the_deadline_and_its_lines_so_far_count(tmp_path, monkeypatch):
    now, lines, timers = [0], [], []
    monkeypatch.setattr(workers, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(
        workers.threading, "Timer", lambda seconds, kill: timers.append((seconds, kill)) or mock.Mock()
    )

    def time_passes(line):
        lines.append(line)
        now[0], kill = timers[0]
        kill()

    command = [sys.executable, "-uc", "import time; print('a figure'); time.sleep(600)"]
    for _ in range(2):  # the second is not even started
        with pytest.raises(workers.Failure, match="time is up"):
            workers.run(command, workers.Setting(tmp_path, "small", deadline=280), None, time_passes)
    assert lines == ["a figure\n"]
