"""Copies a step to OUT, on any storage, and reads the copy back before it counts.

maxtext-ckpt copy runs/demo/checkpoints/400 gs://backup/demo/400
maxtext-ckpt copy runs/demo slim --params-only --dtype bfloat16
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ....runtime.log import format_bytes
from ....runtime.storage import Location, locate
from ...output import print_json, progress_bar, say

if TYPE_CHECKING:
    from ....convert.rewriting import Rewrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SRC", help="a step, its items, a run for its newest step, or safetensors"
    )
    parser.add_argument("--params-only", action="store_true", help="leave out all but the parameters")
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, which becomes the checkpoint")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="the type for arrays of floats"
    )
    parser.add_argument("--item", metavar="NAME", help="take only this one of a step's trees")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....convert.copying import plan_copy

    out = locate(args.out)
    rewrite = plan_copy(args.source, out, args.params_only, args.dtype, args.item)
    return write(rewrite, out, f"Copied {rewrite.model.location} to {out}", args.json)


def write(rewrite: Rewrite, out: Location, headline: str, as_json: bool) -> int:
    from ....convert.bundle import CONFIG_FILE

    rewrite.write(out, progress_bar)
    config = out / CONFIG_FILE if CONFIG_FILE in rewrite.loose_files else None
    if as_json:
        print_json(
            {"checkpoint": out, "step": rewrite.manifest.step, "bytes": rewrite.nbytes, "config": config}
        )
        return 0
    say(f"{headline} ({format_bytes(rewrite.nbytes)}, verified).")
    if config:
        say(f"{config} has the model's settings, and fine-tunes from it.")
    return 0
