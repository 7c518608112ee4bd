"""Real JAX processes on loopback, for tests."""

import contextlib
import dataclasses
import importlib.metadata
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time

from MaxText.runtime.job.cluster import process_environment
from tests.support.bucket import free_port

REPOSITORY = pathlib.Path(__file__).resolve().parents[2]

# Compiling takes most of a short run. These change the rounding, so runs that are compared must share them.
QUICK = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
if importlib.metadata.version("jaxlib").startswith("0.10."):  # 0.12 aborts on the flag, which it has dropped
    QUICK["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"

TIMESTAMP = re.compile(r"  \[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3})\]")

# A test run that is itself inside a scheduler's job must not hand that job on to its children.
_JOB_VARIABLES = re.compile(
    r"JAX_(COORDINATOR_|NUM_PROCESSES|PROCESS_ID|LOCAL_)|SLURM_|OMPI_|NNODES|NODE_RANK"
)


@dataclasses.dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str


def environment(env=None):
    """This process's variables, with the repository importable, no job described, and `env` on top."""
    inherited = {name: value for name, value in os.environ.items() if not _JOB_VARIABLES.match(name)}
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "JAX_PLATFORMS": "cpu", **(env or {})}


class Job:
    """`python *args` as the processes of one job. Leaving the `with` block kills what is left of them.

        with Job(["-m", "MaxText.train", config], processes=2) as job:
            job.wait_for(r"^step 3")
            job.signal(1, signal.SIGTERM)
            results = job.wait()

    `env` is a dict of extra variables, or a function from the process id to one. A job of one process is
    told of no coordinator. `timeout` bounds each wait.
    """

    def __init__(self, args, processes=1, devices=1, env=None, cwd=None, timeout=300):
        self.timeout = timeout
        self.processes = []
        coordinator = f"127.0.0.1:{free_port()}"
        with contextlib.ExitStack() as stack:
            self._folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for index in range(processes):
                variables = {"JAX_NUM_CPU_DEVICES": str(devices)}
                if processes > 1:
                    variables = process_environment(coordinator, processes, index, index, devices)
                variables.update((env(index) if callable(env) else env) or {})
                with self._log(index, "out").open("wb") as out, self._log(index, "err").open("wb") as err:
                    process = subprocess.Popen(
                        [sys.executable, *map(str, args)],
                        env=environment(variables),
                        cwd=cwd or REPOSITORY,
                        stdin=subprocess.DEVNULL,
                        stdout=out,
                        stderr=err,
                        start_new_session=True,
                    )
                stack.callback(_reap, process)
                self.processes.append(process)
            self._cleanup = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def stdout(self, process=0):
        """What the process has printed so far, without the timestamps."""
        return TIMESTAMP.sub("", self.timed_stdout(process))

    def timed_stdout(self, process=0):
        return self._log(process, "out").read_text(errors="replace")

    def stderr(self, process=0):
        return TIMESTAMP.sub("", self._log(process, "err").read_text(errors="replace"))

    def signal(self, process, number):
        self.processes[process].send_signal(number)

    def wait_for(self, pattern, process=0):
        """Waits until the process prints a match, on either stream, and returns it; `^` starts a line."""
        deadline = time.monotonic() + self.timeout
        while True:
            over = self.processes[process].poll() is not None or time.monotonic() > deadline
            if match := re.search(pattern, f"{self.stdout(process)}\n{self.stderr(process)}", re.MULTILINE):
                return match
            assert not over, f"Process {process} never printed {pattern!r}.\n{self.transcript()}"
            time.sleep(0.02)

    def wait(self):
        """Waits for all processes to end, and returns their results in order."""
        deadline = time.monotonic() + self.timeout
        while any(process.poll() is None for process in self.processes):
            assert time.monotonic() < deadline, (
                f"The job did not end in {self.timeout} s.\n{self.transcript()}"
            )
            time.sleep(0.02)
        return [
            Result(process.returncode, self.stdout(index), self.stderr(index))
            for index, process in enumerate(self.processes)
        ]

    def transcript(self):
        return "\n".join(
            f"--- process {index}, status {process.poll()}\n{self.stdout(index)}{self.stderr(index)}"
            for index, process in enumerate(self.processes)
        )

    def _log(self, process, stream):
        return self._folder / f"{process}.{stream}"


def run_job(args, processes=1, devices=1, env=None, cwd=None, timeout=300):
    """Runs a `Job` to its end, and returns each process's `Result`."""
    with Job(args, processes, devices, env, cwd, timeout) as job:
        return job.wait()


def _reap(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
