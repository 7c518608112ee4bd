"""Has the job that is writing to RUN save its next step and end, waits for both, and prints the step.

The trainer ends with status 0, so that no launcher restarts it. Launch it again to continue.
"""

import argparse

from ...output import print_json, say
from .save_now import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import steering
    from ...runs import find_job

    folder = find_job(args.run)
    step = steering.ask(folder, "stop", args.timeout)
    if args.json:
        print_json({"run": folder, "step": step})
    else:
        say(f"Saved step {step} in {folder}, and the job has stopped.")
    return 0
