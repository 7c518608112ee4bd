"""Memory to read into: on the host, for CPU devices their own, and for GPUs their pinned memory.

A CPU device can adopt NumPy's memory, but then cannot reuse it when it is donated, so the first step after a
restore would hold the state twice. To copy it would take longer than to read it. So large arrays are read
into buffers that XLA has allocated, before anything else has seen them.
"""

import collections
import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, PartitionSpec

from ...runtime.jax_settings import NO_MESH
from ...runtime.private import SingleDeviceSharding
from ..arrays import pinned
from ..arrays.tree import Shape

ALIGNMENT = 64
_HUGE_PAGE = 2 * 2**20
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23  # Linux's; Python has no name for the second
_LEAST_SHARD_BYTES = 2**16
_WORTH_COMPILING_BYTES = 32 * 2**20
_PROGRAM_RESULTS = 64


class Blank(NamedTuple):
    """A shard on a CPU device or in a GPU's pinned memory, and that memory."""

    shard: jax.Array
    memory: np.ndarray


class Wish(NamedTuple):
    devices: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_worthwhile(self) -> bool:
        """Devices pack narrower types, so those do not lie there as they are stored."""
        return self.nbytes >= _LEAST_SHARD_BYTES and jax.dtypes.itemsize_bits(self.dtype) >= 8


def aligned_empty(nbytes: int) -> np.ndarray:
    """Uninitialised bytes that a CPU device adopts without a copy. Never reuse them."""
    spare: np.ndarray
    if nbytes and nbytes % _HUGE_PAGE == 0 and sys.platform == "linux":
        # Whole huge pages save the 512 faults of two ragged ends. malloc's header would make the slack real.
        pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        alignment, spare = _HUGE_PAGE, np.frombuffer(pages, np.uint8)
        _advise(spare, _MADV_HUGEPAGE)
    else:
        alignment, spare = ALIGNMENT, np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % alignment
    return spare[start : start + nbytes]


def host_cells(count: int, shape: Shape, dtype: np.dtype[Any]) -> list[np.ndarray]:
    """In one block: the kernel backs that with huge pages, which halves the time to fill it."""
    nbytes = math.prod(shape) * dtype.itemsize
    stride = -(-nbytes // ALIGNMENT) * ALIGNMENT
    block = aligned_empty(count * stride).reshape(count, stride)[:, :nbytes].view(dtype)
    return [row.reshape(shape) for row in block]


def device_blanks(wishes: Sequence[Wish | None]) -> list[dict[Any, Blank] | None]:
    """For each wish, a blank on each of its devices; or None where a copy costs less."""
    by_devices: dict[tuple[Any, ...], collections.Counter[Wish]] = collections.defaultdict(
        collections.Counter
    )
    for wish in wishes:
        if wish and wish.is_worthwhile and wish.devices[0].platform == "cpu":
            by_devices[wish.devices][wish] += 1
    found: dict[Wish | None, list[dict[Any, Blank]]] = collections.defaultdict(list)
    for devices, counts in by_devices.items():
        if len(devices) * sum(wish.nbytes for wish in counts.elements()) >= _WORTH_COMPILING_BYTES:
            for wish, array in _allocate(counts):
                found[wish].append(
                    {x: _blank(array.addressable_data(at), wish) for at, x in enumerate(devices)}
                )
    return [found[wish].pop() if wish in found else None for wish in wishes]


def pinned_blanks(wish: Wish) -> dict[Any, Blank] | None:
    """For an array that is about to be read. None where it must take XLA's ordinary, staged copy."""
    # JAX would narrow 64-bit types on a thread that has not enabled them.
    if wish.devices[0].platform != pinned.PLATFORM or not wish.is_worthwhile or wish.dtype.itemsize > 4:
        return None
    blanks = {}
    for device in wish.devices:
        if (shard := pinned.allocate(device, wish.shape, wish.dtype)) is None:
            return None
        weakref.finalize(shard, pinned.budget.give_back, device, wish.nbytes)
        view = np.asarray(shard)
        if not (view.flags.c_contiguous and view.ctypes.data == shard.unsafe_buffer_pointer()):
            return None  # what we wrote there would not be what the device gets
        blanks[device] = _blank(shard, wish)
    return blanks


def to_devices(blanks: dict[Any, Blank]) -> dict[Any, jax.Array]:
    """The filled shards. It waits for those that travel, so that their pinned memory can serve the next."""
    shards = {device: blank.shard for device, blank in blanks.items()}
    if next(iter(shards.values())).sharding.memory_kind != pinned.KIND:
        return shards
    places = [SingleDeviceSharding(device, memory_kind="device") for device in shards]
    moved = jax.block_until_ready(jax.device_put(list(shards.values()), places))
    return dict(zip(shards, moved, strict=True))


def _allocate(counts: collections.Counter[Wish]) -> Iterator[tuple[Wish, jax.Array]]:
    """Compiling takes time with the square of a program's results, so small programs run several times."""
    kinds = counts.most_common()
    for start in range(0, len(kinds), _PROGRAM_RESULTS):
        missing = collections.Counter(dict(kinds[start : start + _PROGRAM_RESULTS]))
        runs = math.ceil(missing.total() / _PROGRAM_RESULTS)
        results = tuple(wish for wish, count in missing.items() for _ in range(math.ceil(count / runs)))
        for _ in range(runs):
            with jax.set_mesh(NO_MESH):
                arrays = jax.block_until_ready(_allocator(results)())
            for wish, array in zip(results, arrays, strict=True):
                if missing[wish]:
                    missing[wish] -= 1
                    yield wish, array


@functools.lru_cache(maxsize=16)
def _allocator(wishes: tuple[Wish, ...]) -> Any:
    """A program that writes nothing into its results, so that none of their pages is touched."""
    shapes = [jax.ShapeDtypeStruct(wish.shape, wish.dtype) for wish in wishes]
    mesh = Mesh(np.array(wishes[0].devices), ("device",))
    untouched = buffer_callback(lambda context, results: None, shapes)
    return jax.jit(
        jax.shard_map(untouched, mesh=mesh, in_specs=(), out_specs=PartitionSpec("device"), check_vma=False),
        compiler_options={"xla_backend_optimization_level": 0},
    )


def _blank(shard: jax.Array, wish: Wish) -> Blank:
    address = shard.unsafe_buffer_pointer()
    memory: Any = (ctypes.c_uint8 * wish.nbytes).from_address(address)
    memory.owner = shard  # which must live as long as any view of it
    raw = np.frombuffer(memory, np.uint8)
    _advise(raw, _MADV_HUGEPAGE)
    return Blank(shard, raw.view(wish.dtype).reshape(wish.shape))


def fault_in(raw: np.ndarray) -> None:
    """For bytes that are about to be filled: one request for all their pages costs less than a fault each."""
    _advise(raw, _MADV_POPULATE_WRITE)


def _advise(raw: np.ndarray, advice: int) -> None:
    """A kernel that does not know the advice refuses it, and nothing but speed is lost."""
    if raw.nbytes >= _HUGE_PAGE and sys.platform == "linux":
        address = raw.__array_interface__["data"][0]
        start = address - address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + raw.nbytes - start), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
