"""Global batches on devices, from the rows of each host."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import grain
import jax
import jax.numpy as jnp
import numpy as np

from ..runtime.errors import MismatchError, UsageError
from ..runtime.log import logger
from . import position
from .rows import Rows
from .streams import FIELDS, Recipe, Schedule


@dataclasses.dataclass(frozen=True)
class Batch:
    """One global batch. `arrays` has MaxText's five int32 arrays; a segmentation of 0 marks padding."""

    arrays: dict[str, jax.Array]
    # Computed on the devices, and fetched only when asked for, so that taking a batch waits for no step.
    _summary: jax.Array = dataclasses.field(repr=False)

    @property
    def digest(self) -> str:
        """A hash of the tokens in row order: the same on every mesh and in every process."""
        high, low, _ = np.asarray(self._summary)
        return f"{high:08x}{low:08x}"

    @property
    def tokens(self) -> int:
        """How many targets have weight."""
        return int(np.asarray(self._summary)[2])


@dataclasses.dataclass(frozen=True)
class Options:
    """How a recipe is run. `streams` is None to take the stored number, or else the global batch."""

    global_batch: int
    streams: int | None = None
    worker_count: int = 0
    prefetch: int = 0
    allow_fresh: bool = False


class _Prefetcher(grain.experimental.ThreadPrefetchDatasetIterator):
    def __del__(self) -> None:
        """Grain closes here, which prints a traceback once Python is shutting down. We close sooner."""


class Batches:
    """An iterator of `Batch`es whose position any number of processes can continue.

    Every process must take every batch. Nothing runs before the first one is asked for.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: Mapping[str, Any],
        sharding: jax.sharding.NamedSharding,
        options: Options,
    ) -> None:
        self._fingerprint = position.Fingerprint.of(recipe, settings)
        self._epochs, self._sharding, self._options = recipe.epochs, sharding, options
        self._shape = (options.global_batch, recipe.length)
        schedule = Schedule(options.streams or options.global_batch, options.global_batch)
        if not schedule.is_even:
            raise UsageError(
                f"The global batch is {schedule.rows}, but {position.batch_sizes(schedule.streams)}. "
                "Change the batch or data_streams."
            )
        indices = sharding.addressable_devices_indices_map(self._shape).values()
        self._rows = sorted({row for index in indices if index for row in range(schedule.rows)[index[0]]})
        self._beginning = position.beginning(recipe, schedule, self._rows)
        rows = Rows(recipe, self._beginning, self._rows, options.worker_count)
        self._prefetcher = _Prefetcher(rows, options.prefetch)
        weakref.finalize(self, self._prefetcher.close)
        self._hosts_agree = jax.process_count() == 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._hosts_agree:
            self._check_hosts_agree()
        # A stream that has ended gives only padding, so the data has ended when all of them do.
        # The count is global, which makes every host see that at the same step.
        for _ in range(self._position.schedule.period):
            rows = next(self._prefetcher)
            arrays = {name: self._to_devices(rows[:, i]) for i, name in enumerate(FIELDS)}
            arrays["targets_segmentation"] = arrays["inputs_segmentation"]
            batch = Batch(arrays, _summarizer(self._sharding.mesh)(arrays))
            if self._epochs is None or batch.tokens:
                return batch
        raise StopIteration

    def get_state(self) -> dict[str, Any]:
        """This process's streams after the last batch handed out, as JSON."""
        return position.encode(self._fingerprint, self._position)

    def set_state(self, state: Any) -> None:
        """Continues from one process's state, which must cover the streams that this process needs."""
        self.set_states([state])

    def set_states(self, states: Sequence[Any]) -> None:
        """Continues from the states of all the processes that saved, however many they were."""
        options = self._options
        try:
            start, news = position.continued(
                states, self._fingerprint, self._rows, options.global_batch, options.streams, self._epochs
            )
        except MismatchError as error:
            if not options.allow_fresh:
                raise MismatchError(
                    f"{error}\nTo keep the model and start the data afresh, set allow_fresh_data=true."
                ) from None
            logger.warning("%s\nStarting the data afresh, since allow_fresh_data=true.", error)
            start, news = self._beginning, []
        for line in news:
            logger.info(line)
        self._prefetcher.set_state(start)

    def close(self) -> None:
        """Ends the thread and the workers. `get_state` still answers."""
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _position(self) -> Any:
        return self._prefetcher.get_state()

    def _to_devices(self, rows: np.ndarray) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            wanted = range(self._shape[0])[index[0]]
            first = self._rows.index(wanted.start)
            return rows[first : first + len(wanted), index[1]]

        return jax.make_array_from_callback(self._shape, self._sharding, shard)

    def _check_hosts_agree(self) -> None:
        checksums = np.full((len(self._rows), self._shape[1]), self._fingerprint.checksum(), np.int32)
        if not _all_equal(self._to_devices(checksums)):
            sources = "; ".join(map(str, self._fingerprint.sources))
            raise UsageError(f"The hosts do not all see the same data. This one has {sources}.")
        self._hosts_agree = True


@jax.jit
def _all_equal(values: jax.Array) -> jax.Array:
    return values.min() == values.max()


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection in which every bit moves every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _summarize(arrays: dict[str, jax.Array]) -> jax.Array:
    """Two 32-bit hashes and the count of targets. Integer sums are exact in any order, so on any mesh."""
    inputs, targets = (arrays[name].astype(jnp.uint32) for name in ("inputs", "targets"))
    place = jnp.arange(inputs.size, dtype=jnp.uint32).reshape(inputs.shape)
    hashes = [_scramble(_scramble(_scramble(2 * place + salt) + inputs) + targets) for salt in (1, 2)]
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in (*hashes, arrays["targets_segmentation"] != 0)])


@functools.cache
def _summarizer(mesh: Any) -> Any:
    return jax.jit(_summarize, out_shardings=jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))
