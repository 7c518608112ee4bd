"""Has the job that is writing to RUN save its next step and end, waits for both, and prints the step.

The trainer ends with status 0, so that no launcher restarts it. Launch it again to continue.
"""

import argparse

from .save_now import add_arguments, ask

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    return ask(args, "stop", ", and the job has stopped")
