import os
import signal
import sys

import pytest

from tests.support.scripts import (
    AWKWARD,
    PRINT_RUN_NAME,
    RESUMED,
    assert_resumed_without_a_gap,
    run_names,
    wait_for_text,
)

pytestmark = pytest.mark.slow

XPK = ["tpu/launch_xpk.sh", "--cluster=c", "--workload=w", "--tpu-type=v5litepod-4", "--image=i"]


def gcloud(cluster, action, *arguments, target="--tpu=pod"):
    return cluster.run(
        "tpu/launch_gcloud.sh", action, target, "--zone=z", f"--python={sys.executable}", *arguments
    )


def test_a_multislice_job_restarts_together_after_a_preemption_and_stops_when_told(cluster):
    target = "--queued-resource=slices"
    run = [*cluster.tiny_run("tpu/multislice.yml"), "num_slices=2"]
    logs = [cluster.folder / f"worker-{index}/maxtext-job/log" for index in range(2)]
    assert gcloud(cluster, "start", *run, target=target).returncode == 0
    wait_for_text(logs[0], r"\nstep +2\b")

    second_start = gcloud(cluster, "start", *run, target=target)
    assert second_start.returncode == 2
    assert "A job is running" in second_start.stderr

    os.kill(int(wait_for_text(logs[1], r"process 0: pid (\d+)")[1]), signal.SIGTERM)
    wait_for_text(logs[0], RESUMED)
    assert gcloud(cluster, "stop", target=target).stdout == "The job ended with status 75.\n" * 2
    assert [log.read_text().count("Status 75; restart") for log in logs] == [1, 1]
    assert_resumed_without_a_gap(cluster, logs[0].read_text())
    assert (cluster.folder / f"run/checkpoints/{cluster.trained_steps()[-1]}").is_dir()


def test_awkward_values_reach_every_worker_of_a_pod_and_logs_follows_to_the_end(cluster):
    cluster.use_trainer("time.sleep(1)" + PRINT_RUN_NAME)
    assert gcloud(
        cluster, "start", "quickstart.yml", "checkpoint_dir=/unused", AWKWARD, "--max-restarts=0"
    ).stdout
    assert run_names(gcloud(cluster, "logs").stdout) == [AWKWARD] * 2
    assert not list(cluster.folder.rglob("hacked"))


def test_the_acceptance_test_starts_on_every_worker_with_its_overrides(cluster):
    cluster.use_trainer("print('arguments', sys.argv[1:], flush=True); sys.exit(2)")
    override = "grain_eval_files=a b $(touch hacked)"
    result = gcloud(cluster, "test", f"--output={cluster.folder}/out", override)
    assert result.returncode != 0
    assert result.stdout.count(repr(override)) == result.stdout.count("'hardware=tpu'") == 2
    assert not list(cluster.folder.rglob("hacked"))


def test_a_config_outside_the_checkout_arrives_with_its_bases_and_variables(cluster):
    cluster.use_trainer(
        """
        from . import pyconfig
        config = pyconfig.initialize(sys.argv[1:])
        print("settings", config.run_name, config.steps, config.base_emb_dim, config.learning_rate)
        """
    )
    (cluster.folder / "team.yml").write_text("base_config: tpu/one_slice.yml\nrun_name: 007\n")
    (cluster.folder / "mine.yml").write_text("base_config: team.yml\nbase_output_directory: /unused\n")
    cluster.env["M_STEPS"] = "12"
    result = cluster.run(*XPK, "--max-restarts=0", "mine.yml", "learning_rate=1e-2")
    assert "settings 007 12 576 0.01\n" in result.stdout


def test_an_evicted_pod_saves_and_its_replacement_resumes(cluster):
    def evict():
        os.kill(int((cluster.folder / "pod-0.pid").read_text()), signal.SIGTERM)

    with cluster.start(*XPK, "--max-restarts=1", *cluster.tiny_run("tpu/one_slice.yml")) as job:
        job.wait_for(r"^step +2\b")
        evict()
        job.wait_for(RESUMED)
        evict()
        (result,) = job.wait()
    assert result.returncode == 75
    assert_resumed_without_a_gap(cluster, result.stdout)


def test_pods_whose_launchers_give_up_as_after_a_time_out_while_joining_are_replaced(cluster):
    cluster.use_trainer("sys.exit(1 if launch < 2 else 0)")
    result = cluster.run(*XPK, "--max-restarts=1", "quickstart.yml", f"checkpoint_dir={cluster.folder}/c")
    assert (result.returncode, result.stdout.count("The JobSet restarts.")) == (0, 1)


def test_awkward_values_reach_every_pod_and_status_2_fails_the_workload(cluster):
    cluster.use_trainer(
        PRINT_RUN_NAME + "open(f'up-{process}', 'w'); wait_for_file(f'up-{1 - process}'); sys.exit(2)"
    )
    result = cluster.run(
        *XPK, "--num-slices=2", "quickstart.yml", f"checkpoint_dir={cluster.folder}/c", AWKWARD
    )
    assert result.returncode == 2
    assert run_names(result.stdout) == [AWKWARD] * 2
    assert not list(cluster.folder.rglob("hacked"))
