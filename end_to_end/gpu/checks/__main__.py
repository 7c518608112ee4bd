"""Runs the parts, and writes their results to one file. This process never touches a device."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import sys
import tempfile
import time

from . import resume, speed
from .workers import Failure, Setting, work

PARTS = {
    "leaves": lambda setting: work("leaves", setting),
    "resume": resume.check,
    "attention": lambda setting: work("attention", setting),
    "speed": speed.compare,
}
_PACKAGES = ("jax", "jaxlib", "orbax-checkpoint", "tensorstore")


def main() -> int:
    parser = argparse.ArgumentParser(prog="check.sh")
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--folder", type=pathlib.Path, required=True)
    parser.add_argument("--size", choices=["full", "small"], required=True)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(PARTS)}")
    for flag, folder in (("--folder", options.folder), ("--output", options.output.parent)):
        if not folder.is_dir():
            parser.error(f"{flag}: there is no folder {folder}")

    with tempfile.TemporaryDirectory(prefix="maxtext-check-", dir=options.folder) as folder:
        setting = Setting(pathlib.Path(folder).absolute(), options.size == "small")
        machine = work("machine", setting) | {"cores": os.cpu_count()}
        if machine["platform"] != "gpu" and not setting.small:
            parser.error(f"JAX runs on {machine['platform']}. Install the [cuda] extra, or use --size small")
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        names, parts = options.parts or PARTS, {}
        report = {"size": options.size, "machine": machine, "versions": versions, "parts": parts}
        for name in names:
            parts[name] = _attempt(name, setting)
            report["passed"] = all(x in parts and parts[x]["passed"] for x in names)  # it may be cut short
            options.output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    print(f"{'PASSED' if report['passed'] else 'FAILED'} on {machine['device']}; see {options.output}.")
    return 0 if report["passed"] else 1


def _attempt(name: str, setting: Setting) -> dict:
    print(f"== {name}", flush=True)
    started = time.monotonic()
    try:
        result = {"passed": True, **PARTS[name](setting)}
    except Failure as failure:
        result = {"passed": False, "problem": str(failure)}
    result["seconds"] = round(time.monotonic() - started, 1)
    print(f"{name} {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s.", flush=True)
    if not result["passed"]:
        print(result["problem"], file=sys.stderr, flush=True)
    return result


if __name__ == "__main__":
    sys.exit(main())
