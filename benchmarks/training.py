"""Checkpoints in the real trainer: python -m benchmarks.training [overhead] [crash] [--scale 0.2]

overhead  saving every 10 steps against not saving: the pauses, and the whole slowdown
crash     SIGKILL on a slow bucket, with and without the local tier: steps lost, and the time to train again

Both train quickstart.yml; --set changes its flags. Needs `unshare` and `ip`.
"""

import argparse
import json
import pathlib
import random
import re
import signal
import statistics
import tempfile
import time
from typing import NamedTuple

from benchmarks.support.command import parser_for, show
from benchmarks.support.slow_bucket import isolate, slow_bucket
from MaxText.runtime.log import format_bytes
from tests.support.processes import Job, run_job

PERIOD = 10
HOSTS = 2


def trainer(args: argparse.Namespace, folder: pathlib.Path, **flags: object) -> list[str]:
    settings = {
        "base_output_directory": folder,
        "jax_cache_dir": folder / "cache",
        "data_cache_dir": folder / "cache",
        "enable_tensorboard": False,
        "eval_interval": -1,
        **flags,
        **dict(flag.split("=", 1) for flag in args.flags),
    }
    return ["-m", "MaxText.train", "configs/quickstart.yml", *(f"{key}={x}" for key, x in settings.items())]


class Timing(NamedTuple):
    step_seconds: float
    """The mean, pauses included."""
    pause_share: float
    saves: list[dict[str, float]]


def overhead(args: argparse.Namespace) -> None:
    periods = max(1, round(20 * args.scale))
    timings: dict[bool, list[Timing]] = {False: [], True: []}
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        for round_ in range(args.repeats):
            for saving in (False, True) if round_ % 2 else (True, False):
                timings[saving].append(time_run(args, pathlib.Path(folder), round_, saving, periods))
    base = statistics.median(timing.step_seconds for timing in timings[False])
    rows = [["checkpoints", "a step", "range", "slowdown", "pauses / wall time", "a pause", "a commit"]]
    for saving, runs in timings.items():
        steps = [1000 * timing.step_seconds for timing in runs]
        row = [f"every {PERIOD} steps" if saving else "off", f"{statistics.median(steps):.1f}"]
        row += [f"{min(steps):.1f}-{max(steps):.1f}", f"{statistics.median(steps) / 1000 / base - 1:+.1%}"]
        row.append(f"{statistics.median(timing.pause_share for timing in runs):.2%}")
        for key in ("checkpoint/save_pause_seconds", "checkpoint/save_seconds"):
            values = [1000 * save[key] for timing in runs for save in timing.saves]
            row.append(f"{statistics.median(values):.1f}" if saving else "")
        rows.append(row)
    size = format_bytes(timings[True][0].saves[0]["checkpoint/save_bytes"])
    show(f"{PERIOD * periods} steps with a state of {size}; milliseconds, medians of {args.repeats}", rows)


def time_run(
    args: argparse.Namespace, folder: pathlib.Path, round_: int, saving: bool, periods: int
) -> Timing:
    """A step's time begins with the save after the step before it. The first period compiles: left out."""
    name, last = f"{round_}-{saving}", PERIOD * (periods + 1)
    file = folder / f"{name}.jsonl"
    flags = {"enable_checkpointing": saving, "checkpoint_period": PERIOD, "metrics_file": file}
    (result,) = run_job(trainer(args, folder, run_name=name, steps=last + 1, **flags), timeout=3600)
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    steps = [line["perf/step_time_seconds"] for line in lines if line.get("step", 0) > PERIOD]
    saves = [line for line in lines if PERIOD <= line.get("checkpoint/step", 0) < last]
    pauses = sum(save["checkpoint/save_pause_seconds"] for save in saves)
    return Timing(statistics.mean(steps), pauses / sum(steps), saves)


class Recovery(NamedTuple):
    steps_lost: int
    restore_seconds: float
    first_step_seconds: float
    caught_up_seconds: float


def crash(args: argparse.Namespace) -> None:
    period = max(4, round(100 * args.scale))
    rows = [["local tier", "steps lost", "restore", "restart to first step", "to a step never trained"]]
    for local in (False, True):
        recoveries = kill_and_restart(args, period, local)
        lost, *seconds = zip(*recoveries, strict=True)
        medians = (f"{statistics.median(values):.2f}" for values in seconds)
        rows.append(["every step" if local else "off", ", ".join(map(str, lost)), *medians])
    storage = f"a bucket with {args.latency:g} ms and {args.bandwidth:g} MiB/s every {period} steps"
    show(f"SIGKILL of {HOSTS} hosts that save to {storage}; seconds, medians", rows)


def kill_and_restart(args: argparse.Namespace, period: int, local: bool) -> list[Recovery]:
    chance = random.Random(0)  # the same moments with and without the tier
    with (
        tempfile.TemporaryDirectory(dir=args.directory) as name,
        slow_bucket(args.latency / 1000, args.bandwidth * 2**20) as bucket,
    ):
        folder = pathlib.Path(name)
        tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1} if local else {}
        flags = {"checkpoint_dir": f"{bucket.url}/run", "checkpoint_period": period, "num_slices": HOSTS}
        command = trainer(args, folder, steps=10**6, **flags, **tier)

        def variables(host: int) -> dict[str, str]:
            return {"M_LOCAL_CHECKPOINT_DIRECTORY": str(folder / f"host-{host}")} if local else {}

        recoveries, last = [], None
        for launch in range(args.repeats + 1):
            started = time.perf_counter()
            with Job(command, processes=HOSTS, env=variables) as job:
                if last is None:
                    job.wait_for(r"^Saved step \d+ to gs:")
                else:
                    first = int(job.wait_for(r"^step (\d+) ")[1])
                    to_first = time.perf_counter() - started
                    job.wait_for(rf"^step {max(first, last + 1)} ")
                    caught_up = time.perf_counter() - started
                    restore = float(job.wait_for(r"^Resumed from .* in ([\d.]+) s")[1])
                    recoveries.append(Recovery(last + 1 - first, restore, to_first, caught_up))
                if launch < args.repeats:
                    last = kill(job, period * (launch + 1) + chance.randrange(period), chance.random())
        return recoveries


def kill(job: Job, step: int, fraction: float) -> int:
    """Kills every host, a `fraction` of a step's time after `step`. Returns the last step trained."""
    step = max(step, trained(job) + 2)
    job.wait_for(rf"^step {step - 1} ")
    started = time.perf_counter()
    job.wait_for(rf"^step {step} ")
    time.sleep(fraction * (time.perf_counter() - started))
    for host in range(HOSTS):
        job.signal(host, signal.SIGKILL)
    job.wait()
    return trained(job)


def trained(job: Job) -> int:
    return int(re.findall(r"^step (\d+) ", job.stdout(), re.MULTILINE)[-1])


def main() -> None:
    parts = {"overhead": overhead, "crash": crash}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of steps (1)")
    parser.add_argument("--repeats", type=int, default=3, help="runs, and kills, of each kind (3)")
    parser.add_argument("--latency", type=float, default=50, help="milliseconds a request (50)")
    parser.add_argument("--bandwidth", type=float, default=10, help="MiB/s for all hosts together (10)")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="a folder on the disk to use")
    parser.add_argument("--set", action="append", default=[], dest="flags", metavar="FLAG=VALUE")
    args = parser.parse_args()
    isolate("benchmarks.training")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
