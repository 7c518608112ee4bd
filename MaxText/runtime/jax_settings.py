"""JAX's settings that hold for one thread only, carried to the threads that work on that one's behalf."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

NO_MESH = jax.sharding.Mesh(np.empty((), object), ())
"""For `jax.set_mesh`, which up to jax 0.9 does not take None."""


def carrying_settings(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, to be run on any thread under this one's `enable_x64`, `default_device` and `set_mesh`."""
    x64, device, mesh = jax.enable_x64.value, jax.default_device.value, jax.sharding.get_mesh()

    @functools.wraps(function)
    def under_settings(*args: P.args, **kwargs: P.kwargs) -> T:
        on_mesh = contextlib.nullcontext() if mesh.empty else jax.set_mesh(mesh)
        with on_mesh, jax.enable_x64(x64), jax.default_device(device):
            return function(*args, **kwargs)

    return under_settings
