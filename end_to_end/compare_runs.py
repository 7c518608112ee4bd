"""Compares the metrics file of an interrupted run with that of a run that never stopped."""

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


def read_steps(file: pathlib.Path) -> list[Step]:
    records = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [
        Step(record["step"], record["data/batch_digest"], float(record["learning/loss"]))
        for record in records
        if "learning/loss" in record
    ]


def first_difference(run: list[Step], reference: list[Step], other_mesh: int, tolerance: float) -> str | None:
    """Losses must be equal before the step `other_mesh`, and within the relative `tolerance` from it on."""
    if not other_mesh < len(run) <= len(reference):
        return f"the interrupted run has {len(run)} steps, and the uninterrupted one {len(reference)}"
    for step, wanted in zip(run, reference, strict=False):
        allowed = tolerance if step.number >= other_mesh else 0.0
        if step.number != wanted.number:
            return f"step {step.number} is recorded where step {wanted.number} is due"
        if step.digest != wanted.digest:
            return f"step {step.number} had the batch {step.digest}, not {wanted.digest}"
        if not math.isclose(step.loss, wanted.loss, rel_tol=allowed):
            return f"step {step.number} had the loss {step.loss!r}, not {wanted.loss!r}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interrupted", type=pathlib.Path)
    parser.add_argument("uninterrupted", type=pathlib.Path)
    parser.add_argument("--other-mesh-from", type=int, required=True, metavar="STEP")
    parser.add_argument("--tolerance", type=float, required=True, help="relative, on the other mesh")
    options = parser.parse_args()

    run, reference = read_steps(options.interrupted), read_steps(options.uninterrupted)
    border = options.other_mesh_from
    if difference := first_difference(run, reference, border, options.tolerance):
        print(f"FAILED: {difference}.", file=sys.stderr)
        return 1
    largest = max(abs(step.loss / wanted.loss - 1) for step, wanted in zip(run, reference, strict=False))
    print(f"Steps 0 to {border - 1}, on the same mesh: the same batches and the same losses.")
    print(
        f"Steps {border} to {len(run) - 1}, on the other: the same batches, and losses within {largest:.1e}."
    )
    print("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
