"""Sets the steps after STEP aside, so that the next launch continues from STEP. Nothing is deleted.

maxtext-ckpt rewind runs/demo 300
maxtext-ckpt rewind runs/demo 300 --skip 50
maxtext-ckpt rewind runs/demo --undo
"""

import argparse

from ....runtime.errors import UsageError
from ...output import print_json, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("step", metavar="STEP", type=int, nargs="?", help="the step to continue from")
    what.add_argument("--undo", action="store_true", help="bring back the steps of the last rewind")
    parser.add_argument("--skip", metavar="N", type=int, help="never train on the N batches after STEP")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import Conventions, View, rewinding
    from ...runs import find_run

    if args.undo and args.skip is not None:
        raise UsageError("--undo takes back the last rewind with its --skip, and takes no --skip of its own.")
    folder = find_run(args.run)
    if args.undo:
        moved = {step: folder / str(step) for step in rewinding.undo_rewind(folder)}
    else:
        moved = rewinding.rewind(folder, args.step, args.skip)
    history = View(folder, Conventions()).history
    newest, skipped = max(history.steps, default=None), history.skips.after(history.newest)
    if args.json:
        print_json({"run": folder, "continues_from": newest, "moved": moved, "skips": skipped})
    else:
        say(*(f"Moved step {step} to {target}" for step, target in moved.items()))
        hint = " `rewind RUN --undo` takes this back." if (moved or args.skip) and not args.undo else ""
        without = f", without the next {skipped:,} of its batches" * bool(skipped)
        say(f"The next launch continues from step {newest}{without}.{hint}")
    return 0
