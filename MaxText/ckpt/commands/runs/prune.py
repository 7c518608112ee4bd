"""Deletes the steps in RUN's set_aside/, and the unfinished ones that killed jobs have left.

The run's own steps, pinned steps and whatever another program wrote stay. A rewind can no longer be undone
afterwards. --dry-run shows what would go.
"""

import argparse

from ....runtime.log import format_bytes
from ...output import count, print_json, progress_bar, say, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    parser.add_argument("--dry-run", action="store_true", help="show what would be deleted, and keep it")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import Pruning
    from ...runs import find_run

    folder = find_run(args.run)
    pruning = Pruning(folder)
    unwanted = [spare for spare in pruning.spares if not spare.kept_because]
    total = sum(spare.nbytes for spare in unwanted)
    if not args.json and pruning.spares:
        rows = [
            (
                "keep" if x.kept_because else "delete",
                x.folder.location.path.removeprefix(f"{folder.path}/"),
                format_bytes(x.nbytes),
                x.kept_because or "",
            )
            for x in pruning.spares
        ]
        say(*table(rows, "<<>"))
    with progress_bar("Deleting", total) as bar:
        for spare in () if args.dry_run else unwanted:
            pruning.delete(spare)
            bar.update(spare.nbytes)
    if args.json:
        deleted = [{"path": x.folder.location, "bytes": x.nbytes} for x in unwanted]
        kept = [
            {"path": x.folder.location, "because": x.kept_because} for x in pruning.spares if x.kept_because
        ]
        print_json({"run": folder, "dry_run": args.dry_run, "deleted": deleted, "kept": kept})
    elif unwanted:
        verb = "Would delete" if args.dry_run else "Deleted"
        say(f"{verb} {count(len(unwanted), 'folder')}, which frees {format_bytes(total)}.")
    else:
        say(f"There is nothing to delete in {folder}.")
    return 0
