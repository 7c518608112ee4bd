"""Writes the mean of several steps' parameters to OUT, which works as load_parameters_path and for export.

maxtext-ckpt average runs/demo/checkpoints/{300,350,400} averaged
"""

import argparse

from ....runtime.errors import UsageError
from ....runtime.storage import locate
from . import copy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("steps", metavar="STEP", nargs="+", help="two or more steps of one model")
    copy.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ....convert.copying import plan_average

    if len(args.steps) < 2:
        raise UsageError(f"Name at least two steps, and then a new folder. Here that would be {args.out}.")
    out = locate(args.out)
    mean = plan_average(args.steps, out, args.dtype, args.item)
    return copy.write(mean, out, f"Averaged {len(args.steps)} steps into {out}", args)
