"""Running the launch scripts against stand-ins for gcloud, xpk and Slurm, which start local CPU workers."""

import contextlib
import json
import os
import pathlib
import re
import sys
import time

import psutil

from tests.support.bucket import free_port
from tests.support.checkout import copy_checkout
from tests.support.processes import QUICK, REPOSITORY, Job

_SILENCE_SECONDS = 600

AWKWARD = """run_name=it's a "run" $(touch hacked) `touch hacked` $HOME $$ {x} #1: é;&"""

# A stand-in trainer that reports the run name that reached it.
PRINT_RUN_NAME = """
from . import pyconfig
print("got", json.dumps("run_name=" + pyconfig.initialize(sys.argv[1:]).run_name))
"""


class Cluster:
    """A folder that stands for the machines, their shared storage and the user's current folder."""

    def __init__(self, folder):
        self.folder = folder
        self.checkout = REPOSITORY
        self.metrics_file = folder / "metrics.jsonl"
        # python3 is this interpreter, as it is the image's own in a container.
        path = [REPOSITORY / "tests/end_to_end/stand_ins", pathlib.Path(sys.executable).parent]
        self.env = {
            "PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]]),
            "HOME": str(folder),
            "PYTHON": sys.executable,
            "PYTHONPATH": "",
            "STAND_IN_CLUSTER": str(folder),
            "STAND_IN_PORT": str(free_port()),
            **QUICK,
        }

    def use_trainer(self, source):
        self.checkout = copy_checkout(self.folder / "a checkout", source)

    def tiny_run(self, config):
        """One of the shipped configs, shrunk to run on CPUs until it is stopped."""
        settings = {
            "run_name": "run",
            "base_output_directory": self.folder,
            "metrics_file": self.metrics_file,
            "jax_cache_dir": self.folder / "cache",
            "data_cache_dir": self.folder / "cache",
            "hardware": "cpu",
            "model_name": "tiny",
            "base_num_decoder_layers": 1,
            "max_target_length": 16,
            "global_batch_size": 2,
            "steps": 1_000_000,
            "enable_tensorboard": "false",
        }
        return [f"configs/{config}", *(f"{key}={value}" for key, value in settings.items())]

    def start(self, script, *arguments):
        """Runs a script of end_to_end/ as a user would, by its own #! line."""
        execute = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
        command = ["-c", execute, self.checkout / "end_to_end" / script, *arguments]
        return Job(command, env=self.env, cwd=self.folder)

    def run(self, script, *arguments):
        """A script may take as long as the machine needs, so long as it goes on printing."""
        with self.start(script, *arguments) as job:
            said, since = "", time.monotonic()
            while job.processes[0].poll() is None:
                if (transcript := job.transcript()) != said:
                    said, since = transcript, time.monotonic()
                assert time.monotonic() - since < _SILENCE_SECONDS, f"The script has fallen silent.\n{said}"
                time.sleep(0.05)
            return job.wait()[0]

    def trained_steps(self):
        records = map(json.loads, self.metrics_file.read_text().splitlines())
        return [record["step"] for record in records if "learning/loss" in record]

    def clean_up(self):
        """Ends the detached launchers that a failed test has left on this cluster's workers."""
        for file in self.folder.glob("worker-*/maxtext-job/pid"):
            with contextlib.suppress(psutil.Error):
                launcher = psutil.Process(int(file.read_text()))
                if pathlib.Path(launcher.cwd()).is_relative_to(self.folder):
                    launcher.kill()


def run_names(log):
    """What `PRINT_RUN_NAME` has printed."""
    return [json.loads(text) for text in re.findall(r"got (.*)", log)]


def wait_for_text(file, pattern, timeout=300):
    deadline = time.monotonic() + timeout
    while True:
        text = file.read_text() if file.exists() else ""
        if match := re.search(pattern, text):
            return match
        assert time.monotonic() < deadline, f"{file} never held {pattern!r}:\n{text}"
        time.sleep(0.02)


# A trainer that has been preempted, has come back, and has trained a step since.
RESUMED = r"Resumed from step (\d+)[\s\S]*?\n(?:\[\d+\] )?step +(\d+)"


def assert_resumed_without_a_gap(cluster, log):
    """The step after the last one trained came next: none was lost, and none was done twice."""
    steps = [int(step) for step in re.findall(r"^(?:\[\d+\] )?step +(\d+)", log, re.MULTILINE)]
    saved, following = map(int, re.search(RESUMED, log).groups())
    assert following == saved + 1
    assert steps == cluster.trained_steps() == list(range(len(steps)))
