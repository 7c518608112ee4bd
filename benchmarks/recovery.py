"""What a failure costs: python -m benchmarks.recovery [restart] [program] [goodput] [copies]

restart  SIGKILL to one process of quickstart.yml under the launcher: the time to train again, part by part
program  the same for a small Orbax program, unedited; and what its pulse costs
goodput  one SIGKILL a minute to quickstart.yml on two processes, with the local tier
copies   the pause and the bytes of a local step with one copy and with two

Needs `unshare` and `ip`.
"""

import argparse
import contextlib
import datetime
import json
import os
import pathlib
import re
import signal
import statistics
import tempfile
import time

from benchmarks.support.command import parser_for, show
from benchmarks.support.slow_bucket import isolate
from MaxText.runtime.log import format_bytes
from tests.support.bucket import free_port
from tests.support.processes import REPOSITORY, TIMESTAMP, Job, run_job

# Each part ends with the first line that matches.
PARTS = {
    "to the restart": r"restart \d+ of",
    "to join": r"Devices: ",
    "to resume": r"Resumed from step",
    "to the first step": r"\bstep +\d+ +loss",
}
JOBS = {
    "1 process": (1, 1, 0),
    "2 processes, process 1 killed": (1, 2, 1),
    "2 processes, the coordinator killed": (1, 2, 0),
    "2 launchers, process 1 killed": (2, 1, 1),
    "2 launchers, the coordinator killed": (2, 1, 0),
}
"""The number of launchers, the processes of each, and the victim."""
_SECONDS_FOR_A_STANDBY = 8
_THEIR_PROGRAM = str(REPOSITORY / "tests/launching/their_train.py")
_PULSE = """
import sys, timeit
from MaxText.checkpointing.orbax import CheckpointManager, supervision
watched = supervision.begin({}, None, lambda: None)
with CheckpointManager(sys.argv[1]) as theirs:
    pulse = lambda: watched.pulse(theirs._run.manager, 1234)
    print(f"{min(timeit.repeat(pulse, number=2000, repeat=5)) / 2000 * 1e6:.1f}")
"""


def restart(args: argparse.Namespace) -> None:
    rows = [["job", *PARTS, "kill to resumed", "cold launch to resumed", "ratio", "kill to a step"]]
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        for number, (name, job) in enumerate(JOBS.items()):
            cold, kills = time_restarts(args, pathlib.Path(folder), f"run{number}", *job)
            *_, resumed, trained = ends = [statistics.median(x) for x in zip(*kills, strict=True)]
            parts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
            rows.append([name, *(f"{x:.2f}" for x in (*parts, resumed, cold, resumed / cold, trained))])
    show(f"Seconds from a SIGKILL, medians of {args.repeats}", rows)


def time_restarts(
    args: argparse.Namespace, folder: pathlib.Path, run: str, launchers: int, processes: int, victim: int
) -> tuple[float, list[list[float]]]:
    """The seconds of a cold launch to `Resumed`, and from each kill to the end of each part."""
    flags = [f"base_output_directory={folder}", f"run_name={run}", f"jax_cache_dir={folder}/cache"]
    trainer = ["configs/quickstart.yml", *flags, "checkpoint_period=5", "eval_interval=-1", *args.flags]
    command = ["-m", "MaxText.launch", f"--processes={processes}", "--max-restarts=100", "--", *trainer]
    nodes = {"NNODES": "2", "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": str(free_port())}

    def launch(stack: contextlib.ExitStack, steps: int) -> list[Job]:
        variables = [nodes | {"NODE_RANK": str(x)} if launchers > 1 else {} for x in range(launchers)]
        return [stack.enter_context(Job([*command, f"steps={steps}"], env=x)) for x in variables]

    cold = []
    for _ in range(args.repeats + 1):  # the first has nothing to resume
        with contextlib.ExitStack() as stack:
            started, jobs = time.time(), launch(stack, 2)
            assert all(job.wait()[0].returncode == 0 for job in jobs), jobs[0].transcript()
            if "Resumed" in jobs[0].stdout():
                cold.append(seconds_to(jobs[0], PARTS["to resume"], started))
    kills = []
    with contextlib.ExitStack() as stack:
        jobs = launch(stack, 10**6)
        for _ in range(args.repeats):
            seconds_to(jobs[0], r"Saved step \d+", time.time())
            time.sleep(_SECONDS_FOR_A_STANDBY)
            pids = re.findall(rf"process {victim}: pid (\d+)", "".join(job.stdout() for job in jobs))
            killed = time.time()
            os.kill(int(pids[-1]), signal.SIGKILL)
            ends = [0.0]
            for pattern in PARTS.values():
                ends.append(ends[-1] + seconds_to(jobs[0], pattern, killed + ends[-1]))
            kills.append(ends[1:])
    return statistics.median(cold), kills


def program(args: argparse.Namespace) -> None:
    command = ["-m", "MaxText.launch", "--max-restarts=100", "--", _THEIR_PROGRAM]
    cold, warm = [], []
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        run_job([*command, "--steps=6"], cwd=folder)
        for _ in range(args.repeats):
            started = time.time()
            with Job(command, cwd=folder) as job:
                cold.append(seconds_to(job, PARTS["to resume"], started))
                time.sleep(_SECONDS_FOR_A_STANDBY)
                killed = time.time()
                os.kill(int(re.findall(r"process 0: pid (\d+)", job.stdout())[-1]), signal.SIGKILL)
                warm.append(seconds_to(job, PARTS["to resume"], killed))
        (result,) = run_job(["-c", _PULSE, folder + "/pulse"])
    kill, launch = statistics.median(warm), statistics.median(cold)
    header = ["kill to resumed, s", "cold launch to resumed, s", "ratio", "a pulse, microseconds"]
    show(
        f"An unedited program, medians of {args.repeats}",
        [header, [*(f"{x:.2f}" for x in (kill, launch, kill / launch)), result.stdout.strip()]],
    )


def goodput(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        flags = (
            f"base_output_directory={folder} run_name=run jax_cache_dir={folder}/cache eval_interval=-1 "
            f"steps=100000 enable_emergency_checkpoint=true local_checkpoint_directory={folder}/local "
            "local_checkpoint_period=1"
        )
        command = ["-m", "MaxText.launch", "--processes=2", "--max-restarts=100", "--", "quickstart.yml"]
        with Job([*command, *flags.split(), *args.flags]) as job:
            seconds_to(job, PARTS["to the first step"], time.time())
            for number in range(args.repeats):
                time.sleep(60)
                pids = re.findall(rf"process {number % 2}: pid (\d+)", job.stdout())
                os.kill(int(pids[-1]), signal.SIGKILL)
            time.sleep(60)
            run_job(["-m", "MaxText.ckpt", "stop", f"{folder}/run"])
            job.wait()
        (report,) = run_job(["-m", "MaxText.ckpt", "report", f"{folder}/run", "--json"])
    launches = json.loads(report.stdout)["launches"]
    # Each of these has begun with a kill. The first has compiled instead.
    seconds = {part: sum(x["seconds"][part] for x in launches[1:]) for part in launches[0]["seconds"]}
    shares = [f"{x / sum(seconds.values()):.1%}" for x in seconds.values()]
    show(f"One kill a minute, over {args.repeats} minutes", [list(seconds), shares])


def seconds_to(job: Job, pattern: str, since: float) -> float:
    """Waits for a line that matches and is stamped after `since`."""
    while time.time() < since + job.timeout:
        for line in job.timed_stdout().splitlines():
            stamp = re.search(pattern, line) and TIMESTAMP.search(line)
            if stamp and (seconds := datetime.datetime.fromisoformat(stamp[1]).timestamp() - since) > 0:
                return seconds
        time.sleep(0.25)
    raise TimeoutError(job.transcript())


def copies(args: argparse.Namespace) -> None:
    rows = [["local_checkpoint_copies", "a pause, ms", "a step with its pause, ms", "a step on all disks"]]
    for count in (1, 2):
        with tempfile.TemporaryDirectory(dir=args.directory) as name:
            folder = pathlib.Path(name)
            flags = {
                "base_output_directory": folder,
                "metrics_file": folder / "metrics.jsonl",
                "steps": 40,
                "eval_interval": -1,
                "enable_emergency_checkpoint": True,
                "local_checkpoint_directory": folder / "host{process}",
                "local_checkpoint_period": 1,
                "local_checkpoint_copies": count,
            }
            command = ["-m", "MaxText.train", "quickstart.yml", *(f"{key}={x}" for key, x in flags.items())]
            results = run_job([*command, *args.flags], processes=2)
            assert not any(result.returncode for result in results), results[0].stderr
            lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            pause, step = (
                1000 * statistics.median(line[key] for line in lines if key in line)
                for key in ("checkpoint/local_save_pause_seconds", "perf/step_time_seconds")
            )
            last = folder.glob(f"host*/{flags['steps'] - 1}.*/**/*")
            nbytes = sum(file.stat().st_size for file in last if file.is_file())
            assert nbytes, "The last step is on no local disk."
            rows.append([str(count), f"{pause:.0f}", f"{step:.0f}", format_bytes(nbytes)])
    show("A local save at every step, on 2 hosts without replicas; medians", rows)


def main() -> None:
    parts = {"restart": restart, "program": program, "goodput": goodput, "copies": copies}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--repeats", type=int, default=3, help="kills and cold launches of each kind (3)")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="a folder on the disk to use")
    parser.add_argument("--set", action="append", default=[], dest="flags", metavar="FLAG=VALUE")
    args = parser.parse_args()
    isolate("benchmarks.recovery")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
