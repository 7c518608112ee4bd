"""One host's planning in a cluster that does not exist: the real planners, with no devices."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from MaxText import model
from MaxText.checkpointing import Leaf, Options
from MaxText.checkpointing.arrays import tree
from MaxText.checkpointing.arrays.tiling import Index, Tiling, whole
from MaxText.checkpointing.restoring.exchange_plan import ExchangePlanner, slot_width
from MaxText.checkpointing.restoring.plan import Need, plan_restore, round_size
from MaxText.checkpointing.saving import plan as save_plan
from MaxText.ckpt.bench import Settings
from MaxText.runtime.job.mesh import AXES
from MaxText.runtime.storage import locate


class Planning(NamedTuple):
    seconds: float
    rounds: int = 0
    transfers: int = 0
    programs: int = 0
    received_over_needed: float = 0.0
    """For the host where it is highest, padding included."""


def plan(hosts: int, slices: int, what: str, devices_a_host: int = 8) -> Planning:
    """Plans "save", or a restore in that mode, of Llama 2 7B with Adam, as the last host of the first slice.

    Call it in a fresh process, since the planners cache.
    """
    process = hosts // slices - 1
    mesh: Any = jax.sharding.AbstractMesh((slices, hosts * devices_a_host // slices, 1), AXES)
    flat = tree.flatten(
        {tree.STATE: model.abstract_state(Settings(workload="llama2-7b", unscanned=True).config(), mesh)}
    )
    stored = [pair for pair in zip(flat.leaves, flat.values, strict=True) if pair[0].has_chunks]

    started = time.perf_counter()
    tiling_of = functools.cache(functools.partial(_tiling, mesh, devices_a_host))
    tilings = [tiling_of(value.sharding.spec, value.ndim) for _, value in stored]
    tiling_seconds = time.perf_counter() - started
    cap = Options().memory_cap
    limit = save_plan.chunk_limit(flat.nbytes, locate(".").capabilities.chunk_bytes, cap)
    arrays = [
        (_chunked(leaf, tiling, limit), tiling) for (leaf, _), tiling in zip(stored, tilings, strict=True)
    ]
    if what == "save":
        save_plan.chunks_to_write(arrays, process)
        return Planning(time.perf_counter() - started)

    started = time.perf_counter() - tiling_seconds  # a restore finds the chunk shapes in the manifest
    readers = tuple(range(hosts // slices if what == "single_slice" else hosts))
    needs = [
        Need(leaf.shape, leaf.numpy_dtype.itemsize, leaf.chunk_shape, tiling, whole(readers, len(leaf.shape)))
        for leaf, tiling in arrays
    ]
    restore = plan_restore(needs, process, what != "direct", round_size(needs, cap))
    planner = ExchangePlanner(restore.routes, process, hosts)
    layouts = (planner.layout(round_.route_bytes) for round_ in restore.rounds)
    widths = [width for layout in layouts for width in (layout.spread_width, layout.delivery_width)]
    seconds = time.perf_counter() - started

    slots = [
        slot
        for width in widths
        for slot in [slot_width(width, hosts, unit=4 * devices_a_host)]
        for _ in range(0, width, slot)
    ]
    worst = hosts * sum(slots) / min(map(_needed(arrays), range(hosts)))
    return Planning(seconds, len(restore.rounds), len(slots), len(set(slots)), worst)


def _tiling(mesh: Any, devices_a_host: int, spec: Any, rank: int) -> Tiling:
    """What `placement` would find, with the hosts' devices laid over the mesh in order."""
    entries = [*spec, *[None] * (rank - len(spec))]
    axes = [(entry,) if isinstance(entry, str) else entry or () for entry in entries]
    holders: dict[Index, set[int]] = {}
    for device, place in enumerate(np.ndindex(*mesh.axis_sizes)):
        at = dict(zip(AXES, place, strict=True))
        cell = tuple(functools.reduce(lambda n, a: n * mesh.shape[a] + at[a], names, 0) for names in axes)
        holders.setdefault(cell, set()).add(device // devices_a_host)
    return Tiling.of(tuple(math.prod(mesh.shape[axis] for axis in names) for names in axes), holders)


def _chunked(leaf: Leaf, tiling: Tiling, limit: int) -> Leaf:
    chunk_shape = save_plan.chunk_shape(leaf.shape, leaf.numpy_dtype.itemsize, tiling, limit)
    return dataclasses.replace(leaf, chunk_shape=chunk_shape)


def _needed(arrays: list[tuple[Leaf, Tiling]]) -> Callable[[int], int]:
    cells = [(leaf.nbytes // tiling.holders.size, tiling) for leaf, tiling in arrays]
    return lambda host: sum(nbytes * tiling.count_held(host) for nbytes, tiling in cells)
