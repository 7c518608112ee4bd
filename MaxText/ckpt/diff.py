"""Compares two steps: their configs, their trees, and every value that both hold.

Exit status 0 if the states are the same bit for bit, whatever their configs and meshes; else 1.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .output import EXIT_FOUND, count, print_json, say, table

if TYPE_CHECKING:
    from ..checkpointing import Checkpoint, Leaf

_ABSENT = "(absent)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "ab":
        parser.add_argument(
            name, metavar=name.upper(), help="a step, its items, or a run for its newest step"
        )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ..checkpointing import open_checkpoint

    a, b = open_checkpoint(args.a), open_checkpoint(args.b)
    in_a, in_b = _leaves(a), _leaves(b)
    structure = _changes(*({path: leaf.type_name for path, leaf in side.items()} for side in (in_a, in_b)))
    shared = [leaf for path, leaf in in_a.items() if path in in_b and _comparable(leaf, in_b[path])]
    values = _changed_values(a, b, shared)
    configs = [stored.manifest and stored.manifest.config for stored in (a, b)]
    report = {
        "a": a.location,
        "b": b.location,
        "identical": not (structure or values),
        "config": _changes(configs[0], configs[1]) if configs[0] and configs[1] else None,
        "structure": structure,
        "compared": len(shared),
        "values": values,
    }
    if args.json:
        print_json(report)
    else:
        say(*_lines(report))
    return 0 if report["identical"] else EXIT_FOUND


def _leaves(stored: Checkpoint) -> dict[str, Leaf]:
    return {leaf.path: leaf for leaf in stored.leaves.values() if leaf.kind != "empty"}


def _comparable(one: Leaf, other: Leaf) -> bool:
    return (one.name, one.shape, one.has_chunks) == (other.name, other.shape, other.has_chunks)


def _changes(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each key that differs, its value on the sides that have it."""
    return {
        key: {name: side[key] for name, side in (("a", a), ("b", b)) if key in side}
        for key in a | b
        if key not in a or key not in b or a[key] != b[key]
    }


def _changed_values(a: Checkpoint, b: Checkpoint, shared: list[Leaf]) -> dict[str, dict[str, Any]]:
    from . import values

    arrays = [leaf for leaf in shared if leaf.has_chunks]
    found = values.measure_all(arrays, functools.partial(values.difference, a, b), "Comparing")
    texts = _changes(*({leaf.path: side.leaves[leaf.name].text for leaf in shared} for side in (a, b)))
    return {leaf.path: vars(each) for leaf, each in zip(arrays, found, strict=True) if each.differing} | texts


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def sides(changes: dict[str, Any], show: Any) -> list[str]:
        rows = [
            (key, *(show(on[name]) if name in on else _ABSENT for name in "ab"))
            for key, on in changes.items()
        ]
        return table([("", "A", "B"), *rows], indent="  ") if rows else []

    yield from (f"A: {report['a']}", f"B: {report['b']}", "")
    config, structure, values = report["config"], report["structure"], report["values"]
    yield "Config: not stored in both" if config is None else f"Config: {_verdict(config)}"
    yield from sides(config or {}, json.dumps)
    yield f"Structure: {_verdict(structure)}"
    yield from sides(structure, str)
    yield f"Values: {_verdict(values)} in the {report['compared']:,} that both hold"
    rows = [
        (
            path,
            f"{each['differing']:,} of {each['elements']:,}",
            f"{each['max_abs']:.3g}",
            f"{each['relative']:.3g}",
        )
        for path, each in values.items()
        if "differing" in each
    ]
    if rows:
        yield from table([("", "differing", "max abs", "relative"), *rows], "<>>>", indent="  ")
    yield from sides({path: each for path, each in values.items() if "differing" not in each}, json.dumps)


def _verdict(changes: dict[str, Any]) -> str:
    return count(len(changes), "difference") if changes else "no difference"
