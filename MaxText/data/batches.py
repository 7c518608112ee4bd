"""The trainer's global batches, with their digests."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..runtime.errors import MismatchError, UsageError
from ..runtime.log import logger
from . import position
from .rows import Rows
from .streaming.feed import Feed
from .streaming.schedule import Position, Schedule
from .streams import FIELDS, Recipe, documents_between
from .tokenizer import Marks


@dataclasses.dataclass(frozen=True)
class Batch:
    """One global batch. `arrays` has MaxText's five int32 arrays; a segmentation of 0 marks padding."""

    arrays: dict[str, jax.Array]
    # Computed on the devices, and fetched only when asked for, so that taking a batch waits for no step.
    _summary: jax.Array = dataclasses.field(repr=False)
    _span: tuple[Recipe, Position, Position] | None = dataclasses.field(default=None, repr=False)

    def documents(self) -> list[str]:
        """Where the documents in this host's rows are, as "FILE, line 7". It may have to open those files."""
        return documents_between(*self._span) if self._span else []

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
    former_recipe: Callable[[], Recipe] | None = None
    """The same files as earlier releases read them, where that differs: they took any a.txt for text."""
    padding: int = 0
    """Rows without weight that follow the global batch, so that the sharding divides it."""


class Batches(Feed):
    """The trainer's `Batch`es, from a recipe."""

    def __init__(
        self,
        recipe: Recipe,
        settings: Mapping[str, Any],
        sharding: jax.sharding.NamedSharding,
        options: Options,
    ) -> None:
        schedule = Schedule(options.streams or options.global_batch, options.global_batch)
        super().__init__(sharding, schedule, options.prefetch, options.padding)
        self._options, self._hosts_agree = options, False
        beginning = position.beginning(recipe, schedule, self._rows)
        self._afresh = (recipe, position.Fingerprint.of(recipe, settings), beginning)
        self._begin(*self._afresh)

    def __next__(self) -> Batch:
        if not self._hosts_agree:
            self._check_hosts_agree()
        # A stream that has ended gives only padding, so the data has ended when all of them do.
        # The count is global, which makes every host see that at the same step.
        for _ in range(self._position.schedule.period):
            before, rows = self._position, self._take()
            arrays = {name: self._to_devices(rows[:, i]) for i, name in enumerate(FIELDS)}
            arrays["targets_segmentation"] = arrays["inputs_segmentation"]
            summary = _summarizer(self._sharding.mesh, self._global_batch)(arrays)
            batch = Batch(arrays, summary, (self._recipe, before, self._position))
            has_tokens = rows[:, FIELDS.index("inputs_segmentation")].any()  # spares a wait for the devices
            if self._recipe.epochs is None or has_tokens or batch.tokens:
                return batch
        raise StopIteration

    @property
    def marks(self) -> Marks:
        """The ids that open and close a document. Empty if nothing is tokenized."""
        return self._fingerprint.marks

    @property
    def identity(self) -> int:
        """Two launches with the same identity take the same batches from one position."""
        return zlib.crc32(
            repr((self._fingerprint.checksum(), self._global_batch, self._recipe.epochs)).encode()
        )

    def get_state(self) -> dict[str, Any]:
        """This process's streams after the last batch handed out, as JSON."""
        return position.encode(self._fingerprint, self._position)

    def set_states(self, states: Sequence[Any]) -> None:
        options = self._options
        try:
            stored = position.decode(states)
            recipe, fingerprint, warnings = self._as_the_run_began(stored[0])
            start, news = position.continued(
                *stored, fingerprint, self._rows, options.global_batch, options.streams, recipe.epochs
            )
        except MismatchError as error:
            if not options.allow_fresh:
                raise MismatchError(
                    f"{error}\nTo keep the model and start the data afresh, set allow_fresh_data=true."
                ) from None
            logger.warning("%s\nStarting the data afresh, since allow_fresh_data=true.", error)
            self._begin(*self._afresh)
            return
        for line in news:
            logger.info(line)
        for line in warnings if jax.process_index() == 0 else ():
            logger.warning(line)
        self._last_batch = stored[1].schedule.rows
        self._begin(recipe, fingerprint, start)

    def _as_the_run_began(self, old: position.Fingerprint) -> tuple[Recipe, position.Fingerprint, list[str]]:
        """The recipe, with what an earlier version decided otherwise; and a warning for each such thing."""
        recipe, fingerprint, _ = self._afresh
        fingerprint, warnings = position.with_kept_marks(fingerprint, old, recipe)
        if self._options.former_recipe and fingerprint.changes_since(old):
            former = self._options.former_recipe()
            if not (fitting := position.Fingerprint.of(former, fingerprint.settings)).changes_since(old):
                recipe, fingerprint = former, fitting
                warnings.append(
                    "This run began by training on the raw JSON of files named like text, and goes on "
                    "so. A new run reads them as JSON Lines."
                )
        return recipe.with_marks(fingerprint.marks), fingerprint, warnings

    def _begin(self, recipe: Recipe, fingerprint: position.Fingerprint, start: Position) -> None:
        self._recipe, self._fingerprint = recipe, fingerprint
        self._start(Rows(recipe, start, self._rows, self._options.worker_count))

    def _check_hosts_agree(self) -> None:
        least, greatest = self._range_over_hosts(self._fingerprint.checksum())
        if least != greatest:
            sources = "; ".join(map(str, self._fingerprint.sources))
            raise UsageError(f"The hosts do not all see the same data. This one has {sources}.")
        self._hosts_agree = True


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection in which every bit moves every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _summarize(rows: int, arrays: dict[str, jax.Array]) -> jax.Array:
    """Two 32-bit hashes of the first `rows` rows, and the count of targets.

    Integer sums are exact in any order, so on any mesh.
    """
    inputs, targets = (arrays[name].astype(jnp.uint32) for name in ("inputs", "targets"))
    place = jnp.arange(inputs.size, dtype=jnp.uint32).reshape(inputs.shape)
    hashes = [_scramble(_scramble(_scramble(2 * place + salt) + inputs) + targets) for salt in (1, 2)]
    terms, is_real = (*hashes, arrays["targets_segmentation"] != 0), jnp.arange(len(inputs))[:, None] < rows
    return jnp.stack([x.sum(dtype=jnp.uint32, where=is_real) for x in terms])


@functools.cache
def _summarizer(mesh: Any, rows: int) -> Any:
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.jit(functools.partial(_summarize, rows), out_shardings=everywhere)
