"""Sets the steps after STEP aside, so that the next launch continues from STEP. Nothing is deleted.

maxtext-ckpt rewind runs/demo 300
maxtext-ckpt rewind runs/demo --undo
"""

import argparse

from .output import print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("step", metavar="STEP", type=int, nargs="?", help="the step to continue from")
    what.add_argument("--undo", action="store_true", help="bring back the steps of the last rewind")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ..checkpointing.directory import listing
    from ..checkpointing.tiers import rewinding
    from .runs import find_run

    folder = find_run(args.run)
    if args.undo:
        moved = {step: folder / str(step) for step in rewinding.undo_rewind(folder)}
    else:
        moved = rewinding.rewind(folder, args.step)
    newest = max(listing.committed(listing.scan(folder)), default=None)
    if args.json:
        print_json({"run": folder, "continues_from": newest, "moved": moved})
    else:
        say(*(f"Moved step {step} to {target}" for step, target in moved.items()))
        hint = " `rewind RUN --undo` takes this back." if moved and not args.undo else ""
        say(f"The next launch continues from step {newest}.{hint}")
    return 0
