"""The launcher, with real processes and signals, and trainers of a few lines."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.bucket import free_port
from tests.support.checkout import copy_checkout
from tests.support.processes import Job, environment

pytestmark = pytest.mark.slow

# Reports each signal, and leaves as a preempted trainer does once the test lets it.
COUNT_SIGNALS = """
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, f"got {signal.Signals(number).name}\\n".encode()))
print("ready")
wait_for_file("leave")
sys.exit(75)
"""


@pytest.fixture
def launch(tmp_path):
    def start(trainer, options="", overrides=(), env=None):
        if trainer is not None:
            copy_checkout(tmp_path, trainer)
        arguments = [*options.split(), "--", "quickstart.yml", "checkpoint_dir=saved", *overrides]
        return Job(["-m", "MaxText.launch", *arguments], env=env, cwd=tmp_path, timeout=120)

    return start


def finish(job):
    with job:
        return job.wait()[0]


def wait_until_ready(job, processes):
    for process in range(processes):
        job.wait_for(rf"^\[{process}\] ready")


def printed_by(process, text):
    return re.findall(rf"^\[{process}\] (.*)", text, re.MULTILINE)


def launches(result):
    return result.stdout.count("process 0: pid")


def test_each_process_gets_its_place_its_devices_and_a_label(launch):
    trainer = """
        names = ["JAX_NUM_PROCESSES", "JAX_NUM_CPU_DEVICES", "JAX_LOCAL_DEVICE_IDS"]
        print(*(os.environ[name] for name in names), os.environ["JAX_COORDINATOR_ADDRESS"])
        print(os.getpid(), end="", file=sys.stderr)
    """
    node = {"NNODES": "3", "NODE_RANK": "1", "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": "9"}
    result = finish(launch(trainer, "--processes 2 --devices-per-process 2", env=node))
    assert result.returncode == 0
    assert printed_by(2, result.stdout) == ["6 2 0,1 127.0.0.1:9"]
    assert printed_by(3, result.stdout) == ["6 2 2,3 127.0.0.1:9"]
    assert f"process 3: pid {printed_by(3, result.stderr)[0]}\n" in result.stdout


def test_a_single_child_gets_its_arguments_unchanged_and_no_jax_variables(launch):
    override = """run_name=a "b" 'c' $(d) é"""
    trainer = "print(json.dumps([sys.argv[1:], sorted(name for name in os.environ if 'JAX_' in name)]))"
    result = finish(launch(trainer, overrides=[override]))
    arguments, variables = json.loads(re.search(r"^\[\[.*", result.stdout, re.MULTILINE)[0])
    assert arguments == ["quickstart.yml", "checkpoint_dir=saved", override]
    assert variables == sorted(name for name in environment() if "JAX_" in name)


@pytest.mark.parametrize(
    ("options", "overrides", "env", "message"),
    [
        ("--processes 0", [], {}, "it must be at least 1"),
        ("--ray 3:2", [], {}, "1 <= MIN <= MAX"),
        ("--ray 2:3", [], {}, "its [ray] extra"),
        ("--devices-per-process 2", [], {}, "needs --processes"),
        ("--processes 2", [], {"NNODES": "2"}, "but no NODE_RANK"),
    ],
)
def test_a_mistake_starts_no_process(launch, options, overrides, env, message):
    result = finish(launch("", options, overrides, env))
    assert (result.returncode, launches(result)) == (2, 0)
    assert message in result.stderr


def test_the_launcher_does_not_import_jax():
    check = "import sys, MaxText.launch; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], env=environment()).returncode == 0


def test_sigterm_arrives_once_and_the_job_is_not_restarted(launch, tmp_path):
    with launch(COUNT_SIGNALS, "--processes 2 --max-restarts 5") as job:
        wait_until_ready(job, 2)
        os.killpg(job.processes[0].pid, signal.SIGTERM)
        for process in range(2):
            job.wait_for(rf"^\[{process}\] got SIGTERM")
        for number in (signal.SIGTERM, signal.SIGHUP):
            job.signal(0, number)
        time.sleep(0.5)  # For a repeat to arrive, if one were sent.
        (tmp_path / "leave").touch()
        (result,) = job.wait()
    assert (result.returncode, launches(result)) == (75, 1)
    assert printed_by(0, result.stdout) == printed_by(1, result.stdout) == ["ready", "got SIGTERM"]


def test_each_ctrl_c_arrives_once_and_the_second_ends_a_job_that_does_not_listen(launch):
    with launch(COUNT_SIGNALS, "--processes 1 --grace-seconds 2") as job:
        wait_until_ready(job, 1)
        os.killpg(job.processes[0].pid, signal.SIGINT)  # As a terminal does.
        job.wait_for("got SIGINT")
        os.killpg(job.processes[0].pid, signal.SIGINT)
        (result,) = job.wait()
    assert result.returncode == 137
    assert printed_by(0, result.stdout) == ["ready", "got SIGINT", "got SIGINT"]


def test_sigterm_before_the_trainer_can_handle_it_counts_as_a_preemption(launch):
    with launch("wait_for_file('never')") as job:
        job.wait_for("process 0: pid")
        job.signal(0, signal.SIGTERM)
        assert job.wait()[0].returncode == 75


def test_a_signal_during_the_pause_ends_the_launcher(launch):
    with launch("sys.exit(1)", "--max-restarts 1 --backoff-seconds 1000") as job:
        job.wait_for("restart 1 of 1 in 2000 s")
        job.signal(0, signal.SIGTERM)
        (result,) = job.wait()
    assert (result.returncode, launches(result)) == (75, 1)


def test_a_killed_launcher_leaves_neither_trainers_nor_their_workers(launch):
    trainer = "subprocess.Popen(['sleep', '1000']); print('ready'); wait_for_file('never')"
    with launch(trainer, "--processes 2") as job:
        wait_until_ready(job, 2)
        descendants = psutil.Process(job.processes[0].pid).children(recursive=True)
        assert [process.name() for process in descendants].count("sleep") == 2
        job.signal(0, signal.SIGKILL)
        _, left = psutil.wait_procs(descendants, timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_closed_log_does_not_stop_the_job(tmp_path):
    copy_checkout(tmp_path, "wait_for_file('go'); print('line\\n' * 100_000); sys.exit(75)")
    command = [sys.executable, "-m", "MaxText.launch", "--", "quickstart.yml"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as launcher:
        launcher.stdout.close()
        (tmp_path / "go").touch()
    assert launcher.returncode == 75


def test_the_survivors_of_a_dead_peer_are_ended(launch):
    trainer = "wait_for_file('never') if process == 0 else os.kill(os.getpid(), signal.SIGSEGV)"
    result = finish(launch(trainer, "--processes 2 --grace-seconds 0"))
    assert result.returncode == 139
    assert "Process 1 ended with status 139" in result.stderr
    assert "Process 0 did not end by itself" in result.stderr


def test_a_preempted_job_may_finish_its_save_after_the_first_process_has_left(launch):
    trainer = "time.sleep(0 if process else 1); print('saved'); sys.exit(75)"
    result = finish(launch(trainer, "--processes 2 --grace-seconds 0"))
    assert (result.returncode, printed_by(0, result.stdout)) == (75, ["saved"])


@pytest.mark.parametrize(
    ("trainer", "status", "count", "reason"),
    [
        ("note_saved(launch); sys.exit([75, 1, 134, 75, 0][launch])", 0, 5, ""),
        ("note_saved(launch); sys.exit(75)", 75, 6, "all 5 restarts are used up"),
        ("note_saved(0); sys.exit(1)", 1, 4, "3 launches in a row saved no new step"),
        ("note_saved(launch); sys.exit(2)", 2, 1, "something has to be changed"),
    ],
)
def test_a_job_is_restarted_for_as_long_as_that_helps(launch, trainer, status, count, reason):
    result = finish(launch(trainer, "--max-restarts 5 --backoff-seconds 0"))
    assert (result.returncode, launches(result)) == (status, count)
    assert reason in result.stderr


def test_a_restart_is_not_confused_by_the_processes_killed_before_it(launch):
    trainer = """
        if launch == 0 and process == 0:
            open("started", "w").close()
            wait_for_file("never")
        wait_for_file("started")
        sys.exit(0 if launch else 1)
    """
    result = finish(launch(trainer, "--processes 2 --max-restarts 1 --backoff-seconds 0 --grace-seconds 0"))
    assert (result.returncode, launches(result)) == (0, 2)


def test_two_nodes_find_each_other_again_after_one_was_killed(launch):
    """Node 1 is back while the old coordinator still waits for its heartbeat."""
    trainer = """
        import jax
        from .runtime.job.distributed import initialize_distributed
        initialize_distributed(timeout_seconds=60)
        print("joined", jax.process_count())
        if not launch:
            wait_for_file("never") if process == 0 else os.kill(os.getpid(), signal.SIGKILL)
    """
    options = "--processes 1 --max-restarts 2 --backoff-seconds 0"
    job = {"NNODES": "2", "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": str(free_port())}
    with (
        launch(trainer, options, env=job | {"NODE_RANK": "0"}) as first,
        launch(None, options, env=job | {"NODE_RANK": "1"}) as second,
    ):
        results = first.wait() + second.wait()
    assert [result.returncode for result in results] == [0, 0]
    assert [result.stdout.count("joined 2") for result in results] == [2, 2]


def test_the_config_can_be_printed_and_then_nothing_is_started(launch, tmp_path):
    copy_checkout(tmp_path)
    result = finish(launch(None, "--print-config", ["steps=7"]))
    assert (result.returncode, launches(result)) == (0, 0)
    assert "\nsteps: 7 " in result.stdout


def test_only_a_launch_that_saved_nothing_is_followed_by_a_pause(launch):
    trainer = "launch or note_saved(0); sys.exit(1)"
    with launch(trainer, "--max-restarts 2 --backoff-seconds 1000") as job:
        job.wait_for("restart 2 of 2 in 2000 s")
        assert "restart 1 of 2 in 0 s" in job.stdout()


STANDING_BY = """
from .runtime.job import launcher
bridge = sys.modules.get("jax._src.xla_bridge")
print("ready", launch, "imported" if bridge else "cold", bool(bridge and bridge.backends_are_initialized()))
launcher.note_running()
wait_for_file(f"fail{launch}")
sys.exit(1)
"""


def standby_of(job):
    """Waits until there is one, and it has begun its imports."""
    trainer = int(re.findall(r"process 0: pid (\d+)", job.stdout())[-1])
    for _ in range(1200):
        for child in psutil.Process(job.processes[0].pid).children():
            if child.pid != trainer and any("jaxlib" in mapped.path for mapped in child.memory_maps()):
                return child
        time.sleep(0.1)
    raise AssertionError(job.transcript())


def test_a_standby_takes_over_with_no_device_touched_and_ends_with_its_launcher(launch, tmp_path):
    with launch(STANDING_BY, "--max-restarts 5 --backoff-seconds 0") as job:
        job.wait_for("ready 0 cold")
        first = standby_of(job)
        (tmp_path / "fail0").touch()
        job.wait_for("ready 1 imported False")
        assert f"process 0: pid {first.pid}\n" in job.stdout()
        (second := standby_of(job)).kill()
        second.wait(60)
        (tmp_path / "fail1").touch()
        job.wait_for("ready 2 cold")
        third = standby_of(job)
        job.signal(0, signal.SIGKILL)
        _, left = psutil.wait_procs([third], timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("options", ["", "--max-restarts 5 --no-standby"])
def test_no_standby_is_kept_where_none_is_wanted(launch, options):
    with launch(STANDING_BY, options) as job:
        job.wait_for("ready 0")
        time.sleep(0.5)
        assert len(psutil.Process(job.processes[0].pid).children()) == 2  # the trainer and its guard
