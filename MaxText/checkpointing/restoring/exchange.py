"""Moves raw bytes between processes over their devices' interconnect."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...runtime.jax_settings import NO_MESH
from ...runtime.job.distributed import compile_alike
from .buffers import aligned_empty
from .exchange_plan import ExchangePlanner, slot_width
from .plan import Route

AXES = ("process", "lane")
_SPEC = PartitionSpec(*AXES)
_WORD = np.dtype(np.uint32)  # floats would have their NaNs and denormals tidied on the way


def has_collectives() -> bool:
    return jax.default_backend() != "cpu" or bool(jax.config.values["jax_cpu_collectives_implementation"])


class Exchange:
    """Carries out rounds. Every message is split over the process's devices, to use all their links."""

    def __init__(self, routes: Sequence[Route]) -> None:
        compile_alike()
        # We run on another thread than the caller's, and CPU devices keep collectives in order within a
        # thread only. One of the caller's that was still running could be handed our bytes.
        if jax.default_backend() == "cpu":
            jax.block_until_ready(jax.live_arrays())
        self._mesh = exchange_mesh(jax.devices())
        self._planner = ExchangePlanner(routes, jax.process_index(), jax.process_count())

    def run(
        self, route_bytes: dict[int, int], held: dict[int, np.ndarray], on_transfer: Callable[[], None]
    ) -> None:
        """Given the bytes of the routes that this process read, adds those of the others that it is on."""
        layout = self._planner.layout(route_bytes)
        with jax.set_mesh(NO_MESH):  # the caller's is not ours
            table = layout.to_deliver(self._swap(layout.to_spread(held), on_transfer))
            held |= layout.received(self._swap(table, on_transfer))

    def _swap(self, table: np.ndarray, on_transfer: Callable[[], None]) -> np.ndarray:
        """An all-to-all of the table's rows, in place and slot by slot."""
        count, lanes = self._mesh.devices.shape
        width = slot_width(table.shape[1], count, lanes * _WORD.itemsize)
        kind, lane_width = slot_type(self._mesh, width), width // lanes
        devices = self._mesh.devices[jax.process_index()].tolist()
        for start in range(0, table.shape[1], width):
            parts = [table[:, at : at + lane_width] for at in range(start, start + width, lane_width)]
            shards = jax.device_put([_padded(part, lane_width) for part in parts], devices)
            sent = jax.make_array_from_single_device_arrays(kind.shape, kind.sharding, shards)
            received = {shard.device: shard.data for shard in all_to_all(self._mesh)(sent).addressable_shards}
            for shard in received.values():
                shard.copy_to_host_async()
            for part, device in zip(parts, devices, strict=True):
                rows = np.ascontiguousarray(received[device]).view(np.uint8)
                part[...] = rows[:, : part.shape[1]]
            on_transfer()
        return table


def _padded(part: np.ndarray, width: int) -> np.ndarray:
    rows = aligned_empty(len(part) * width).reshape(-1, width)
    rows[:, : part.shape[1]], rows[:, part.shape[1] :] = part, 0
    return rows.view(_WORD)


def exchange_mesh(devices: Sequence[Any]) -> Mesh:
    """A row for each process, with as many of its devices as the smallest process has."""
    by_process: dict[int, list[Any]] = {}
    for device in devices:
        by_process.setdefault(device.process_index, []).append(device)
    lanes = min(map(len, by_process.values()))
    return Mesh(np.array([by_process[process][:lanes] for process in sorted(by_process)]), AXES)


def slot_type(mesh: Mesh, width: int) -> jax.ShapeDtypeStruct:
    """All processes' slots of `width` bytes a peer, as one array."""
    shape = (mesh.shape["process"] ** 2, width // _WORD.itemsize)
    return jax.ShapeDtypeStruct(shape, _WORD, sharding=NamedSharding(mesh, _SPEC))


@functools.cache
def all_to_all(mesh: Mesh) -> jax.stages.Wrapped:
    def exchange(slot: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(slot, "process", split_axis=0, concat_axis=0, tiled=True)

    return jax.jit(jax.shard_map(exchange, mesh=mesh, in_specs=_SPEC, out_specs=_SPEC))
