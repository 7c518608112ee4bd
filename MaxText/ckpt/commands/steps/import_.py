"""Turns a Hugging Face Llama into a parameters checkpoint, with a config that trains from it.

maxtext-ckpt import HuggingFaceTB/SmolLM2-135M-Instruct smol
maxtext-train smol/config.yml grain_train_files=my_text.txt
"""

import argparse
import shlex

from ...output import print_json, progress_bar, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder of safetensors, or a hub name: OWNER/MODEL"
    )
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "flags",
        metavar="key=value",
        nargs="*",
        default=[],
        help="weight_dtype (float32), and scan_layers (false) for the stored layers",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....convert.bundle import CONFIG_FILE
    from ....convert.importing import Import

    job = Import(args.source, args.out, args.flags, args.revision)
    with progress_bar("Importing and verifying", 2 * job.nbytes) as bar:
        job.run(bar.update)
    step, config = job.out / "0", job.out / CONFIG_FILE
    if args.json:
        print_json({"checkpoint": step, "config": config, "weight_dtype": job.config.weight_dtype})
    else:
        say(
            f"Imported {args.source} as {step}, in {job.config.weight_dtype}. To fine-tune it:",
            f"  python -m MaxText.train {shlex.quote(str(config))} run_name=NAME grain_train_files=FILES",
        )
    return 0
