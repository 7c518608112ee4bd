"""Real Ray nodes on loopback. `make test-ray` runs this where it sees no other network or process."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.ckpt.tool import ckpt_json
from tests.launching.test_any_program import THEIRS
from tests.support.processes import Job
from tests.support.training import Run

pytestmark = pytest.mark.optional

NEAR, FAR = "10.77.0.1", "10.77.0.2"
"""The two ends of a virtual cable, inside this test's own network."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        pytest.skip("Ray probes outside addresses, so this runs only inside tests/upstream/isolated.sh")
    os.environ.update(HOME=str(tmp_path_factory.mktemp("home")), RAY_USAGE_STATS_ENABLED="0")
    from ray.cluster_utils import Cluster

    for command in (
        "link add near type veth peer name far",
        f"addr add {NEAR}/24 dev near",
        "link set near up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    small = {"object_store_memory": 100 * 2**20, "include_dashboard": False, "node_ip_address": NEAR}
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    made.add_host = lambda: made.add_node(num_cpus=1, **small)
    made.hosts = [made.add_host() for _ in range(3)]
    yield made
    made.shutdown()


def launch(cluster, folder, hosts, *words):
    arguments = ["-m", "MaxText.launch", "--ray", hosts, "--backoff-seconds=0", "--", *words]
    return Job(arguments, env={"RAY_ADDRESS": cluster.address}, cwd=folder, timeout=500)


def time_stages(job, *patterns):
    """Waits for each, and shows the times. They are not asserted."""
    lost = time.monotonic()
    for pattern in patterns:
        job.wait_for(f"(?s){pattern}")
        print(f"{time.monotonic() - lost:5.1f} s after the loss: {pattern}", file=sys.stderr)


def children():
    return [x for x in psutil.process_iter(["cmdline"]) if "MaxText.standby" in (x.info["cmdline"] or ())]


def test_three_hosts_then_two_then_three_train_the_undisturbed_batches(cluster, tmp_path):
    run = Run(tmp_path / "elastic", steps=10**5, checkpoint_period=5, hardware="cpu")
    with launch(cluster, tmp_path, "2:3", *run.arguments()) as job:
        job.wait_for(r"Saved step 10")
        cluster.remove_node(cluster.hosts.pop(), allow_graceful=False)
        time_stages(job, r"is lost", r"job 2 host", r"2 host.*Resumed from", r"2 host.*\] step \d+")
        cluster.hosts.append(cluster.add_host())
        saved, resumed = job.wait_for(
            r"(?s)Stopped after step (\d+).*3 host.*Resumed from step (\d+).*\] step"
        ).groups()
        last = ckpt_json("stop", run.checkpoints)["step"]
        (result,) = job.wait()
    assert (result.returncode, resumed, children()) == (0, saved, []), result.stderr
    assert re.findall(r"in (\d) process", result.stdout) == ["3", "2", "3"]
    alone = Run(tmp_path / "alone", steps=last + 1, hardware="cpu")
    alone.train()
    assert [row[:2] for row in run.history()] == [row[:2] for row in alone.history()]


def test_any_program_saves_on_the_launchers_signal_and_status_2_is_final(cluster, tmp_path):
    with launch(cluster, tmp_path, "2:2", THEIRS, "--every", "1000000") as job:
        job.wait_for(r"\[1\] trained 3")
        job.signal(0, signal.SIGTERM)
        (result,) = job.wait()
    assert (result.returncode, len(ckpt_json("ls", tmp_path / "run")["steps"]), children()) == (75, 2, [])
    with launch(cluster, tmp_path, "1:1", THEIRS, "--no-such-flag") as job:
        (result,) = job.wait()
    assert (result.returncode, result.stdout.count("pid")) == (2, 1)


def test_it_waits_below_its_least_and_a_signal_ends_that(cluster, tmp_path):
    with launch(cluster, tmp_path, "4:5", THEIRS) as job:
        job.wait_for("Waiting until Ray has at least 4")
        job.signal(0, signal.SIGTERM)
        assert job.wait()[0].returncode == 75


def test_without_a_cluster_it_fails_at_once(cluster, tmp_path):
    with Job(["-m", "MaxText.launch", "--ray=1:2", "--", THEIRS], env={"RAY_ADDRESS": "127.0.0.1:9"}) as job:
        (result,) = job.wait()
    assert (result.returncode, "There is no Ray cluster at 127.0.0.1:9" in result.stderr) == (2, True)


def test_a_host_that_is_cut_off_with_its_sockets_open_is_left_behind(cluster, tmp_path):
    node = f"--address={cluster.address} --node-ip-address={FAR} --num-cpus=1 --object-store-memory=104857600"
    script = (
        f"until ip link show far >/dev/null 2>&1; do sleep 0.1; done; ip addr add {FAR}/24 dev far; "
        f'ip link set lo up; ip link set far up; exec "$0" -m ray.scripts.scripts start {node} --block'
    )
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", script, sys.executable], stdout=subprocess.DEVNULL
    ) as far:
        try:
            while os.readlink(f"/proc/{far.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.01)
            subprocess.run(["ip", "link", "set", "far", "netns", str(far.pid)], check=True)
            with launch(cluster, tmp_path, "3:4", THEIRS) as job:
                job.wait_for(r"(?s)4 host.*\[3\] trained.*Saved step")
                subprocess.run(
                    ["nsenter", f"--net=/proc/{far.pid}/ns/net", "ip", "link", "set", "far", "down"],
                    check=True,
                )
                time_stages(
                    job,
                    r"is lost",
                    r"4 host.*job 3 host",
                    r"4 host.*3 host.*Resumed from",
                    r"4 host.*3 host.*trained",
                )
                ckpt_json("stop", tmp_path / "run")
                assert job.wait()[0].returncode == 0
        finally:
            far.terminate()
