"""Has the job that is writing to RUN save its next step, waits until that is committed, and prints it.

The request travels through the run's folder, so this works from any machine that can write there.
"""

import argparse
from typing import Literal

from ...output import print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    parser.add_argument(
        "--timeout", type=seconds, default=1800, metavar="S", help="how long to wait for a live job (1800)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    return ask(args, "save")


def ask(args: argparse.Namespace, request: Literal["save", "stop"], ending: str = "") -> int:
    from ....checkpointing.run import steering
    from ...runs import find_job

    folder = find_job(args.run)
    step = steering.ask(folder, request, args.timeout)
    if args.json:
        print_json({"run": folder, "step": step})
    else:
        say(f"Saved step {step} in {folder}{ending}.")
    return 0


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)
