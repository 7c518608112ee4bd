"""Compares two steps: their configs, their trees, and every value that both hold.

Exit status 0 if the states are the same bit for bit, whatever their configs and meshes, and whether or not
their layers are scanned; else 1.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...output import EXIT_FOUND, count, print_json, say, table

if TYPE_CHECKING:
    from ....checkpointing import Checkpoint, Leaf

_ABSENT = "(absent)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "ab":
        parser.add_argument(
            name, metavar=name.upper(), help="a step, its items, or a run for its newest step"
        )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing import open_checkpoint

    a, b = _Side(open_checkpoint(args.a)), _Side(open_checkpoint(args.b))
    a.stack_like(b)
    b.stack_like(a)
    in_a, in_b = a.leaves, b.leaves
    structure = _changes(*({path: leaf.type_name for path, leaf in side.items()} for side in (in_a, in_b)))
    shared = [leaf for path, leaf in in_a.items() if path in in_b and _comparable(leaf, in_b[path])]
    values = _changed_values(a, b, shared)
    configs = [side.stored.manifest and side.stored.manifest.config for side in (a, b)]
    report = {
        "a": a.stored.location,
        "b": b.stored.location,
        "unscanned": "a" if a.layers else "b" if b.layers else None,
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


class _Side:
    def __init__(self, stored: Checkpoint) -> None:
        self.stored = stored
        self.leaves = {leaf.path: leaf for leaf in stored.leaves.values() if leaf.kind != "empty"}
        self.layers: dict[str, list[Leaf]] = {}
        """For each of `leaves` that is not stored, the layers that it is a stack of."""

    def stack_like(self, other: _Side) -> None:
        """Where the other has `layers` and this has `layers_0`, `layers_1` and so on, joins those."""
        from ....model.parameters import LAYER_AXIS

        for path, stack in other.leaves.items():
            if path in self.leaves or "layers" not in stack.keys:
                continue
            at = stack.keys.index("layers")
            keys = ((*stack.keys[:at], f"layers_{n}", *stack.keys[at + 1 :]) for n in itertools.count())
            paths = itertools.takewhile(self.leaves.__contains__, ("/".join(map(str, x)) for x in keys))
            layers = [self.leaves[each] for each in paths]
            if (
                len({layer.type_name for layer in layers}) == 1
                and len(shape := layers[0].shape) >= LAYER_AXIS
            ):
                stacked = (*shape[:LAYER_AXIS], len(layers), *shape[LAYER_AXIS:])
                for layer in layers:
                    del self.leaves[layer.path]
                self.leaves[path] = dataclasses.replace(layers[0], keys=stack.keys, shape=stacked)
                self.layers[path] = layers


def _comparable(one: Leaf, other: Leaf) -> bool:
    return (one.name, one.shape, one.has_chunks) == (other.name, other.shape, other.has_chunks)


def _changes(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each key that differs, its value on the sides that have it."""
    return {
        key: {name: side[key] for name, side in (("a", a), ("b", b)) if key in side}
        for key in a | b
        if key not in a or key not in b or a[key] != b[key]
    }


def _changed_values(a: _Side, b: _Side, shared: list[Leaf]) -> dict[str, dict[str, Any]]:
    from ... import values

    def compare(leaf: Leaf) -> values.Difference:
        twin = b.leaves[leaf.path]
        if leaf.path in b.layers:
            return values.difference(values.aligned_layers(a.stored, leaf, b.stored, b.layers[leaf.path]))
        if leaf.path in a.layers:
            pairs = values.aligned_layers(b.stored, twin, a.stored, a.layers[leaf.path])
            return values.difference((own, other) for other, own in pairs)
        return values.difference(values.aligned(a.stored, leaf, b.stored, twin))

    arrays = [leaf for leaf in shared if leaf.has_chunks]
    found = values.measure_all(arrays, compare, "Comparing")
    texts = _changes(*({leaf.path: side.leaves[leaf.path].text for leaf in shared} for side in (a, b)))
    return {leaf.path: vars(each) for leaf, each in zip(arrays, found, strict=True) if each.differing} | texts


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def sides(changes: dict[str, Any], show: Any) -> list[str]:
        rows = [
            (key, *(show(on[name]) if name in on else _ABSENT for name in "ab"))
            for key, on in changes.items()
        ]
        return table([("", "A", "B"), *rows], indent="  ") if rows else []

    yield from (f"A: {report['a']}", f"B: {report['b']}", "")
    if side := report["unscanned"]:
        yield f"The layers of {side.upper()} are not scanned, and are compared as if they were."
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
