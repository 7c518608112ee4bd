"""Compares the legs of an interrupted run, in order, with a run that never stopped. All are metrics files."""

import argparse
import json
import math
import pathlib
import sys
from typing import NamedTuple


class Step(NamedTuple):
    number: int
    digest: str
    loss: float


class Difference(Exception):
    """The interrupted run is not the uninterrupted one."""


def read_steps(file: pathlib.Path) -> list[Step]:
    records = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [
        Step(record["step"], record["data/batch_digest"], float(record["learning/loss"]))
        for record in records
        if "learning/loss" in record
    ]


def compare(leg: list[Step], first: int, reference: dict[int, Step], tolerance: float) -> float:
    """Checks a leg that is due at step `first`; returns the largest relative difference of a loss."""
    if not leg:
        raise Difference("it trained no step")
    largest = 0.0
    for number, step in enumerate(leg, first):
        if step.number != number:
            raise Difference(f"it trained step {step.number} where step {number} was due")
        if number not in reference:
            raise Difference(f"the uninterrupted run has no step {number}")
        wanted = reference[number]
        if step.digest != wanted.digest:
            raise Difference(f"step {number} had the batch {step.digest}, not {wanted.digest}")
        if not (math.isfinite(step.loss) and math.isclose(step.loss, wanted.loss, rel_tol=tolerance)):
            raise Difference(f"step {number} had the loss {step.loss!r}, not {wanted.loss!r}")
        largest = max(largest, abs(step.loss - wanted.loss) / (abs(wanted.loss) or 1))
    return largest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=pathlib.Path)
    parser.add_argument("--exact", type=pathlib.Path, nargs="+", required=True, help="legs on the same mesh")
    parser.add_argument("--close", type=pathlib.Path, nargs="*", default=[], help="later legs on another")
    parser.add_argument("--tolerance", type=float, default=0.0, help="relative, for the losses of --close")
    options = parser.parse_args()

    reference = {step.number: step for step in read_steps(options.reference)}
    first = 0
    for file in options.exact + options.close:
        leg = read_steps(file)
        try:
            largest = compare(leg, first, reference, options.tolerance if file in options.close else 0.0)
        except Difference as difference:
            print(f"FAILED: {file.stem}: {difference}.", file=sys.stderr)
            return 1
        losses = f"losses within {largest:.1e}" if largest else "same losses"
        print(f"{file.stem}: steps {first} to {leg[-1].number}, same batches, {losses}")
        first += len(leg)
    print("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
