"""The few things that we need and that JAX and Python offer under private names only."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from jax._src import array, distributed


def coordination_client() -> Any:
    """The client of JAX's coordination service, or None if this process has joined no job."""
    return distributed.global_state.client


def is_coordinator() -> bool:
    """Whether the coordination service runs in this process. On TPU that need not be process 0."""
    return distributed.global_state.service is not None


def with_weak_type(value: jax.Array) -> jax.Array:
    """The same buffers, promoting as a Python scalar does. Nothing is computed."""
    held: Any = value
    make: Any = array.ArrayImpl
    return make(held.aval.update(weak_type=True), value.sharding, held._arrays, value.committed)


def before_exit(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but runs while executors and event loops still accept work."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]
