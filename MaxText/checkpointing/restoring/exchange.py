"""Moves raw bytes between processes over their devices' interconnect."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...runtime.distributed import compile_alike
from .buffers import aligned_empty
from .exchange_plan import ExchangePlanner, Transfer
from .plan import Route

_SPEC = PartitionSpec("process", "lane")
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
        by_process = [jax.local_devices(process) for process in range(jax.process_count())]
        self._lanes = min(map(len, by_process))
        self._mesh = Mesh(np.array([devices[: self._lanes] for devices in by_process]), tuple(_SPEC))
        unit = self._lanes * _WORD.itemsize
        self._planner = ExchangePlanner(routes, jax.process_index(), len(by_process), unit)

    def run(
        self, route_bytes: dict[int, int], held: dict[int, np.ndarray], on_transfer: Callable[[], None]
    ) -> None:
        """Given the bytes of the routes that this process read, adds those of the others that it is on."""
        for transfer in self._planner.transfers(route_bytes):
            slot, start = aligned_empty(transfer.slot_bytes), 0
            for route in transfer.sends:
                slot[start : start + route_bytes[route]] = held[route]
                start += route_bytes[route]
            with jax.set_mesh(None):  # the caller's is not ours
                slot, start = self._permute(transfer, slot), 0
            for route in transfer.receives:
                held[route] = slot[start : start + route_bytes[route]]
                start += route_bytes[route]
            on_transfer()

    def _permute(self, transfer: Transfer, slot: np.ndarray) -> np.ndarray:
        lanes: Any = slot.view(_WORD).reshape(1, self._lanes, -1)
        shape = (len(self._mesh.devices), *lanes.shape[1:])
        sent = jax.make_array_from_callback(
            shape, NamedSharding(self._mesh, _SPEC), lambda box: lanes[:, box and box[1]]
        )
        received = _permutation(self._mesh, tuple(sorted(transfer.pairs.items())))(sent).block_until_ready()
        if not transfer.receives:
            return slot
        shards = sorted(received.addressable_shards, key=lambda shard: shard.index[1].start or 0)
        for shard in shards:
            shard.data.copy_to_host_async()
        return np.concatenate([np.asarray(shard.data).ravel() for shard in shards]).view(np.uint8)


@functools.lru_cache(maxsize=256)
def _permutation(mesh: Mesh, pairs: tuple[tuple[int, int], ...]) -> Callable[[jax.Array], jax.Array]:
    permute = functools.partial(jax.lax.ppermute, axis_name="process", perm=pairs)
    return jax.jit(jax.shard_map(permute, mesh=mesh, in_specs=_SPEC, out_specs=_SPEC))
