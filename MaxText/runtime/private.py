"""The few things that we need and that JAX and Python offer under private names only."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import array, core, distributed, sharding_impls
from jax._src.lib import xla_client

SingleDeviceSharding = sharding_impls.SingleDeviceSharding
"""JAX 0.12.1 deprecates the public name, and earlier releases lack its successors."""


def coordination_client() -> Any:
    """The client of JAX's coordination service, or None if this process has joined no job."""
    return distributed.global_state.client


def is_coordinator() -> bool:
    """Whether the coordination service runs in this process. On TPU that need not be process 0."""
    return distributed.global_state.service is not None


def coordinator_address() -> str:
    """HOST:PORT, in a job that has been joined."""
    return distributed.global_state.coordinator_address or ""


@functools.lru_cache(maxsize=4096)
def array_type(shape: tuple[int, ...], dtype: Any, weak_type: bool, sharding: Any) -> Any:
    """What `jax.typeof` says of such an array.

    JAX's public constructors drop the weak type and memory space.
    """
    placed = core.update_aval_with_sharding(core.ShapedArray(shape, dtype, weak_type=weak_type), sharding)
    return placed.update(memory_space=core.mem_kind_to_space(sharding.memory_kind))


def array_from_shards(
    kind: Any, sharding: Any, shards: Mapping[Any, Any], committed: bool, copy: bool
) -> jax.Array:
    """An array of an `array_type`, from a NumPy or JAX array for each local device.

    Without `copy`, a CPU device may keep using a NumPy array's memory.
    """
    values = list(shards.values())
    if values and isinstance(values[0], jax.Array):
        make: Any = array.ArrayImpl
        return make(kind, sharding, values, committed, _skip_checks=True)
    if copy:  # which jaxlib cannot combine with rearranging, nor with replicas that share their memory
        values = [np.array(value, order="C") for value in values]
    return xla_client.batched_device_put(
        kind, sharding, values, list(shards), committed, copy, enable_x64=True
    )


def before_exit(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but runs while executors and event loops still accept work."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def write_to_compilation_cache() -> None:
    """Only process 0 would. Once the devices are up, JAX uses this number for its cache alone."""
    distributed.global_state.process_id = 0
