"""Keeps a step from being deleted, by the run's retention or by `prune`. A job may be running.

maxtext-ckpt pin runs/demo 400
maxtext-ckpt pin runs/demo 400 --undo
"""

import argparse

from ....runtime.errors import UsageError
from ...output import print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    parser.add_argument("step", metavar="STEP", type=int, help="one of its steps")
    parser.add_argument("--undo", action="store_true", help="let it be deleted again")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.directory import listing, pins
    from ....checkpointing.run import requests
    from ...runs import find_run

    folder, step = find_run(args.run), args.step
    steps = listing.committed(listing.scan(folder))
    named = [x.location for x in (*steps.values(), *listing.scan_set_aside(folder)) if x.step == step]
    if step not in steps and not (args.undo and named):
        raise UsageError(f"There is no step {step} in {folder}; it has {listing.name_steps(steps)}.")
    if args.undo:
        pinned = [location for location in named if pins.is_pinned(location)]
        for location in pinned:
            pins.unpin(location)
        outcome = "is no longer pinned" if pinned else "was not pinned"
    elif not (steps[step].location.is_link or steps[step].location.is_file()):
        requests.pin(steps[step].location)
        outcome = "is pinned"
    else:
        raise UsageError(
            f"Step {step} is a link or a single file, and has no room for a pin. Copy it instead."
        )
    if args.json:
        print_json({"run": folder, "step": step, "pinned": any(map(pins.is_pinned, named))})
    else:
        say(f"Step {step} of {folder} {outcome}.")
    return 0
