"""Copies a step to OUT, on any storage, and reads the copy back before it counts.

maxtext-ckpt copy runs/demo/checkpoints/400 gs://backup/demo/400
maxtext-ckpt copy runs/demo slim --params-only --dtype bfloat16
maxtext-ckpt copy runs/demo weights --params-only --format safetensors
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ....runtime.log import format_bytes
from ....runtime.storage import Location, locate
from ...output import print_json, progress_bar, say

if TYPE_CHECKING:
    from ....convert.copying import Copy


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
    parser.add_argument(
        "--format",
        choices=("step", "safetensors"),
        default="step",
        help="safetensors holds one tree's arrays",
    )
    add_file_size(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_file_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--file-mib",
        type=float,
        default=4768,  # 5 GB, as on Hugging Face's hub
        metavar="N",
        help="MiB in a safetensors file (%(default)s, or the largest tensor's size if more)",
    )


def run(args: argparse.Namespace) -> int:
    from ....convert.copying import plan_copy

    out = locate(args.out)
    copy = plan_copy(args.source, out, args.params_only, args.dtype, args.item, args.format == "safetensors")
    source = copy.original
    what = source.location
    if args.format == "safetensors" and len(source.trees) > 1:
        what = source.folder(source.state_item or "")
    return write(copy, out, f"Copied {what} to {out}", args)


def write(copy: Copy, out: Location, headline: str, args: argparse.Namespace) -> int:
    from ....convert.bundle import CONFIG_FILE

    config = None
    if args.format == "safetensors":
        with progress_bar("Writing", copy.nbytes) as bar:
            copy.write_safetensors(out, bar.update, args.file_mib * 2**20)
    else:
        with progress_bar("Writing and verifying", 2 * copy.nbytes) as bar:
            copy.write_step(out, bar.update)
        config = out / CONFIG_FILE if CONFIG_FILE in copy.loose_files else None
    if args.json:
        print_json({"checkpoint": out, "step": copy.manifest.step, "bytes": copy.nbytes, "config": config})
        return 0
    say(f"{headline} ({format_bytes(copy.nbytes)}, verified).")
    if config:
        say(f"{config} has the model's settings, and fine-tunes from it.")
    return 0
