"""From the rows of each host to global arrays, prepared ahead of the training step."""

import abc
import weakref
from collections.abc import Sequence
from typing import Any, Self

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...runtime.errors import UsageError
from .host_rows import HostRows
from .schedule import Position, Schedule


class _Prefetcher(grain.experimental.ThreadPrefetchDatasetIterator):
    def __del__(self) -> None:
        """Grain closes here, which prints a traceback once Python is shutting down. We close sooner."""


class Feed(abc.ABC):
    """An iterator of global batches whose position any number of processes can continue.

    Every process must take every batch. Nothing runs before the first one is asked for.
    """

    _position: Position
    """After the last batch that was handed out, however far the prefetcher has run ahead."""

    def __init__(self, sharding: NamedSharding, schedule: Schedule, prefetch: int, padding: int = 0) -> None:
        """The arrays get `padding` more rows than the schedule has, which are zeros."""
        if not schedule.is_even:
            raise UsageError(
                f"The global batch is {schedule.rows}, but {schedule.even_sizes}. "
                "Change the batch or the number of data streams."
            )
        self._sharding, self._global_batch, self._prefetch = sharding, schedule.rows, prefetch
        self._padded_batch = padded = schedule.rows + padding
        try:
            indices = self._sharding_for(1).addressable_devices_indices_map((padded,)).values()
        except ValueError as error:
            raise UsageError(f"A batch of {schedule.rows} rows cannot be sharded so: {error}") from None
        held = {row for index in indices if index for row in range(padded)[index[0]]}
        # A host that holds only padding reads the last row, so that it has a position like any other.
        self._rows = sorted(row for row in held if row < schedule.rows) or [schedule.rows - 1]
        self._close: Any = lambda: None
        self._last_batch = schedule.rows
        """The size of the batch before the position, which another launch may have taken."""

    @abc.abstractmethod
    def __next__(self) -> Any: ...

    @abc.abstractmethod
    def set_states(self, states: Sequence[Any]) -> None:
        """Continues from the states of all the processes that saved, however many they were."""

    def set_state(self, state: Any) -> None:
        """Continues from one process's state, which must cover the streams that this process needs."""
        self.set_states([state])

    def skip_batches(self, count: int) -> None:
        """Drops batches of the size that the run had at this position. No device takes part."""
        self.close()
        self._host_rows.set_state(self._position)
        self._host_rows.skip(count, self._last_batch)
        self._start(self._host_rows)

    def close(self) -> None:
        """Ends the thread and whatever the streams hold open. `get_state` still answers."""
        self._close()

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, rows: HostRows) -> None:
        self.close()
        self._host_rows = rows
        self._position, self._prefetcher = rows.get_state(), _Prefetcher(rows, self._prefetch)
        self._close = weakref.finalize(self, self._prefetcher.close)

    def _take(self) -> Any:
        rows = next(self._prefetcher)
        self._position, self._last_batch = self._prefetcher.get_state(), self._global_batch
        return rows

    def _to_devices(self, rows: np.ndarray) -> jax.Array:
        """The global array of which `rows` are this host's."""

        def shard(index: Any) -> np.ndarray:
            wanted, real = range(self._padded_batch)[index[0]], range(self._global_batch)[index[0]]
            first = self._rows.index(real.start) if real else 0
            part = rows[first : first + len(real), *index[1:]]
            if real == wanted:
                return part
            return np.concatenate([part, np.zeros((len(wanted) - len(real), *part.shape[1:]), part.dtype)])

        shape = (self._padded_batch, *rows.shape[1:])
        return jax.make_array_from_callback(shape, self._sharding_for(rows.ndim), shard)

    def _range_over_hosts(self, value: int) -> tuple[int, int]:
        """The least and the greatest of the hosts' values, which are int32. It waits for the devices."""
        if self._sharding.is_fully_addressable:
            return value, value
        # One for each device, since hosts that hold the same rows may differ too.
        mesh = self._sharding.mesh
        each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        values = jax.make_array_from_callback((mesh.size,), each, lambda _: np.full(1, value, np.int32))
        least, greatest = _extremes(values)
        return int(least), int(greatest)

    def _sharding_for(self, rank: int) -> NamedSharding:
        spec = self._sharding.spec
        return self._sharding if len(spec) <= rank else self._sharding.update(spec=tuple(spec)[:rank])


@jax.jit
def _extremes(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    return values.min(), values.max()
