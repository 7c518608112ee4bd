"""Runs a training program's processes on this machine, and restarts them until the run is finished.

    maxtext-run --max-restarts 100 -- their_train.py --their --flags
    maxtext-run --processes 4 --set checkpoint_period_seconds=600 -- -m their.module
    maxtext-run --processes 4 --devices-per-process 2 -- quickstart.yml steps=100

A program that uses Orbax saves and restores through this package, and is watched for hangs, with no edit.

Without --processes there is one child, which finds its job by itself, as on a TPU worker. With NNODES,
NODE_RANK, JAX_COORDINATOR_IP and JAX_COORDINATOR_PORT, the processes are one node's share of a larger job.

The exit status is the job's: 0 finished, 2 change something, 75 preempted, anything else a failure. A signal
is passed on so that the job saves, and a launcher that was signalled does not restart it. After SIGUSR1 the
job saves and goes on.
"""

import argparse
import contextlib
import functools
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from .launching import program
from .launching.machine import Machine, environments
from .launching.processes import Supervisor
from .launching.restarts import RestartPolicy
from .runtime.errors import EXIT_PREEMPTED, EXIT_USAGE, CheckpointError, UsageError
from .runtime.log import log_to_console, logger


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if argv is None else list(argv))
    log_to_console(timestamps=True)
    try:
        if os.name != "posix":
            raise UsageError("The launcher needs process groups. Use WSL, or run the program directly.")
        chosen = program.parse(options.arguments, options.settings)
        if options.printing:
            return _print(chosen, options.printing)
        with contextlib.closing(_supervisor(options)) as supervisor:
            status = _launch_until_finished(supervisor, chosen, options)
    except CheckpointError as error:
        logger.error("%s", error)
        return error.exit_status
    logger.info("The job ended with status %d.", status)
    return status


def _print(chosen: program.Program, what: list[str]) -> int:
    if not chosen.is_our_trainer and "--version" not in what:
        raise UsageError("--print-config is for the config of our own trainer.")
    arguments = chosen.arguments if chosen.is_our_trainer else []
    return subprocess.run([sys.executable, "-m", program.TRAINER, *arguments, *what]).returncode


def _launch_until_finished(
    supervisor: Supervisor, chosen: program.Program, options: argparse.Namespace
) -> int:
    policy, reports = RestartPolicy(options.max_restarts, options.backoff_seconds), supervisor.reports
    while not supervisor.signals:
        stand_by, before = options.standby and policy.restarts < policy.max_restarts, reports.saved
        status = supervisor.run(chosen.command, stand_by)
        is_known = chosen.is_our_trainer or reports.saved or reports.has_run
        if not (is_known or policy.restarts or supervisor.signals or status == EXIT_USAGE):
            logger.warning("The program has saved nothing through Orbax, so a restart begins where it did.")
        if supervisor.signals and status == 128 + signal.SIGTERM:
            break  # The program was still starting, or is not set to save: a preemption all the same.
        if supervisor.is_resized and status in (EXIT_PREEMPTED, 128 + signal.SIGTERM):
            continue
        if status == 0 or supervisor.signals or not options.max_restarts:
            return status
        supervisor.outwait_coordinator()
        if (pause := policy.pause_before_restart(status, reports.saved != before)) is None:
            return status
        logger.info(
            "Status %d; restart %d of %d in %g s.", status, policy.restarts, policy.max_restarts, pause
        )
        supervisor.sleep(pause)
    return EXIT_PREEMPTED


def _supervisor(options: argparse.Namespace) -> Supervisor:
    if not options.ray:
        for_launch = functools.partial(environments, options.processes, options.devices_per_process or 1)
        return Machine(options.grace_seconds, for_launch, label=options.processes is not None)
    try:
        from .launching.ray_driver import RayCluster
    except ImportError as error:
        raise UsageError(f"--ray needs this package with its [ray] extra, on every host ({error}).") from None
    return RayCluster(options.grace_seconds, options.ray, options.devices_per_process)


def _host_range(text: str) -> tuple[int, int]:
    least, _, most = text.partition(":")
    if not (least.isdecimal() and most.isdecimal() and 1 <= int(least) <= int(most)):
        raise argparse.ArgumentTypeError("write MIN:MAX, with 1 <= MIN <= MAX")
    return int(least), int(most)


def _at_least(least: float, kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be at least {least}")
        return kind(text)

    return number


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="maxtext-run",
        usage="%(prog)s [options] -- (PROGRAM.py ARGS | -m MODULE ARGS | CONFIG.yml key=value)",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag, metavar, kind, default, text in (
        ("--processes", "N", _at_least(1, int), None, "how many processes to start on this machine"),
        ("--devices-per-process", "D", _at_least(1, int), None, "GPUs or virtual CPU devices for each (1)"),
        ("--max-restarts", "R", _at_least(0, int), None, "after a failure or preemption (0; on Ray, 1000)"),
        ("--ray", "MIN:MAX", _host_range, None, "run on that many hosts of the Ray cluster at RAY_ADDRESS"),
        ("--backoff-seconds", "S", _at_least(0, float), 5, "doubled for each launch that saved nothing (5)"),
        ("--grace-seconds", "S", _at_least(0, float), 10, "time left to the peers of a failed process (10)"),
    ):
        parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=text)
    parser.add_argument(
        "--set",
        dest="settings",
        metavar="FLAG=VALUE",
        action="append",
        default=[],
        help="a checkpoint flag, or step_timeout_seconds; repeatable",
    )
    parser.add_argument(
        "--no-standby", dest="standby", action="store_false", help="keep no processes ready for a restart"
    )
    for flag, text in (("--print-config", "every flag as it resolves"), ("--version", "the version")):
        parser.add_argument(flag, dest="printing", action="append_const", const=flag, help=f"print {text}")
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    parser.set_defaults(printing=[])
    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:end])
    options.arguments += argv[end + 1 :]
    if not (options.arguments or options.printing):
        parser.error("name a program, or a config for our trainer")
    if options.devices_per_process and not (options.processes or options.ray):
        parser.error("--devices-per-process needs --processes")
    if options.ray and options.processes:
        parser.error("--ray starts one process on each host, and takes no --processes")
    if options.max_restarts is None:
        options.max_restarts = 1000 if options.ray else 0
    return options


if __name__ == "__main__":
    sys.exit(main())
