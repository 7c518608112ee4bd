"""Between `pmap`'s states, which have a leading device axis, and states that any device count can resume."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...runtime.errors import UsageError, listing


def from_pmap(state: Any) -> Any:
    """Drops the device axis of every array, after checking that its rows hold the same bits.

        manager.save(step, from_pmap(state))

    Args:
        state: a tree whose arrays have a row for each local device.

    Returns:
        The tree with each array's first row: a NumPy array, or a random key. Other leaves stay as they are.

    Raises:
        UsageError: an array lacks that axis, or its rows differ. All such leaves are named.
    """
    count, problems = jax.local_device_count(), []

    def drop(path: Any, value: Any) -> Any:
        if not isinstance(value, jax.Array | np.ndarray):
            return value
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if value.shape[:1] != (count,):
            problems.append(
                f"{name}: its shape {list(value.shape)} does not start with the {count} local devices"
            )
            return value
        rows = np.asarray(jax.random.key_data(value) if _is_key(value) else value)
        first: Any = rows[0, ...].copy()
        if odd := [row for row in range(1, count) if rows[row].tobytes() != first.tobytes()]:
            problems.append(f"{name}: rows {odd} differ from row 0")
        return jax.random.wrap_key_data(first, impl=jax.random.key_impl(value)) if _is_key(value) else first

    single = jax.tree_util.tree_map_with_path(drop, state)
    if problems:
        raise UsageError(f"This state is not replicated across the local devices:{listing(problems)}")
    return single


def to_pmap(state: Any) -> Any:
    """Puts a copy of every array and number on each local device, along a new leading axis.

        state = to_pmap(manager.restore(template).state)

    Args:
        state: a tree without a device axis, as `from_pmap` gives it.

    Returns:
        The tree as `pmap` takes it. Leaves that are no arrays or numbers stay as they are.
    """
    devices = jax.local_devices()
    sharding = NamedSharding(Mesh(np.array(devices), ("device",)), PartitionSpec("device"))

    def add(value: Any) -> Any:
        if _is_key(value):
            return jax.random.wrap_key_data(add(jax.random.key_data(value)), impl=jax.random.key_impl(value))
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
            return value
        row = np.asarray(value)[None]
        return jax.make_array_from_callback((len(devices), *row.shape[1:]), sharding, lambda _: row.copy())

    return jax.tree.map(add, state)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
