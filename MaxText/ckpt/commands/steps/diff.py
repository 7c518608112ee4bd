"""Compares two steps: their configs, their trees, and every value that both hold.

Exit status 0 if all trees are the same bit for bit, whatever their configs and meshes, and whether or not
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
            name, metavar=name.upper(), help="a step, its items, a run for its newest step, or safetensors"
        )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing import open_checkpoint

    first, second = open_checkpoint(args.a), open_checkpoint(args.b)
    a, b = _Side(first, second), _Side(second, first)
    b.spell_like(a)
    a.stack_like(b)
    b.stack_like(a)
    in_a, in_b = a.leaves, b.leaves
    structure = _changes(*({path: leaf.type_name for path, leaf in side.items()} for side in (in_a, in_b)))
    shared = [path for path, leaf in in_a.items() if path in in_b and _comparable(leaf, in_b[path])]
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
    def __init__(self, stored: Checkpoint, other: Checkpoint) -> None:
        """The states are compared whatever their names, unless the other has this one's as a further tree."""
        from ....checkpointing.format.checkpoint import state_among
        from ...values import all_leaves

        state = state_among(stored.trees)
        self._state = None if state in other.trees and state != state_among(other.trees) else state
        self.stored, self.leaves = stored, all_leaves(stored, self._state)
        self.layers: dict[str, list[Leaf]] = {}
        """For each of `leaves` that is not stored, the layers that it is a stack of."""

    def _name_of(self, leaf: Leaf) -> tuple[str | None, str]:
        return None if leaf.item == self._state else leaf.item, leaf.name

    def spell_like(self, other: _Side) -> None:
        """As in a load, a leaf is known by its dotted name: safetensors' key `a.b` is the path `a/b`."""
        paths = {other._name_of(leaf): path for path, leaf in other.leaves.items()}

        def spelling(path: str, leaf: Leaf) -> str:
            """Another leaf keeps out of the way of those that have a twin."""
            own = f"{leaf.item}:{leaf.name}" if path in other.leaves else path
            return paths.get(self._name_of(leaf), own)

        self.leaves = {spelling(path, leaf): leaf for path, leaf in self.leaves.items()}

    def stack_like(self, other: _Side) -> None:
        """Where the other has `layers` and this has `layers_0`, `layers_1` and so on, joins those."""
        from ....model.parameters import LAYER_AXIS

        for path, stack in other.leaves.items():
            if path in self.leaves or "layers" not in stack.keys:
                continue
            at = stack.keys.index("layers")
            keys = ((*stack.keys[:at], f"layers_{n}", *stack.keys[at + 1 :]) for n in itertools.count())
            candidates = (path.removesuffix(stack.path) + "/".join(map(str, x)) for x in keys)
            paths = list(itertools.takewhile(self.leaves.__contains__, candidates))
            layers = [self.leaves[each] for each in paths]
            if (
                len({layer.type_name for layer in layers}) == 1
                and len(shape := layers[0].shape) >= LAYER_AXIS
            ):
                stacked = (*shape[:LAYER_AXIS], len(layers), *shape[LAYER_AXIS:])
                for each in paths:
                    del self.leaves[each]
                self.leaves[path] = dataclasses.replace(layers[0], keys=stack.keys, shape=stacked)
                self.layers[path] = layers


def _comparable(one: Leaf, other: Leaf) -> bool:
    return (one.shape, one.has_chunks) == (other.shape, other.has_chunks)


def _changes(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each key that differs, its value on the sides that have it."""
    return {
        key: {name: side[key] for name, side in (("a", a), ("b", b)) if key in side}
        for key in a | b
        if key not in a or key not in b or a[key] != b[key]
    }


def _changed_values(a: _Side, b: _Side, shared: list[str]) -> dict[str, dict[str, Any]]:
    from ... import values

    arrays = {a.leaves[path]: path for path in shared if a.leaves[path].has_chunks}

    def compare(leaf: Leaf) -> values.Difference:
        twin = b.leaves[path := arrays[leaf]]
        if path in b.layers:
            return values.difference(values.aligned_layers(a.stored, leaf, b.stored, b.layers[path]))
        if path in a.layers:
            pairs = values.aligned_layers(b.stored, twin, a.stored, a.layers[path])
            return values.difference((own, other) for other, own in pairs)
        return values.difference(values.aligned(a.stored, leaf, b.stored, twin))

    found = values.measure_all(list(arrays), compare, "Comparing")
    texts = _changes(*({path: side.leaves[path].text for path in shared} for side in (a, b)))
    return {path: vars(x) for path, x in zip(arrays.values(), found, strict=True) if x.differing} | texts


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
