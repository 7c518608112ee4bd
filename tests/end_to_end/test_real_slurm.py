"""launch_slurm.sh under a real Slurm of one node, in a network namespace that holds nothing but loopback.

As root, after `apt-get install slurmctld slurmd slurm-client munge`: pytest -m optional -k real_slurm
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import time

import pytest

from tests.support.processes import REPOSITORY, environment
from tests.support.scripts import RESUMED, assert_resumed_without_a_gap, wait_for_text

pytestmark = [
    pytest.mark.optional,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid() != 0, reason="needs Slurm, and root"),
]

# Two harmless devices pass for GPUs.
GRES_CONF = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def slurm(cluster):
    """A function that runs a command on the Slurm node, and returns what it printed."""
    folder = cluster.folder
    (folder / "slurm.conf").write_text(
        SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=folder)
    )
    (folder / "gres.conf").write_text(GRES_CONF)
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    env = environment({"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": cluster.env["PYTHON"]})
    munged = ["munged", "--foreground", "--force", f"--key-file={folder}/munge.key"]
    munged += [
        f"--socket={folder}/munge.socket",
        f"--pid-file={folder}/munge.pid",
        f"--seed-file={folder}/seed",
    ]

    with contextlib.ExitStack() as daemons:

        def start(*command):
            daemon = daemons.enter_context(subprocess.Popen(command, env=env))
            daemons.callback(daemon.terminate)
            return daemon

        # Slurm resolves no address on a machine that has only 127.0.0.1, so loopback gets a second one.
        network = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
        inside = [
            "nsenter",
            "--net",
            f"--target={start('unshare', '--net', 'sh', '-c', network, '-', *munged).pid}",
        ]
        wait_until((folder / "munge.socket").exists)
        start(*inside, "slurmctld", "-D")
        start(*inside, "slurmd", "-D")

        def run(*command):
            return subprocess.run(
                [*inside, *command], env=env, cwd=folder, stdout=subprocess.PIPE, text=True
            ).stdout

        wait_until(lambda: "idle" in run("sinfo", "--noheader"))
        yield run
        run("scancel", "--user=root")
        wait_until(lambda: not run("squeue", "--noheader"))


def test_a_real_slurm_warns_requeues_and_cancels(cluster, slurm):
    script = REPOSITORY / "end_to_end/gpu/launch_slurm.sh"
    submitted = slurm(script, "--gpus-per-node=2", "--time=60", *cluster.tiny_run("gpu/one_node.yml"))
    job = re.fullmatch(r"Submitted batch job (\d+)\n", submitted)[1]
    log = cluster.folder / f"maxtext-{job}.log"
    wait_for_text(log, r"\] step +2\b")

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # Now the warning is due.
    wait_for_text(log, f"Requeuing job {job}")
    wait_until(lambda: slurm("squeue", "--noheader", "--format=%T") == "PENDING\n")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for_text(log, RESUMED)

    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert log.read_text().count("Requeuing job") == 1
    assert_resumed_without_a_gap(cluster, log.read_text())
