"""A real job on two launchers, which nobody helps."""

import json
import os
import pathlib
import re
import signal
import time

import pytest

from tests.support.bucket import free_port
from tests.support.processes import TIMESTAMP, Job
from tests.support.training import Run

pytestmark = pytest.mark.slow


def test_two_nodes_come_back_from_either_death_with_no_heartbeat_and_with_their_programs(tmp_path):
    run = Run(tmp_path, steps=10**6, jax_heartbeat_timeout_seconds=1000, jax_cache_dir=tmp_path / "programs")
    command = ["-m", "MaxText.launch", "--processes=1", "--max-restarts=2", "--backoff-seconds=1000"]
    command += ["--grace-seconds=1000", "--", *run.arguments()]
    env = run.env | {"NNODES": "2", "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_LOG_COMPILES": "1"}
    env["JAX_COORDINATOR_PORT"] = str(free_port())
    with (
        Job(command, env=env | {"NODE_RANK": "0"}) as first,
        Job(command, env=env | {"NODE_RANK": "1"}) as second,
    ):
        for launch, victim in enumerate([second, first, None]):
            first.wait_for(rf"(?s)\A(?>.*?process 0: pid){{{launch + 1}}}.*Saved step")
            if victim:
                time.sleep(0.1)
                os.kill(int(re.findall(r"pid (\d+)", victim.stdout())[-1]), signal.SIGKILL)
        first.signal(0, signal.SIGTERM)
        results = first.wait() + second.wait()
    assert [result.returncode for result in results] == [75, 75]
    assert "Process 1 has died" in results[0].stderr
    assert [len(re.findall(r"cache hit for 'jit_train_step", x.stderr)) for x in results] == [2, 2]
    assert "differs" not in results[0].stderr
    assert [step for step, _, _ in run.history()] == list(range(run.steps()[-1] + 1))


def test_a_rollback_on_two_processes_and_a_resume_on_one_skip_the_same_batches(tmp_path):
    documents = [
        [number % 7 + 1] * 17 if number // 24 != 30 else [*range(100, 117)] for number in range(2000)
    ]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
    flags = {"tokenize_train_data": False, "enable_data_shuffling": False, "packing": False}
    run = Run(tmp_path, grain_train_files=tmp_path / "corpus.jsonl", max_rollbacks=1, steps=40, **flags)
    with run.start(processes=2) as job:
        assert [result.returncode for result in job.wait()] == [0, 0], job.transcript()
        assert "Step 30 is a spike" in job.stderr()
        assert all(TIMESTAMP.search(x) for x in job.timed_stdout().splitlines() if not x.startswith("[Gloo"))
    (evidence,) = pathlib.Path(run.checkpoints).glob("_launches/rollbacks/*")
    assert len(json.loads(evidence.read_text())["steps"][-1]["documents"]) == 24
    first = run.history()
    for step in run.steps():
        if step > 20:
            os.rename(f"{run.checkpoints}/{step}", tmp_path / str(step))
    assert "spike" not in run.train()
    assert [row[:2] for row in run.history()] == [row[:2] for row in first]
