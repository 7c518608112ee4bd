"""Compiles the trainer's programs for accelerators that are not here, and checks that they fit.

    make compile-check
    make compile-check ARGS="--target v5e-256 my_run.yml global_batch_size=512"

With no config, it checks the shipped ones and Llama 2 7B. Without libtpu, the programs for TPUs are only
lowered. The status is 0 if all fit, 1 if one does not, and 2 if a config cannot run on its target.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import pyconfig
from ..runtime.errors import UsageError

_LLAMA = "model_name=llama2-7b max_target_length=4096"
SHIPPED = [
    ("v5e-16", "tpu/one_slice.yml"),
    ("2xv5e-16", "tpu/multislice.yml"),
    ("v5e-64", f"tpu/one_slice.yml {_LLAMA}"),
    ("h100-8", "gpu/one_node.yml"),
    ("h100-32", "gpu/several_nodes.yml"),
    ("h100-8", f"gpu/one_node.yml {_LLAMA}"),
]
# The compilers must look for no device, and ask no metadata server.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    os.environ.update(_ENVIRONMENT)
    from .check import check
    from .targets import Target

    cases = [(name, options.arguments) for name in options.target] or [(x, y.split()) for x, y in SHIPPED]
    misfits, lowered = [], []
    try:
        for target, arguments in [(Target.named(name), arguments) for name, arguments in cases]:
            config, title = _config(arguments), f"{' '.join(arguments)} on {target.name}"
            compiling = not options.lower_only and (target.has_compiler or target.chip.platform != "tpu")
            print(title, flush=True)
            misfits += [] if check(config, target, compiling) else [title]
            lowered += [] if compiling else [target.name]
    except UsageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return error.exit_status
    if lowered:
        reason = "--lower-only" if options.lower_only else "libtpu is not installed"
        print(
            f"Only lowered, and not compiled ({reason}): {', '.join(dict.fromkeys(lowered))}. Their programs "
            "are valid and their figures are lower bounds. Whether they fit is not known."
        )
    print(f"FAILED: {'; '.join(misfits)}" if misfits else "PASSED")
    return 1 if misfits else 0


def _config(arguments: list[str]) -> pyconfig.Config:
    """Nothing is saved, so the config need not say where to."""
    has_place = any(argument.startswith("checkpoint_dir=") for argument in arguments)
    return pyconfig.initialize(arguments if has_place else [*arguments, "checkpoint_dir=unused"])


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m MaxText.compiling", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--target", action="append", default=[], help="such as v5e-64, 2xv5p-128 or h100-32; may be repeated"
    )
    parser.add_argument("--lower-only", action="store_true", help="use no compiler")
    parser.add_argument("arguments", nargs="*", metavar="CONFIG.yml key=value", help="as for MaxText.train")
    options = parser.parse_intermixed_args(argv)
    if bool(options.target) != bool(options.arguments):
        parser.error("give a config and a --target together, or neither")
    return options


if __name__ == "__main__":
    sys.exit(main())
