"""Reads all of a step, or of every step of a run, and names each damaged file and leaf.

Exit status 1 if there is any damage. Nothing is changed.
"""

import argparse
from typing import Any

from ....runtime.log import format_bytes
from ....runtime.storage import Location, locate
from ...output import EXIT_FOUND, count, print_json, progress_bar, say

_BAD = {"damaged": "damaged", "doubtful": "in doubt"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a step, its items, or a run for all of its steps")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    reports = []
    for step in _steps(args.path):
        reports.append(report := _verify(step))
        if not args.json:
            say(*_lines(report), *(f"  {doubt}" for doubt in report["doubts"]))
    damaged = [report for report in reports if report["state"] in _BAD]
    if args.json:
        print_json({"damaged": bool(damaged), "steps": reports})
    elif len(reports) > 1:
        what = " or ".join(sorted({_BAD[report["state"]] for report in damaged})) or "damaged"
        say(f"{len(damaged) or 'None'} of {len(reports)} steps {'is' if len(damaged) < 2 else 'are'} {what}.")
    return EXIT_FOUND if damaged else 0


def _steps(path: str) -> list[Location]:
    from ....checkpointing.directory import finding, listing

    newest, named = finding.find(path), locate(path)
    if newest.parent not in (named, named / "checkpoints"):
        return [newest]
    return [folder.location for folder in listing.committed(listing.scan(newest.parent)).values()]


def _verify(step: Location) -> dict[str, Any]:
    from ....checkpointing.directory import listing
    from ....checkpointing.restoring.verify import Doubt, Verification

    verification = Verification(step)
    with progress_bar(f"Verifying {step}", verification.nbytes) as bar:
        damage = verification.run(bar.update)
    state = "doubtful" if all(isinstance(found, Doubt) for found in damage) else "damaged"
    state = state if damage else "good"
    if damage and (not ((names := step.children()) or step.is_file()) or listing.is_unfinished(step, names)):
        state, damage = "deleted", []  # by the retention of a job that is running
    return {
        "path": step,
        "state": state,
        "checksums": verification.has_checksums,
        "arrays": len(verification.arrays),
        "bytes": verification.nbytes,
        "damage": [vars(found) for found in damage],
        "doubts": verification.doubts,
    }


def _lines(report: dict[str, Any]) -> list[str]:
    path, size = report["path"], f"{count(report['arrays'], 'array')}, {format_bytes(report['bytes'])}"
    if report["state"] == "deleted":
        return [f"{path} was deleted while it was being read."]
    if report["state"] == "good" and report["checksums"]:
        return [f"{path} is good: every checksum matches ({size})."]
    if report["state"] == "good":
        return [
            f"{path} can be read ({size}), but another program wrote all or part of it, with no checksums to "
            "check. A changed value would go unnoticed."
        ]
    lines, current = [f"{path} is {_BAD[report['state']]}:"], None
    for found in report["damage"]:
        file, leaf, problem = found["file"], found["leaf"], found["problem"]
        if file and leaf and file != current:
            lines.append(f"  in {file}:")
        current = leaf and file
        named = problem if not leaf or leaf in problem else f"{leaf}: {problem}"
        lines.append(f"{'    ' if current else '  '}{named}")
    return lines
