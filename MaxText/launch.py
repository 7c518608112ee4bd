"""Runs the trainer's processes on this machine, and restarts them until the run is finished.

    python -m MaxText.launch --processes 4 --devices-per-process 2 -- quickstart.yml steps=100

Without --processes there is one child, which finds its job by itself, as on a TPU worker. With NNODES,
NODE_RANK, JAX_COORDINATOR_IP and JAX_COORDINATOR_PORT, the processes are one node's share of a larger job.

The exit status is the job's: 0 finished, 2 change something, 75 preempted, anything else a failure. A signal
is passed on so that the job saves, and a launcher that was signalled does not restart it. After SIGUSR1 the
job saves and goes on.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence

from . import pyconfig
from .launching.processes import Environments, Grace, Supervisor
from .launching.restarts import RestartPolicy, made_progress, newest_steps
from .runtime.errors import EXIT_PREEMPTED, CheckpointError, UsageError
from .runtime.job import cluster
from .runtime.log import log_to_console, logger


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    log_to_console(timestamps=True)
    try:
        settings = _without_absl_flags(options.arguments)
        if text := pyconfig.printout([*settings, *options.printing]):
            print(text)
            return 0
        status = _launch_until_finished(options, settings)
    except CheckpointError as error:
        logger.error("%s", error)
        return error.exit_status
    logger.info("The job ended with status %d.", status)
    return status


def _without_absl_flags(arguments: list[str]) -> list[str]:
    """To tell them from the config's takes the trainer's imports, which define them."""
    if not any(argument.startswith("-") for argument in arguments):
        return arguments
    from .training import command_line, loop  # noqa: F401

    return command_line.parse(arguments)


def _launch_until_finished(options: argparse.Namespace, settings: list[str]) -> int:
    if os.name != "posix":
        raise UsageError("The launcher needs process groups. Use WSL, or run MaxText.train directly.")
    config = pyconfig.initialize(settings, quiet=True)
    command = [sys.executable, "-m", f"{__package__}.standby", f"{__package__}.train", *options.arguments]
    grace = Grace(options.grace_seconds, config.checkpoint_timeout_seconds)
    policy = RestartPolicy(options.max_restarts, options.backoff_seconds)
    saved = newest_steps(config) if options.max_restarts else {}

    with contextlib.closing(Supervisor(grace)) as supervisor:
        while not supervisor.signals:
            environments = _environments(options.processes, options.devices_per_process or 1)
            stand_by = options.standby and policy.restarts < policy.max_restarts
            status = supervisor.run(command, environments, options.processes is not None, stand_by)
            if supervisor.signals and status == 128 + signal.SIGTERM:
                break  # The trainer was still starting, or is not set to save: a preemption all the same.
            if status == 0 or supervisor.signals or not options.max_restarts:
                return status
            supervisor.outwait_coordinator(config.jax_heartbeat_timeout_seconds)
            before, saved = saved, newest_steps(config)
            pause = policy.pause_before_restart(status, made_progress(before, saved))
            if pause is None:
                return status
            logger.info(
                "Status %d; restart %d of %d in %g s.", status, policy.restarts, policy.max_restarts, pause
            )
            supervisor.sleep(pause)
    return EXIT_PREEMPTED


def _environments(processes: int | None, devices: int) -> Environments:
    if processes is None:
        return {0: {}}
    coordinator, nodes, node_rank = cluster.describe_node(os.environ) or (cluster.loopback_address(), 1, 0)
    first, count = node_rank * processes, nodes * processes
    return {
        first + index: cluster.process_environment(coordinator, count, first + index, index, devices)
        for index in range(processes)
    }


def _at_least(least: float, kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be at least {least}")
        return kind(text)

    return number


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m MaxText.launch",
        usage="%(prog)s [options] -- [CONFIG.yml] key=value ...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag, metavar, kind, default, text in (
        ("--processes", "N", _at_least(1, int), None, "how many processes to start on this machine"),
        ("--devices-per-process", "D", _at_least(1, int), None, "GPUs or virtual CPU devices for each (1)"),
        ("--max-restarts", "R", _at_least(0, int), 0, "restarts after a failure or a preemption (0)"),
        ("--backoff-seconds", "S", _at_least(0, float), 5, "doubled for each launch that saved nothing (5)"),
        ("--grace-seconds", "S", _at_least(0, float), 10, "time left to the peers of a failed process (10)"),
    ):
        parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=text)
    parser.add_argument(
        "--no-standby", dest="standby", action="store_false", help="keep no processes ready for a restart"
    )
    for flag, text in (("--print-config", "every flag as it resolves"), ("--version", "the version")):
        parser.add_argument(flag, dest="printing", action="append_const", const=flag, help=f"print {text}")
    parser.add_argument("arguments", nargs="*", metavar="CONFIG.yml key=value", help="for MaxText.train")
    parser.set_defaults(printing=[])
    options = parser.parse_args(argv)
    if not (options.arguments or options.printing):
        parser.error("give a config file, or flags as key=value")
    if options.devices_per_process and not options.processes:
        parser.error("--devices-per-process needs --processes")
    return options


if __name__ == "__main__":
    sys.exit(main())
