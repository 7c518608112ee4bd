"""Writes a step, ours or MaxText's, as a Llama that Hugging Face's transformers loads.

maxtext-ckpt export runs/demo/checkpoints/400 demo-hf
maxtext-ckpt export gs://bucket/maxtext/0/items hf model_name=llama3.1-8b tokenizer_path=tokenizer.json
"""

import argparse

from ...output import print_json, progress_bar, say
from .copy import add_file_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help="a step, or a run for its newest step")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "flags",
        metavar="key=value",
        nargs="*",
        default=[],
        help="model and tokenizer flags that the checkpoint lacks, and the weight_dtype to write",
    )
    add_file_size(parser)
    parser.add_argument("--item", metavar="NAME", help="the one of a step's trees that holds the parameters")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....convert.exporting import Export

    job = Export(args.step, args.out, args.flags, args.item)
    with progress_bar("Exporting", job.nbytes) as bar:
        job.run(args.file_mib * 2**20, bar.update)
    if args.json:
        written = {"model": job.out, "files": job.out.children(), "weight_dtype": job.config.weight_dtype}
        print_json({"checkpoint": job.stored.location, **written})
        return 0
    say(f"Exported {job.stored.location} to {job.out}, in {job.config.weight_dtype}.")
    if not job.tokenizer:
        say("No tokenizer was written. tokenizer_path=FOLDER adds one.")
    return 0
