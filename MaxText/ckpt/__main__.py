"""Looks into checkpoints, checks, copies and converts them, and steers the job that writes them."""

import argparse
import importlib
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..runtime.errors import CheckpointError, explain
from ..runtime.log import log_to_console
from .output import printable

COMMANDS = {  # each with its module and its summary
    "ls": ("commands.runs.ls", "list a run's steps"),
    "inspect": ("commands.steps.inspect", "show a step's tree, mesh, config and data position"),
    "verify": ("commands.steps.verify", "read everything, and name what is damaged"),
    "diff": ("commands.steps.diff", "compare the configs, trees and values of two steps"),
    "status": ("commands.runs.status", "say whether a run is alive and saving; serves as an alert"),
    "report": ("commands.runs.report", "list a run's launches, and show where its time went"),
    "save-now": ("commands.runs.save_now", "have the running job save its next step"),
    "stop": ("commands.runs.stop", "have the running job save its next step and end"),
    "rewind": (
        "commands.runs.rewind",
        "set later steps aside, so that the run continues from an earlier one",
    ),
    "pin": ("commands.runs.pin", "keep a step from being deleted"),
    "prune": ("commands.runs.prune", "delete the steps that were set aside, and leftovers"),
    "copy": ("commands.steps.copy", "write a verified copy of a step, or of its parameters"),
    "average": ("commands.steps.average", "write the mean of several steps' parameters"),
    "export": ("commands.steps.export", "write a step as a Hugging Face model"),
    "import": ("commands.steps.import_", "turn a Hugging Face model into a checkpoint and a config"),
    "bench": ("bench", "measure saving and restoring"),
}
_NEED_DEVICES = {"bench"}
# The tool may be run beside a job, whose accelerators it must not take and whose variables it inherits.
_ALONE_ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "JAX_NUM_PROCESSES": "1", "JAX_PROCESS_ID": "0"}
_STATUSES = "Exit status: 0 fine; 1 damage, a difference or a failure; 2 something must be changed first."
_SIGPIPE = 13  # which Windows has no name for


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It quotes the arguments.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `inspect STEP | head`; Python would flush once more as it leaves
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + _SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (CheckpointError, OSError) as error:
        print("\n".join(map(printable, str(explain(error)).split("\n"))), file=sys.stderr)
        return explain(error).exit_status
    return status


def _run(arguments: list[str]) -> int:
    parser = _Parser(prog="maxtext-ckpt", description=__doc__, epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if arguments[:1] == [name]:
            if name not in _NEED_DEVICES:
                os.environ.update(_ALONE_ON_THE_CPU)
            module = importlib.import_module(f"{__package__}.{module_name}")
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(arguments)
    log_to_console(quiet=True)
    return module.run(args)


def _version() -> str:
    found = next(iter(importlib.metadata.distributions(name="maxtext-checkpointing")), None)
    return found.version if found else "(not installed)"


if __name__ == "__main__":
    sys.exit(main())
