"""A GPU's pinned host memory, through which shards leave it and reach it at the speed of the bus.

XLA keeps a pool of it for each GPU. The pool grows by about a GiB a second and never shrinks, so a
`Preparation` grows it in the background, and the first save finds it there.
"""

import collections
import concurrent.futures
import math
import os
import threading
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ...runtime.concurrency import threads
from ...runtime.private import SingleDeviceSharding
from .tiling import placement, shard_shape

KIND = "pinned_host"
PLATFORM = "gpu"


class Budget:
    """Counts what this process's saves and restores hold of each pool."""

    def __init__(self) -> None:
        self.held, self.most_held = collections.Counter[Any](), collections.Counter[Any]()
        self._lock = threading.RLock()  # a collection may give some back at any moment

    def take(self, device: Any, nbytes: int) -> bool:
        """XLA's ordinary copies and the program's offloading draw on a pool too, so we leave them a quarter.
        And pools grow by doubling, so together they may pin twice what we hold."""
        pool = float(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64)) * 2**30
        with self._lock:
            if self.held[device] + nbytes > pool * 3 / 4 or self.held.total() + nbytes > _host_bytes() / 3:
                return False
            self.held[device] += nbytes
            self.most_held[device] = max(self.most_held[device], self.held[device])
        return True

    def give_back(self, device: Any, nbytes: int) -> None:
        with self._lock:
            self.held[device] -= nbytes


budget = Budget()


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_exhausted(error: Exception) -> bool:
    """Whether the program itself has filled the pool."""
    return "RESOURCE_EXHAUSTED" in str(error)


def allocate(device: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array | None:
    """Zeros, or None if there is no room. The caller gives their bytes back to the budget."""
    zeros, shard = np.zeros(shape, dtype), None  # whose pages are never made real
    if not budget.take(device, zeros.nbytes):
        return None
    try:
        place = SingleDeviceSharding(device, memory_kind=KIND)
        shard = jax.block_until_ready(jax.device_put(zeros, place, may_alias=False))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_exhausted(error):
            raise
    finally:
        if shard is None:
            budget.give_back(device, zeros.nbytes)
    return shard


class Preparation:
    """Asks the pools for the buffers that a save would, and lets them go."""

    def __init__(self) -> None:
        self.running: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.running.set_result(None)
        self._stopped = threading.Event()

    def start(self, tree: Any) -> None:
        """Takes arrays or their shapes, and keeps no reference to them."""
        if jax.default_backend() != PLATFORM or not self.running.done():
            return
        arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | jax.ShapeDtypeStruct))
        shapes = [(x.sharding, x.shape, x.dtype.itemsize) for x in arrays if getattr(x, "sharding", None)]
        self._stopped = threading.Event()
        self.running = threads.start_service("pinning memory", self._run, shapes, self._stopped)

    def stop(self) -> None:
        """Before a save, which would else need as much again. Waits for at most one buffer."""
        self._stopped.set()
        self.running.result()

    @staticmethod
    def _run(shapes: Iterable[tuple[Any, tuple[int, ...], int]], stopped: threading.Event) -> None:
        wanted: dict[Any, list[int]] = collections.defaultdict(list)
        for sharding, shape, itemsize in shapes:
            if (shard := shard_shape(sharding, shape)) is None:
                continue
            place = placement(sharding, len(shape))
            devices = list(place.local_cells)
            # A save takes one replica of each cell. Of a whole replica, JAX always gives the first.
            for number in [0] if sharding.is_fully_replicated and devices else place.shard_of.values():
                wanted[devices[number]].append(math.prod(shard) * itemsize)
        buffers = []
        try:
            for device, sizes in wanted.items():
                is_new = device.platform == PLATFORM and sum(sizes) > budget.most_held[device]
                for size in sizes if is_new else ():
                    if not stopped.is_set() and (buffer := allocate(device, (size,), np.uint8)) is not None:
                        buffers.append((device, size, buffer))
        finally:
            for device, size, buffer in buffers:
                buffer.delete()
                budget.give_back(device, size)


preparation = Preparation()
