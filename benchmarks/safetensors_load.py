"""Loading safetensors onto 8 devices: python -m benchmarks.safetensors_load [rows] [columns]

rows, columns  the axis on which every matrix is split

The contenders are this module, stock Orbax's loader, and the safetensors package with jax.device_put. Each
load is a new process that reads from the page cache, and the contenders take turns.
"""

import argparse
import json
import pathlib
import resource
import statistics
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from benchmarks.support.command import parser_for, show
from MaxText import checkpointing
from tests.support.processes import run_job

DEVICES, SHAPE = 8, (2048, 4096)
SPECS = {"rows": jax.P("x"), "columns": jax.P(None, "x")}


def _stock(file: str, template: dict[str, Any]) -> Any:
    with ocp.v1.Context(checkpoint_layout=ocp.v1.options.CheckpointLayout.SAFETENSORS):
        return ocp.v1.load(file, template)


def _package(file: str, template: dict[str, Any]) -> Any:
    with safetensors.safe_open(file, "numpy") as opened:
        return {name: jax.device_put(opened.get_tensor(name), x.sharding) for name, x in template.items()}


CONTENDERS = {"ours": checkpointing.load, "stock Orbax": _stock, "safetensors": _package}


def measure(contender: str, file: str, split: str) -> None:
    sharding = jax.NamedSharding(jax.make_mesh((DEVICES,), ("x",)), SPECS[split])
    template = {name: x.update(sharding=sharding) for name, x in checkpointing.describe(file).items()}
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    loaded = jax.block_until_ready(CONTENDERS[contender](file, template))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert np.array_equal(loaded["layers.1.weight"], _tensor(1))
    print(json.dumps({"seconds": seconds, "MiB": (peak - before) / 1024}))


def _tensor(number: int) -> np.ndarray:
    return np.random.default_rng(number).random(SHAPE, np.float32)


def write(file: str, count: str) -> None:
    safetensors.numpy.save_file({f"layers.{n}.weight": _tensor(n) for n in range(int(count))}, file)


def _in_a_process(*arguments: object) -> str:
    """A child starts with its parent's peak of memory, so the parent holds no array."""
    (result,) = run_job(["-m", "benchmarks.safetensors_load", *arguments], devices=DEVICES)
    assert result.returncode == 0, result.stderr
    return result.stdout


def compare(args: argparse.Namespace, file: pathlib.Path, split: str) -> None:
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(args.repeats):
        for name, found in samples.items():
            found.append(json.loads(_in_a_process("--measure", name, file, split)))

    def cell(values: list[float], digits: int) -> str:
        return f"{statistics.median(values):.{digits}f} [{min(values):.{digits}f}-{max(values):.{digits}f}]"

    rows = [
        [name, cell([x["seconds"] for x in found], 2), cell([x["MiB"] for x in found], 0)]
        for name, found in samples.items()
    ]
    title = f"{file.stat().st_size / 2**20:.0f} MiB split by {split}; medians of {args.repeats} [range]"
    show(title, [["", "seconds", "MiB added"], *rows])


def main() -> None:
    if child := {"--measure": measure, "--write": write}.get("".join(sys.argv[1:2])):
        return child(*sys.argv[2:])
    parser = parser_for(__doc__, SPECS)
    parser.add_argument("--tensors", type=int, default=32, help="of 32 MiB each (32)")
    parser.add_argument("--repeats", type=int, default=3, help="loads by each contender (3)")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="a folder on the disk to use")
    args = parser.parse_args()
    if args.repeats < 1 or args.tensors < 2:
        parser.error("--repeats must be 1 or more, and --tensors 2 or more")
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        _in_a_process("--write", file := pathlib.Path(folder, "model.safetensors"), args.tensors)
        for split in args.parts:
            compare(args, file, split)
    return None


if __name__ == "__main__":
    main()
