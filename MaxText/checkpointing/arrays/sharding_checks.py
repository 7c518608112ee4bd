"""Checks of a tree and its shardings across the job, gathered into one report.

A process sends one digest of its tree. Details travel only when digests differ, and then from one process
for each version, so the cost does not grow with the number of hosts or devices.
"""

import collections
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import UsageError, listing
from ...runtime.job.agreement import Channel, name_processes
from ..options import Options
from . import tree
from .checksums import checksum
from .tiling import Group, describe_sharding, is_global, placement, shard_shape
from .tree import STATE, Deferred, FlatTrees

_MOST_FINDINGS = 20


def validate_sharding(state: Any, options: Options | None = None, params: Any = None, ways: int = 1) -> None:
    """Checks, on all processes together, that the shardings of a state or template are sound.

    Saving and restoring do so anyway. Call this at start-up to learn of a mistake before anything is
    compiled:

        validate_sharding(abstract_state, options, abstract_state["params"], ways=mesh.shape["fsdp"])

    Args:
        state: a tree of arrays or of `jax.ShapeDtypeStruct`.
        options: its `checkpoint_sharding_validation` and `sharding_tolerance` count.
        params: a tree that must be split `ways` ways, within `sharding_tolerance`.
        ways: over how many devices each copy of `params` should be spread.

    Raises:
        UsageError: with all findings at once.
    """
    options = options or Options()
    channel = Channel(options.checkpoint_timeout_seconds)
    with channel.preparing("validating shardings"):
        flat = tree.flatten({STATE: state})
        findings = []
        if params is not None and options.checkpoint_sharding_validation != "skip":
            findings = _imbalance(tree.flatten({STATE: params}), ways, options.sharding_tolerance)
    validate(channel, flat, options, findings=findings)


def validate(
    channel: Channel,
    flat: FlatTrees,
    options: Options,
    step: int | None = None,
    findings: list[str] | None = None,
    items: Sequence[str] = (),
) -> None:
    """With a `step`, the trees are about to be saved with `items`, and their values are compared too."""
    level = options.checkpoint_sharding_validation
    table: dict[str, str] = {}

    def inspect(progress: Progress) -> dict[str, Any]:
        if channel.process_count > 1:
            table.update(_table(flat, channel.members, level != "skip", step))
            table["(the items and iterators)"] = ", ".join(sorted(items))
        return {
            "findings": (findings or []) + (list(_misfits(flat)) if level != "skip" else []),
            "digest": checksum(json.dumps(table).encode()),
            "replicas": _replica_checksums(flat, progress) if level == "full" and step is not None else [],
        }

    def collate(votes: list[dict[str, Any]]) -> dict[str, Any]:
        versions: dict[int, list[int]] = {}
        for process, vote in enumerate(votes):
            versions.setdefault(vote["digest"], []).append(process)
        found = list(dict.fromkeys(finding for vote in votes for finding in vote["findings"]))
        found += _divergences([row for vote in votes for row in vote["replicas"]])
        return {"findings": found, "versions": list(versions.values()) if len(versions) > 1 else []}

    verdict = channel.run("validating shardings", inspect, collate)
    report, versions = verdict["findings"], verdict["versions"]
    if versions:
        is_witness = any(channel.process == group[0] for group in versions)
        compare = functools.partial(_disagreements, versions)
        report += channel.run(
            "comparing the processes' trees", lambda _: table if is_witness else None, compare
        )
    if report:
        headline = "The state's sharding is not sound" if step is None else f"Step {step} cannot be saved"
        raise UsageError(f"{headline}:{listing(report, _MOST_FINDINGS)}")


def _misfits(flat: FlatTrees) -> Iterator[str]:
    for leaf, value in zip(flat.leaves, flat.values, strict=True):
        sharding = getattr(value, "sharding", None)
        if sharding is not None and shard_shape(sharding, value.shape) is None:
            spec, mesh = describe_sharding(sharding), dict(sharding.mesh.shape)
            yield f"{leaf.label}: {leaf.type_name} cannot be split evenly as {spec} on the mesh {mesh}"


def _imbalance(params: FlatTrees, ways: int, tolerance: float) -> list[str]:
    total, excess = 0, {}
    for leaf, value in zip(params.leaves, params.values, strict=True):
        if leaf.has_chunks:
            sharding = getattr(value, "sharding", None)
            shard = (sharding and shard_shape(sharding, value.shape)) or leaf.shape
            total += math.prod(leaf.shape)
            excess[f"{leaf.label} {leaf.type_name}"] = math.prod(shard) - math.prod(leaf.shape) / ways
    surplus = sum(excess.values()) * ways / max(total, 1)
    if surplus <= tolerance + 1e-9:
        return []
    worst = sorted((name for name in excess if excess[name] > 0), key=lambda name: -excess[name])[:3]
    return [
        f"Each device holds {surplus:.1%} more of the parameters than an even {ways}-way split, and "
        f"sharding_tolerance is {tolerance:g}. Choose a mesh that divides them, or raise it. "
        "Most of that is:",
        *(f"  {name}" for name in worst),
    ]


def _table(flat: FlatTrees, members: Group, with_layout: bool, step: int | None) -> dict[str, str]:
    """What must be equal on all processes, by path."""
    table = {} if step is None else {"(the step number)": str(step)}
    values = flat.values if step is None else tree.raw_values(flat)
    for leaf, value in zip(flat.leaves, values, strict=True):
        if not is_global(value, members):
            if step is not None and not isinstance(value, Deferred):  # only one copy will be stored
                table[leaf.label] = _host_value(leaf, value)
            elif with_layout and leaf.has_chunks:
                table[leaf.label] = leaf.type_name
        elif with_layout:
            fits = shard_shape(value.sharding, value.shape) is not None
            devices = (
                f" (device order {placement(value.sharding, len(value.shape)).digest:08x})" if fits else ""
            )
            table[leaf.label] = f"{leaf.type_name} as {describe_sharding(value.sharding)}{devices}"
    return table


def _host_value(leaf: tree.Leaf, value: Any) -> str:
    if leaf.text is not None:
        return f"{leaf.text[:40]!r} (checksum {checksum(ascii(leaf.text).encode()):08x})"
    array = np.asarray(value, leaf.numpy_dtype)
    shown = f" {array}" if array.ndim == 0 else ""
    return f"host-local {leaf.type_name}{shown} (checksum {checksum(array):08x})"


def _disagreements(versions: list[list[int]], tables: list[Any]) -> list[str]:
    found = []
    for path in dict.fromkeys(path for group in versions for path in tables[group[0]]):
        holders: dict[str, list[int]] = {}
        for group in versions:
            holders.setdefault(tables[group[0]].get(path, "nothing"), []).extend(group)
        if len(holders) > 1:
            sides = [f"{what} on {name_processes(sorted(who))}" for what, who in list(holders.items())[:4]]
            found.append(f"{path} differs between hosts: {'; '.join(sides)}")
    return found or ["The processes hold the same leaves, but in different orders."]


def _replica_checksums(flat: FlatTrees, progress: Progress) -> list[tuple[str, str, int, int]]:
    """(path, cell, device id, checksum) for each local shard that has a replica."""
    rows = []
    for leaf, value in zip(flat.leaves, tree.raw_values(flat), strict=True):
        if isinstance(value, jax.Array):
            place = placement(value.sharding, value.ndim)
            if place.tiling.holders.size < len(place.cell_of):
                for shard in value.addressable_shards:
                    cell = str(list(place.cell_of[shard.device]))
                    rows.append((leaf.label, cell, shard.device.id, checksum(np.asarray(shard.data))))
                progress.advance()
    return rows


def _divergences(rows: list[Any]) -> list[str]:
    copies: dict[tuple[str, str], dict[int, list[int]]] = collections.defaultdict(dict)
    for path, cell, device, crc in rows:
        copies[path, cell].setdefault(crc, []).append(device)
    found = []
    for (path, cell), versions in copies.items():
        if len(versions) > 1:
            most, *others = sorted(versions.values(), key=len, reverse=True)
            odd = sorted(device for devices in others for device in devices)
            found.append(
                f"{path}: the replicas of shard {cell} diverge: devices {odd[:8]} differ from {most[:8]}"
            )
    return found
