import io
import json
import shutil
import socket
import subprocess
import sys

import jax
import pytest

from MaxText.runtime.errors import CheckpointError, UsageError
from MaxText.runtime.job.distributed import expected_process_count, initialize_distributed
from tests.support.bucket import free_port
from tests.support.processes import environment, run_job

JOIN = """
import json, os, signal, sys
import jax, psutil
from MaxText.runtime.job.distributed import initialize_distributed
from MaxText.runtime.errors import CheckpointError

signalled = []
signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
if os.environ.get("JOIN_FIRST"):
    jax.distributed.initialize(num_processes=2, process_id=1, cluster_detection_method="deactivate")
for attempt in range(2):
    try:
        initialize_distributed(timeout_seconds=float(sys.argv[1]))
    except CheckpointError as error:
        print(error)
        if attempt:
            sys.exit(error.exit_status)
listening = [socket.laddr.ip for socket in psutil.Process().net_connections() if socket.status == "LISTEN"]
signal.raise_signal(signal.SIGTERM)
facts = {"process": jax.process_index(), "devices": jax.device_count()}
print(json.dumps(facts | {"listening": listening, "signalled": bool(signalled)}))
"""


def describe_job(monkeypatch, port):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"127.0.0.1:{port}")
    monkeypatch.setenv("JAX_NUM_PROCESSES", "3")
    monkeypatch.setenv("JAX_PROCESS_ID", "0")


@pytest.fixture(scope="module")
def joined():
    """Process 1 has called JAX's own initialize first, and both call ours twice."""
    results = run_job(["-c", JOIN, 120], 2, devices=3, env=lambda process: {"JOIN_FIRST": "y" * process})
    assert [result.returncode for result in results] == [0, 0], results
    return [json.loads(result.stdout.splitlines()[-1]) for result in results]


@pytest.mark.slow
def test_processes_join_once_however_often_they_are_asked_to(joined):
    assert [(facts["process"], facts["devices"]) for facts in joined] == [(0, 6), (1, 6)]


@pytest.mark.slow
def test_a_loopback_coordinator_listens_only_on_loopback(joined):
    assert {address.removeprefix("::ffff:") for address in joined[0]["listening"]} == {"127.0.0.1"}


@pytest.mark.slow
def test_joining_leaves_the_programs_own_sigterm_handler_in_place(joined):
    assert joined[0]["signalled"]


def test_a_single_process_opens_no_socket(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    initialize_distributed("cpu")
    assert expected_process_count() == 1


@pytest.mark.slow
def test_an_unreachable_coordinator_is_an_error_and_not_an_abort():
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
    (result,) = run_job(["-c", JOIN, 0.5], env=env)
    first, second = result.stdout.splitlines()
    assert result.returncode == 1
    assert (
        f"Process 1 could not reach the coordinator at {address} within 0.5 s (Connection refused)" in first
    )
    assert "has failed once" in second


@pytest.mark.slow
def test_a_coordinator_whose_peers_never_come_says_so():
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "0"}
    (result,) = run_job(["-c", JOIN, 3], env=env)
    assert result.returncode == 1
    assert f"Not all 2 processes (the count is from JAX_NUM_PROCESSES) joined at {address}" in result.stdout


@pytest.mark.parametrize(
    ("host", "given", "used"), [("127.0.0.1", None, 20), ("head", None, 100), ("head", 7, 7)]
)
def test_the_heartbeat_is_short_only_on_one_machine(monkeypatch, host, given, used):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: io.BytesIO())
    describe_job(monkeypatch, 1)
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", f"{host}:1")
    monkeypatch.setenv("JAX_PROCESS_ID", "1")
    initialize_distributed(heartbeat_timeout_seconds=given)
    assert [options["heartbeat_timeout_seconds"] for options in calls] == [used]


def test_a_port_that_another_job_holds_is_refused(monkeypatch):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_job:
        describe_job(monkeypatch, other_job.getsockname()[1])
        with pytest.raises(CheckpointError, match=r"cannot listen on port \d+ \(Address already in use\)"):
            initialize_distributed()


def test_joining_after_a_device_was_used_says_what_to_do(monkeypatch):
    initialize_distributed("cpu")
    describe_job(monkeypatch, free_port())
    assert expected_process_count() == 3
    with pytest.raises(UsageError, match=r"Call initialize_distributed\(\) first of all"):
        initialize_distributed()


@pytest.mark.parametrize("hardware", ["gpu", "gpu_multiprocess", "tpu"])
def test_absent_hardware_is_named(hardware):
    with pytest.raises(
        UsageError, match=f"hardware={hardware}, but JAX runs on cpu. Unset JAX_PLATFORMS=cpu"
    ):
        initialize_distributed(hardware)


@pytest.mark.optional
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_processes_of_a_real_mpirun_join():
    on_loopback = ["--mca", "oob_tcp_if_include", "lo", "--oversubscribe", "--allow-run-as-root"]
    command = ["mpirun", *on_loopback, "-n", "2", sys.executable, "-c", JOIN, "60"]
    result = subprocess.run(
        command, env=environment({"JAX_NUM_CPU_DEVICES": "1"}), capture_output=True, text=True
    )
    facts = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert sorted((each["process"], each["devices"]) for each in facts) == [(0, 2), (1, 2)], result.stderr
