"""Shows a step: its trees, mesh, config and data position. Arrays are read only for --stats.

maxtext-ckpt inspect runs/demo/checkpoints/400
maxtext-ckpt inspect runs/demo --stats 'params/*/mlp/*'
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import json
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ....runtime.errors import UsageError
from ....runtime.log import format_bytes
from ...output import count, print_json, printable, say, table

if TYPE_CHECKING:
    from ....checkpointing import Checkpoint, Leaf

_FROM_MANIFEST = (
    *("time", "run_id", "launch_id", "resumed_from", "process_count", "mesh"),
    *("metrics", "metadata", "versions", "config"),
)
_WIDTH = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "step", metavar="STEP", help="a step, its items, a run for its newest step, or safetensors"
    )
    parser.add_argument(
        "--stats",
        metavar="LEAF",
        nargs="*",
        help="show statistics of these arrays instead: paths, subtrees or patterns (none: all)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing import open_checkpoint
    from ....checkpointing.format.checkpoint import state_among
    from ...values import all_leaves

    stored = open_checkpoint(args.step)
    leaves = all_leaves(stored, state_among(stored.trees))
    if args.stats is None:
        report, lines = _describe(stored, leaves), _description_lines
    else:
        report, lines = _measure(stored, leaves, args.stats or ["*"]), _statistics_lines
    if args.json:
        print_json({"path": stored.location, "step": stored.step, **report})
    else:
        say(stored.location, *lines(report))
    return 0


def _describe(stored: Checkpoint, leaves: dict[str, Leaf]) -> dict[str, Any]:
    return {
        "foreign": stored.manifest is None,
        **{field: getattr(stored.manifest, field, None) for field in _FROM_MANIFEST},
        "data_position": _data_position(stored),
        "leaves": [_describe_leaf(path, leaf) for path, leaf in leaves.items()],
    }


def _describe_leaf(path: str, leaf: Leaf) -> dict[str, Any]:
    return {
        "path": path,
        "item": leaf.item,
        "type": leaf.type_name,
        "shape": leaf.shape,
        "dtype": leaf.dtype,
        "bytes": leaf.nbytes,
        "sharding": leaf.sharding,
        "chunk_shape": leaf.chunk_shape,
        "value": leaf.text,
    }


def _data_position(stored: Checkpoint) -> dict[str, Any] | None:
    from ....checkpointing.directory.finding import naming_damage
    from ....data import describe_position

    with naming_damage(stored.location):
        states = stored.data_states()
    return None if states is None else {"summary": describe_position(states), "states": states}


def _description_lines(report: dict[str, Any]) -> Iterator[str]:
    if report["foreign"]:
        yield "Written by another program: it has no config and no checksums."
    else:
        resumed = "" if report["resumed_from"] is None else f", resumed from step {report['resumed_from']}"
        facts = {
            "saved": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(report["time"])),
            "run": f"{report['run_id']}, launch {report['launch_id']}{resumed}",
            "processes": report["process_count"],
            **{name: " ".join(_pairs(report[name])) for name in ("mesh", "metrics", "versions")},
            "metadata": report["metadata"] and _brief(report["metadata"]),
        }
        yield from table([fact for fact in facts.items() if fact[1]], indent="  ")

    leaves = report["leaves"]
    yield from ("", f"Tree: {count(len(leaves), 'value')}, {format_bytes(sum(x['bytes'] for x in leaves))}")
    rows = (
        (
            x["path"],
            x["type"],
            format_bytes(x["bytes"]),
            x["sharding"] if x["value"] is None else _brief(x["value"]),
        )
        for x in leaves
    )
    yield from table(rows, "<<>", indent="  ")

    position = report["data_position"]
    yield from ("", "Data position:" if position else "Data position: none")
    if position:
        yield from (f"  {line}" for line in position["summary"])
        yield f"  process 0 of {len(position['states'])}: {_brief(position['states'][0])}"
    if report["config"]:
        yield from ("", "Config:")
        pairs = printable("  ".join(_pairs(report["config"])))
        yield from textwrap.wrap(
            pairs,
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _pairs(values: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in (values or {}).items()]


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _measure(stored: Checkpoint, leaves: dict[str, Leaf], patterns: list[str]) -> dict[str, Any]:
    from ....checkpointing.arrays.tree import dotted
    from ... import values

    def matches(path: str, pattern: str) -> bool:
        name, pattern = dotted(path), dotted(pattern.rstrip("/"))
        return f"{name}.".startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)

    arrays = [path for path, leaf in leaves.items() if leaf.has_chunks]
    for pattern in patterns:
        if not any(matches(path, pattern) for path in arrays):
            raise UsageError(
                f"No array in {stored.location} matches {pattern!r}. Without --stats, all are listed."
            )
    paths = [path for path in arrays if any(matches(path, pattern) for pattern in patterns)]
    measure = functools.partial(values.statistics, stored)
    found = values.measure_all([leaves[path] for path in paths], measure, "Reading")
    return {"statistics": {path: vars(each) for path, each in zip(paths, found, strict=True)}}


def _statistics_lines(report: dict[str, Any]) -> Iterator[str]:
    rows = [
        (path, *(f"{value:.6g}" if isinstance(value, float) else value for value in found.values()))
        for path, found in report["statistics"].items()
    ]
    header = ("", *next(iter(report["statistics"].values())))
    yield from table([header, *rows], "<" + ">" * len(header), indent="  ")
