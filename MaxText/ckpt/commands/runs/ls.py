"""Lists a run's steps. "good" means committed, with sound metadata; `verify` reads the arrays too."""

import argparse
import time

from ....runtime.log import format_bytes
from ...output import format_age, print_json, say, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import lease
    from ... import runs

    folder = runs.find_run(args.run)
    steps, launch = runs.summarize(folder), lease.Records(folder).running()
    writer = str(launch) if launch else None
    if args.json:
        print_json({"run": folder, "writer": writer, "steps": [vars(step) for step in steps]})
        return 0
    shares = any(step.added_bytes != step.bytes for step in steps)
    rows = [
        (
            step.step,
            step.state,
            format_bytes(step.bytes),
            *[format_bytes(step.added_bytes)] * shares,
            "-" if step.time is None else format_age(time.time() - step.time),
            "-" if step.loss is None else f"{step.loss:.4f}",
            f"{'pinned' * step.pinned} {step.note}".strip(),
        )
        for step in steps
    ]
    header = ("step", "state", "size", *["adds"] * shares, "age", "loss", "")
    say(*table([header, *rows], "><>>>" + ">" * shares) if rows else [f"{folder} has no steps yet."])
    if writer:
        say(f"A job is writing here: {writer}.")
    return 0
