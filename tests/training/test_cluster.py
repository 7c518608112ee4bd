"""The trainer on several real processes."""

import re
import shutil
import signal

import pytest

from MaxText.runtime.storage import locate
from tests.ckpt.tool import ckpt_json
from tests.support.bucket import free_port
from tests.support.training import Run, assert_close

pytestmark = pytest.mark.slow

SLICES = {"processes": 4, "num_slices": 2}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("reference"))
    run.train(**SLICES)
    return run


def test_two_slices_resume_exactly_in_every_mode_and_then_on_two_processes_and_on_one(reference, tmp_path):
    run = Run(tmp_path, async_checkpointing=False)
    shutil.copytree(f"{reference.checkpoints}/0", f"{run.checkpoints}/0")
    for mode, steps in [("direct", 3), ("single_slice", 6), ("striped", 9)]:
        run.train(**SLICES, checkpoint_restore_mode=mode, steps=steps)
    assert (run.history(), run.bits()) == (reference.history()[1:9], reference.bits(8))
    run.train(processes=2, steps=11, checkpoint_restore_mode="striped")
    run.train(processes=1, checkpoint_restore_mode="single_slice")
    assert_close(run.history(), reference.history()[1:])


def test_eight_rows_go_from_four_devices_to_three_and_to_five(tmp_path):
    """On five devices, the last process holds nothing but padding."""
    flags = {"global_batch_size": None, "per_device_batch_size": 2, "base_emb_dim": 16, "eval_interval": 2}
    flags |= {"grain_eval_files": "builtin:pydoc_eval", "eval_steps": 1}
    whole, run = Run(tmp_path / "whole", **flags), Run(tmp_path / "moved", **flags)
    whole.train(devices=4, steps=9, checkpoint_period=2)
    shutil.copytree(f"{whole.checkpoints}/2", f"{run.checkpoints}/2")
    log = run.train(devices=3, steps=5)
    assert "the nearest mesh that does is used: data=3, fsdp=1, tensor=1" in log
    assert "1 more row(s) without weight" in log
    run.train(processes=5, steps=8)
    run.train(steps=9)
    assert_close(run.history(), whole.history()[3:])
    for key in ("learning/total_weights", "learning/grad_norm", "eval/avg_loss"):
        found, expected = ([x[key] for x in each.lines() if key in x] for each in (run, whole))
        assert found == pytest.approx(expected[-len(found) :], rel=1e-4)


def test_sigterm_to_one_saves_on_all_and_a_kill_with_a_lost_disk_loses_at_most_two_steps(reference, tmp_path):
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1}
    run = Run(
        tmp_path,
        steps=10**6,
        checkpoint_period=1000,
        local_checkpoint_directory=tmp_path / "local{process}",
        **tier,
    )
    with run.start(**SLICES) as job:
        job.wait_for("^step 2 ")
        job.signal(3, signal.SIGTERM)
        assert [result.returncode for result in job.wait()] == [75] * 4, job.transcript()
    stopped = run.history()[-1][0]
    assert run.steps() == [0, stopped]

    with run.start(**SLICES) as job:
        job.wait_for(f"^step {stopped + 8} ")
        job.signal(2, signal.SIGKILL)
        assert not {result.returncode for result in job.wait()} & {0, 2, 75}
    stopping, killed = ckpt_json("report", run.checkpoints)["launches"]
    assert (len(killed["hosts"]), killed["culprits"], stopping["culprits"]) == (4, {"2": "died"}, {})
    assert sum(times for times, _, _ in stopping["last_at_saves"].values()) == 2
    reached = run.history()[-1][0]
    shutil.rmtree(tmp_path / "local2")
    output = run.train(**SLICES, steps=max(12, reached + 2))
    assert reached - int(re.search(r"Resumed from step (\d+) in .*local0", output)[1]) <= 2
    assert run.history()[:12] == reference.history()


def test_a_launch_whose_process_0_never_comes_is_recorded_by_another(tmp_path):
    run = Run(tmp_path, jax_distributed_initialization_timeout=1)
    address = f"127.0.0.1:{free_port()}"
    run.train(
        status=1, env={"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
    )
    (launch,) = ckpt_json("report", run.checkpoints)["launches"]
    assert launch["cause"].startswith("failed while joining: Process 1 could not reach")
    assert ckpt_json("status", run.checkpoints, status=1)["failed_joins"] == 1


def test_one_hosts_error_ends_all_with_its_cause_and_status_even_inside_a_collective(tmp_path):
    (tmp_path / "tokens.jsonl").write_text('{"text": [1, 2, 3]}\n' * 2000 + '{"text": [1, 99999]}\n')
    run = Run(
        tmp_path,
        grain_train_files=tmp_path / "tokens.jsonl",
        tokenize_train_data=False,
        enable_data_shuffling=False,
        steps=1000,
    )
    with run.start(processes=2) as job:
        results = job.wait()
    assert [result.returncode for result in results] == [2, 2], results
    assert all("99999" in result.stderr and "Traceback" not in result.stderr for result in results)
    assert sum("Process" in result.stderr for result in results) == 1
    assert run.history()


def test_a_peer_that_freezes_ends_the_job(tmp_path):
    with Run(tmp_path, steps=10**6, jax_heartbeat_timeout_seconds=4).start(processes=2) as job:
        job.wait_for("^step 2 ")
        job.signal(1, signal.SIGSTOP)
        assert job.processes[0].wait(timeout=120) not in (0, 2, 75)
        assert "heartbeat" in job.stderr(0)


def test_a_restart_finds_its_programs_in_the_bucket_beside_the_checkpoints(bucket):
    run = Run(bucket, jax_cache_dir="{checkpoint_dir}/_jax_cache", max_num_checkpoints_to_keep=1)
    assert "cache" not in run.train(steps=2)
    output = run.train(steps=3, env={"JAX_LOG_COMPILES": "1"})
    assert re.search(r"cache hit for 'jit_\w*step", output)
    assert run.steps() == [2]


def test_everything_can_live_in_a_bucket(tmp_path, any_bucket):
    text = "".join(f"line {number} of the corpus\n" for number in range(300)).encode()
    (locate(any_bucket) / "data/text.txt").write_bytes(text)
    flags = {
        "grain_train_files": f"{any_bucket}/data/*.txt",
        "data_cache_dir": tmp_path,
        "max_num_checkpoints_to_keep": 2,
    }
    run = Run(f"{any_bucket}/run", enable_tensorboard=True, **flags)
    run.train(processes=2, steps=6)
    first = run.history()
    kept = locate(run.metrics_file).read_bytes().splitlines(keepends=True)[:-2]
    locate(run.metrics_file).write_bytes(b"".join(kept))  # as if the last upload had not happened
    run.train(processes=2, checkpoint_restore_mode="striped")
    assert run.steps() == [8, 11]
    assert [row[0] for row in run.history()] == list(range(12))
    assert run.history()[:6] == first
    assert len(locate(f"{run.checkpoints}_tensorboard").children()) == 2

    again = Run(tmp_path, load_full_state_path=f"{run.checkpoints}/8/items", **flags)
    again.train(processes=2)
    assert (again.history(), again.bits()) == (run.history()[9:], run.bits())
