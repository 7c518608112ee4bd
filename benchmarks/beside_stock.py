"""The same program on stock Orbax and on this module: python -m benchmarks.beside_stock [orbax] [maxtext]

orbax    a program for Orbax's CheckpointManager, in which one import changes
maxtext  Google's MaxText, stock and as MaxText.upstream. In the environment of `make test-maxtext`:
         tests/upstream/isolated.sh .venv-maxtext/bin/python -m benchmarks.beside_stock maxtext

Each launch is a new process, which resumes the launch before it from the page cache, and saves twice.
The contenders take turns.
"""

import argparse
import json
import pathlib
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence

from benchmarks.support.command import parser_for, show
from MaxText.runtime.log import format_bytes
from tests.support import maxtext as theirs
from tests.support.processes import run_job

Launch = Callable[[str, pathlib.Path, int], str]
"""Takes a contender, its folder and the launch's number. Returns its output, with each save's figures."""

DEVICES = 8
WORKLOADS = ("large", "small")
ROWS = (
    ("restore", 0, "restore"),
    ("first save", 0, "save"),
    ("its pause", 0, "pause"),
    ("second save", 1, "save"),
    ("its pause", 1, "pause"),
)


def orbax(args: argparse.Namespace) -> None:
    for workload in [args.workload] if args.workload else WORKLOADS:

        def launch(contender: str, folder: pathlib.Path, number: int, workload: str = workload) -> str:
            command = ["-m", "benchmarks.support.orbax_program", contender, folder, workload, args.scale]
            (result,) = run_job(command, devices=DEVICES, timeout=3600)
            assert result.returncode == 0, result.stderr
            return result.stdout

        compare(args, "An Orbax program", ("ours", "stock", "raw"), launch)


def maxtext(args: argparse.Namespace) -> None:
    if not theirs.installed_at():
        raise SystemExit("Google's MaxText is not installed for this Python. See --help.")
    model = {
        "base_emb_dim": 512,
        "base_mlp_dim": 2048,
        "base_num_query_heads": 8,
        "base_num_kv_heads": 8,
        "head_dim": 64,
        "base_num_decoder_layers": max(1, round(8 * args.scale)),
        "vocab_size": max(256, round(125 * args.scale) * 256),
        "per_device_batch_size": 1,
        "max_target_length": 8,
    }

    def launch(contender: str, folder: pathlib.Path, number: int) -> str:
        run = theirs.Run(folder, checkpoint_period=1, jax_cache_dir=folder / "cache", **model)
        return run.launch(["-m", "benchmarks.support.timed_maxtext", contender], steps=2 * number + 2)

    compare(args, "Google's MaxText", ("ours", "stock"), launch)


def compare(args: argparse.Namespace, title: str, contenders: Sequence[str], launch: Launch) -> None:
    """The first launch has nothing to restore, and gives no figures."""
    samples: dict[str, list[list[dict[str, float]]]] = {contender: [] for contender in contenders}
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        for number in range(args.repeats + 1):
            for contender in contenders if number % 2 else reversed(contenders):
                printed = launch(contender, pathlib.Path(folder, contender), number)
                saves = [json.loads(line) for line in re.findall(r"^figures: (.*)", printed, re.MULTILINE)]
                assert [save["step"] for save in saves] == [2 * number, 2 * number + 1], printed
                samples[contender] += [saves] if number else []

    def cell(contender: str, save: int, key: str) -> str:
        values, ours = ([each[save][key] for each in samples[name]] for name in (contender, "ours"))
        median = statistics.median(values)
        return f"{median:.3f} [{min(values):.3f}-{max(values):.3f}] ({median / statistics.median(ours):.1f})"

    rows = [[name, *(cell(each, save, key) for each in contenders)] for name, save, key in ROWS]
    state = f"{format_bytes(saves[0]['bytes'])} in {saves[0]['arrays']} arrays"
    legend = f"seconds, medians of {args.repeats} [range] (over ours)"
    show(f"{title}, {state}; {legend}", [["", *contenders], *rows])


def main() -> None:
    parts = {"orbax": orbax, "maxtext": maxtext}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of the states' sizes (1)")
    parser.add_argument(
        "--workload", choices=WORKLOADS, help="for orbax: 32 large arrays, or 1,000 small ones"
    )
    parser.add_argument("--repeats", type=int, default=3, help="launches of each after the first (3)")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="a folder on the disk to use")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
