"""Runs the parts, and writes their results to one file. This process never touches a device."""

import argparse
import functools
import importlib.metadata
import json
import os
import pathlib
import sys
import tempfile
import time

from MaxText.runtime.storage import locate

from . import resume, speed
from .workers import Failure, Record, Setting, work

PARTS = {
    **speed.PARTS,
    "leaves": functools.partial(work, "leaves"),
    "resume": resume.check,
    "attention": functools.partial(work, "attention"),
}
_TIDYING_SECONDS = 8
_PACKAGES = ("jax", "jaxlib", "orbax-checkpoint", "tensorstore")


def main() -> int:
    parser = argparse.ArgumentParser(prog="check.sh")
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--folder", type=pathlib.Path, required=True)
    parser.add_argument("--size", choices=["full", "large", "small"], required=True)
    parser.add_argument("--seconds", type=int, required=True)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"speed", *PARTS}:
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(PARTS)}")
    for flag, folder in (("--folder", options.folder), ("--output", options.output.parent)):
        if not folder.is_dir():
            parser.error(f"{flag}: there is no folder {folder}")

    names = [x for name in options.parts or PARTS for x in (speed.PARTS if name == "speed" else [name])]
    machine, parts = {"cores": os.cpu_count()}, {}
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    report = {"size": options.size, "machine": machine, "versions": versions, "parts": parts}

    def record(name: str, figures: dict) -> None:
        parts.setdefault(name, {"passed": False}).update(figures)
        report.update(aims=speed.aims(parts), passed=all(x in parts and parts[x]["passed"] for x in names))
        locate(options.output).write_bytes(json.dumps(report, indent=2).encode() + b"\n")
        for key, value in figures.items():
            print(f"{name}: {key} {value}", flush=True)

    with tempfile.TemporaryDirectory(prefix="maxtext-check-", dir=options.folder) as folder:
        deadline = time.monotonic() + options.seconds - _TIDYING_SECONDS
        setting = Setting(pathlib.Path(folder).absolute(), options.size, deadline)
        try:
            work("machine", setting, machine.update)
        except Failure as failure:
            parser.error(str(failure))
        if machine["platform"] != "gpu" and not setting.small:
            parser.error(f"JAX runs on {machine['platform']}. Install the [cuda] extra, or use --size small")
        for name in names:
            _attempt(name, setting, functools.partial(record, name))
    for name, aim in report["aims"].items():
        print(
            f"{'Met' if aim['met'] else 'Missed'}: {name} is {aim['value']:.3g}; the aim is {aim['at_most']}."
        )
    print(f"{'PASSED' if report['passed'] else 'FAILED'} on {machine['device']}; see {options.output}.")
    return 0 if report["passed"] else 1


def _attempt(name: str, setting: Setting, record: Record) -> None:
    started = time.monotonic()
    try:
        PARTS[name](setting, record)
        result = {"passed": True}
    except Failure as failure:
        result = {"passed": False, "problem": str(failure)}
    record(result | {"seconds": round(time.monotonic() - started, 1)})


if __name__ == "__main__":
    sys.exit(main())
