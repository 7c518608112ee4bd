"""Measures saves and restores on a storage, with CPU processes in place of accelerator hosts.

It writes only below a new folder inside DIRECTORY, checks all that it restores, and removes that folder.
For one process on each of many machines, run it on all of them with JAX_COORDINATOR_ADDRESS,
JAX_NUM_PROCESSES and JAX_PROCESS_ID set.
"""

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import pathlib
from collections.abc import Callable

from ...runtime.errors import UsageError
from ...runtime.job import cluster
from .driver import measure
from .period import suggest_periods
from .results.table import render
from .settings import MODES, Settings

__all__ = ["Settings", "add_arguments", "measure", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, number = _positive(int), _positive(float)
    parser.add_argument(
        "directory", metavar="DIRECTORY", help="a folder that all hosts share, or a bucket's URL"
    )

    add = parser.add_argument_group("the state").add_argument
    add(
        "--workload",
        default=Settings.workload,
        help="large (1 GiB in 32 arrays; the default), small (1,000 arrays of 16 KiB), or a model_name "
        "such as smollm2-135m, with Adam",
    )
    add(
        "--scale",
        type=number,
        default=Settings.scale,
        help="multiplies large's bytes, small's arrays, or a model's layers and vocabulary",
    )
    add("--arrays", type=count, metavar="N", help="how many arrays large or small has before scaling")
    add("--unscanned", action="store_true", help="keep each layer of a model in arrays of its own")
    add(
        "--values",
        choices=("normal", "bits"),
        default=Settings.values,
        help="normal noise, which compresses as little as weights do (the default), or random bits",
    )

    add = parser.add_argument_group("the cluster").add_argument
    add("--hosts", type=count, metavar="N", help="processes to start on this machine (1)")
    add("--devices", type=count, default=Settings.devices, metavar="D", help="devices of each host (8)")
    add("--slices", type=count, default=Settings.slices, metavar="S", help="replicas of the state (1)")

    add = parser.add_argument_group("the measurement").add_argument
    add("--compare", action="store_true", help="also run stock Orbax, and plain files as the floor")
    add("--torch", action="store_true", help="also run PyTorch's distributed checkpoint, on one host's disk")
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        help="restore modes (all if several hosts form several slices, else direct); "
        "direct alone runs without XLA collectives",
    )
    add(
        "--other-mesh",
        type=count,
        nargs=3,
        metavar=("DATA", "FSDP", "TENSOR"),
        help="also restore onto a mesh of these sizes",
    )
    add(
        "--fresh",
        type=int,
        choices=range(100),
        default=Settings.fresh,
        metavar="N",
        help="rounds in which every save and restore has new processes (3)",
    )
    add("--repeats", type=count, default=Settings.repeats, metavar="N", help="rounds after a warm-up (3)")
    add(
        "--set",
        action="append",
        default=[],
        dest="flags",
        metavar="FLAG=VALUE",
        help="a checkpoint or model flag of base.yml; may be repeated",
    )

    add = parser.add_argument_group("the report").add_argument
    add("--failures-per-day", type=number, default=1.0, metavar="F", help="of the whole job (1)")
    add("--json", type=pathlib.Path, metavar="FILE", help="write the medians and every sample")
    add("--chart", type=pathlib.Path, metavar="FILE.png", help="draw the times; needs the [bench] extra")


def run(args: argparse.Namespace) -> int:
    settings = _settings(args)
    _check_outputs(args.json, args.chart)
    report = measure(args.directory, settings)
    if report is None:
        return 0
    periods = suggest_periods(report, args.failures_per_day)
    print(render(report, periods))
    if args.json:
        content = dataclasses.asdict(report) | {
            "results": [dataclasses.asdict(result) for result in report.results()],
            "fresh_results": [dataclasses.asdict(result) for result in report.fresh.results()],
            "periods": [dataclasses.asdict(period) for period in periods],
        }
        args.json.write_text(json.dumps(content, indent=1) + "\n")
    if args.chart:
        from .results.chart import draw

        draw(report.fresh if settings.fresh else report, args.chart)
    return 0


def _settings(args: argparse.Namespace) -> Settings:
    hosts = args.hosts or 1
    if job := cluster.detect(os.environ):
        if args.hosts not in (None, job.process_count):
            raise UsageError(
                f"--hosts is {args.hosts}, but this is one of {job.process_count} processes ({job.source})."
            )
        hosts = job.process_count
    modes = args.modes or (MODES if hosts > 1 and args.slices > 1 else Settings.modes)
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    given.update(hosts=hosts, modes=[mode for mode in MODES if mode in modes])
    return Settings(**given)


def _check_outputs(json_file: pathlib.Path | None, chart: pathlib.Path | None) -> None:
    """Now, rather than after minutes of measuring."""
    for file in filter(None, (json_file, chart)):
        if file.is_dir() or not os.access(file.parent, os.W_OK):
            raise UsageError(f"{file} cannot be written. Name a file in a folder that exists.")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart {chart} must end in .png, .svg or .pdf.")
    if chart and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib: install this package with its [bench] extra.")


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("it must be above 0")
        return kind(text)

    return number
