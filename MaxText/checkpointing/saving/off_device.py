"""Copying shards off their devices, and whether a device has room for a copy of its own."""

import collections
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from ..arrays import pinned

DEVICE_HEADROOM = 0.9
"""The share of a device that the program and its snapshots may fill."""


def to_host(shards: Sequence[jax.Array], in_flight: float, platform: str | None = None) -> list[np.ndarray]:
    """Copies at most `in_flight` bytes at once, and starts all of those before it waits for any.

    On CPU nothing is copied: while a view is held, XLA takes a new buffer instead of a donated one.
    """
    platform = platform or jax.default_backend()
    if platform == "cpu":
        return [np.asarray(shard) for shard in shards]
    if platform == "tpu":  # whose transfers are slow once they overflow this buffer; the program needs some
        in_flight = min(in_flight, (int(os.environ.get("TPU_PREMAPPED_BUFFER_SIZE") or 0) or 2**32) * 3 / 4)
    pinned.preparation.stop()
    copy = _through_pinned_memory if platform == "gpu" else _plainly
    return [array for window in _windows(shards, in_flight) for array in copy(window)]


def _windows(shards: Sequence[jax.Array], most: float) -> Iterator[Sequence[jax.Array]]:
    start = total = 0
    for number, shard in enumerate(shards):
        if total and total + shard.nbytes > most:
            yield shards[start:number]
            start, total = number, 0
        total += shard.nbytes
    yield shards[start:]


def _plainly(shards: Sequence[jax.Array]) -> list[np.ndarray]:
    for shard in shards:
        shard.copy_to_host_async()
    return [np.asarray(shard) for shard in shards]


def _through_pinned_memory(shards: Sequence[jax.Array]) -> list[np.ndarray]:
    """The fast way off a GPU. What finds no room there goes plainly."""
    chosen = [number for number, shard in enumerate(shards) if pinned.budget.take(shard.device, shard.nbytes)]
    found: dict[int, np.ndarray] = {}
    try:
        targets = [shards[number].sharding.with_memory_kind(pinned.KIND) for number in chosen]
        copies = jax.device_put([shards[number] for number in chosen], targets, may_alias=False)
        found = dict(zip(chosen, map(np.asarray, copies), strict=True))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not pinned.is_exhausted(error):
            raise
    finally:
        for number in chosen:
            taken = shards[number].device, shards[number].nbytes
            if number in found:
                weakref.finalize(found[number], pinned.budget.give_back, *taken)
            else:
                pinned.budget.give_back(*taken)
    rest = iter(_plainly([shard for number, shard in enumerate(shards) if number not in found]))
    return [found[number] if number in found else next(rest) for number in range(len(shards))]


class Room:
    """Memory that is set aside on devices for a snapshot, for as long as this object lives."""

    _taken: ClassVar[weakref.WeakSet["Room"]] = weakref.WeakSet()
    _most_taken: ClassVar[collections.Counter[Any]] = collections.Counter()
    _program_needs: ClassVar[collections.Counter[Any]] = collections.Counter()

    def __init__(self, nbytes: collections.Counter[Any]) -> None:
        self.nbytes = nbytes

    @classmethod
    def for_copies(cls, shards: Sequence[Any]) -> "Room | None":
        """None unless each device can hold copies of its shards beside the program's peak so far."""
        room = cls(collections.Counter())
        for shard in shards:
            room.nbytes[shard.device] += shard.nbytes
        taken = sum((other.nbytes for other in cls._taken), room.nbytes)
        for device in room.nbytes:
            stats = device.memory_stats() or {}
            # On a TPU, the scratch memory of programs is "reserved", and not "in use".
            peak = stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
            # Our earlier copies are part of that peak, and must not count twice.
            cls._program_needs[device] = max(cls._program_needs[device], peak - cls._most_taken[device])
            limit = DEVICE_HEADROOM * stats.get("bytes_limit", math.inf)
            if cls._program_needs[device] + taken[device] > limit:
                return None
        cls._most_taken |= taken
        cls._taken.add(room)
        return room


def copy_on_device(shards: Sequence[jax.Array]) -> list[jax.Array]:
    return jax.device_put(list(shards), may_alias=False)
