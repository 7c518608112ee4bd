"""The least that a checkpoint can cost: raw shards in a few files, with a CRC-32C each, and fsync.

Replicas share the writing, threads overlap the I/O, and a shard is read straight into the buffer that its
device adopts. There is no standard format, no validation, no atomic commit and no handling of failures.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import jax
import numpy as np

from ...checkpointing.restoring.buffers import aligned_empty
from ...runtime.concurrency import threads
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from .contenders import Saving

_THREADS = 8
_BLOCK_BYTES = 2**20  # checked while it is still in the CPU's cache
_TASK_BYTES = 16 * 2**20

Extent = tuple[tuple[int, int], ...]
"""A shard's start and stop on each axis."""


class Stored(NamedTuple):
    leaf: int
    extent: Extent
    file: str
    offset: int
    nbytes: int
    checksum: int


@dataclasses.dataclass(frozen=True)
class PlainFiles:
    line_up: Callable[[], None]
    modes: Sequence[str]

    @contextlib.contextmanager
    def saving(self, folder: Location) -> Iterator[Saving]:
        tasks = []

        def start(state: Any) -> None:
            tasks.append(threads.start("writing plain files", _write, folder, own_shards(state)))

        def wait() -> None:
            tasks.pop().result()
            self.line_up()

        yield Saving(start, wait)

    @contextlib.contextmanager
    def restoring(self, folder: Location, template: Any, mode: str) -> Iterator[Callable[[], Any]]:
        yield functools.partial(_restore, folder, template)


def _extent(box: Any, shape: tuple[int, ...]) -> Extent:
    return tuple(part.indices(size)[:2] for part, size in zip(box, shape, strict=True))


@functools.cache
def _holders(sharding: Any, shape: tuple[int, ...]) -> dict[Extent, list[Any]]:
    holders = collections.defaultdict(list)
    for device, box in sharding.devices_indices_map(shape).items():
        holders[_extent(box, shape)].append(device)
    return dict(holders)


def own_shards(state: Any) -> list[tuple[int, Extent, np.ndarray]]:
    shards = []
    for leaf, array in enumerate(jax.tree.leaves(state)):
        local = {shard.device: shard.data for shard in array.addressable_shards}
        for turn, (extent, devices) in enumerate(_holders(array.sharding, array.shape).items(), leaf):
            if (writer := devices[turn % len(devices)]) in local:
                shards.append((leaf, extent, np.asarray(local[writer])))
    return shards


def _write(folder: Location, shards: list[tuple[int, Extent, np.ndarray]]) -> None:
    count = min(_THREADS, 1 + sum(data.nbytes for _, _, data in shards) // _TASK_BYTES)
    shards = sorted(shards, key=lambda shard: -shard[2].nbytes)

    def write_file(number: int) -> list[Stored]:
        name, index, offset = f"{jax.process_index()}.{number}.data", [], 0
        with open((folder / name).path, "wb", buffering=_BLOCK_BYTES // 2) as file:
            for leaf, extent, data in shards[number::count]:
                checksum = 0
                for block in _blocks(data):
                    checksum = google_crc32c.extend(checksum, block)
                    file.write(block)
                index.append(Stored(leaf, extent, name, offset, data.nbytes, checksum))
                offset += data.nbytes
            file.flush()
            os.fsync(file.fileno())
        return index

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        index = list(itertools.chain.from_iterable(pool.map(write_file, range(count))))
    (folder / f"{jax.process_index()}.json").write_bytes(json.dumps(index).encode())  # syncs the folder too


def _blocks(array: np.ndarray) -> list[Any]:
    raw = array.reshape(-1).view(np.uint8)
    return [raw[start : start + _BLOCK_BYTES] for start in range(0, len(raw), _BLOCK_BYTES)]


def _empty(extent: Extent, dtype: np.dtype[Any]) -> np.ndarray:
    shape = [stop - start for start, stop in extent]
    return aligned_empty(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _overlap(stored: Extent, wanted: Extent) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What two shards have in common, as a box in each."""
    common = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(stored, wanted, strict=True)]
    if any(start >= stop for start, stop in common):
        return None

    def box(extent: Extent) -> tuple[slice, ...]:
        return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(common, extent, strict=True))

    return box(stored), box(wanted)


def empty_cells(leaf: jax.ShapeDtypeStruct) -> dict[Extent, np.ndarray]:
    """Memory for each of this process's distinct shards."""
    return {
        extent: _empty(extent, leaf.dtype)
        for extent, devices in _holders(leaf.sharding, leaf.shape).items()
        if any(device.process_index == jax.process_index() for device in devices)
    }


def _restore(folder: Location, template: Any) -> Any:
    leaves, structure = jax.tree.flatten(template)
    cells = [empty_cells(leaf) for leaf in leaves]

    def read(shards: list[Stored]) -> None:
        with io.BufferedReader(io.FileIO((folder / shards[0].file).path), 2**16) as file:
            for shard in shards:
                wanted = cells[shard.leaf]
                as_it_is = shard.extent in wanted
                data = wanted[shard.extent] if as_it_is else _empty(shard.extent, leaves[shard.leaf].dtype)
                file.seek(shard.offset)
                checksum = 0
                for block in _blocks(data):
                    file.readinto(block)
                    checksum = google_crc32c.extend(checksum, block)
                if checksum != shard.checksum:
                    raise DamageError(f"{folder / shard.file}: a checksum does not match.")
                for extent, cell in () if as_it_is else wanted.items():
                    if boxes := _overlap(shard.extent, extent):
                        cell[boxes[1]] = data[boxes[0]]

    needed = (
        shard
        for shard in _read_indexes(folder)
        if shard.extent in cells[shard.leaf]
        or any(_overlap(shard.extent, cell) for cell in cells[shard.leaf])
    )
    tasks = itertools.groupby(needed, lambda shard: (shard.file, shard.offset // _TASK_BYTES))
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(read, [list(shards) for _, shards in tasks]))
    return jax.tree.unflatten(structure, map(on_devices, leaves, cells))


def _read_indexes(folder: Location) -> Iterator[Stored]:
    for process in range(jax.process_count()):
        for leaf, extent, *place in json.loads((folder / f"{process}.json").read_bytes()):
            yield Stored(leaf, tuple(map(tuple, extent)), *place)


def on_devices(leaf: jax.ShapeDtypeStruct, cells: dict[Extent, np.ndarray]) -> jax.Array:
    return jax.make_array_from_callback(
        leaf.shape, leaf.sharding, lambda box: cells[_extent(box, leaf.shape)]
    )
