"""States to save, and ways to compare and damage them."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText import checkpointing
from MaxText.runtime.storage import DiskLocation


def mesh_of(shape, names=("x", "y", "z"), devices=None):
    devices = jax.devices()[: np.prod(shape)] if devices is None else devices
    return Mesh(np.array(devices).reshape(shape), names[: len(shape)])


def noise(shape, dtype=np.float32, seed=0):
    """Random bits, so floats include NaN payloads and denormals; the first element is -0.0."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    array = raw.view(dtype)
    if array.size and jnp.issubdtype(dtype, jnp.floating):
        array[0] = -0.0
    return array.reshape(shape)


def finite_noise(shape, seed=0):
    """For tests of retention, which keeps a step for being the last finite one."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def place(array, mesh, *spec):
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.make_array_from_callback(array.shape, sharding, lambda box: np.array(array[box]), array.dtype)


def abstract(array, mesh, *spec):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def assert_holds(array, expected):
    """Every local shard of `array` has the bits of its part of `expected`."""
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == expected[shard.index].tobytes()


def assert_same(got, expected):
    """The same structure, types and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert type(one) is type(other), path
        if isinstance(one, jax.Array):
            assert jax.typeof(one) == jax.typeof(other), path
            if jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key):
                one, other = jax.random.key_data(one), jax.random.key_data(other)
        if hasattr(one, "dtype"):
            one, other = np.asarray(one), np.asarray(other)
            assert (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes()), path
        else:
            assert one == other, path


class Position:
    """The least that counts as a data iterator."""

    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Counter(Position):
    """Batch N is the number N."""

    def __next__(self):
        self.state += 1
        return self.state - 1


def manager(folder, **options):
    """Saves at every step unless told otherwise."""
    return checkpointing.CheckpointManager(
        folder, checkpointing.Options(**{"checkpoint_period": 1, **options})
    )


def save(folder, state, step=0, iterator=None, **options):
    with manager(folder, **options) as saver:
        assert saver.save(step, state, iterator)


def restore(folder, template, iterator=None, **options):
    with manager(folder, **options) as restorer:
        return restorer.restore(template, iterator)


def files_in(folder):
    return sorted(path for path in pathlib.Path(folder).rglob("*") if path.is_file())


def contents(folder):
    return {path: path.read_bytes() for path in files_in(folder)}


def flip_bit(file, offset=None, bit=0):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1 << bit
    file.write_bytes(data)


def damage_value(folder, array):
    """Flips a bit in the stored copy of these bytes."""
    needle = np.ascontiguousarray(array).tobytes()[:64]
    file = next(file for file in files_in(folder) if needle in file.read_bytes())
    flip_bit(file, file.read_bytes().index(needle) + 8)


_read_directly, _written = [], []


def _counting(method, tally, measure):
    def counted(file, *args):
        result = method(file, *args)
        tally.append(measure(file, result))
        return result

    return counted


DiskLocation.read_range = _counting(DiskLocation.read_range, _read_directly, lambda _, data: len(data))
DiskLocation.read_into = _counting(DiskLocation.read_into, _read_directly, lambda _, count: count)
DiskLocation.create = _counting(DiskLocation.create, _written, lambda file, _: file.size())


def bytes_written():
    """All that this process has written of steps on disks."""
    return sum(_written)


def array_bytes_read():
    """All that this process has read from disks of chunks and their index."""
    return sum(_read_directly) + tensorstore_count("file/bytes_read")


def tensorstore_count(name):
    """A counter of this process, such as "file/bytes_written"."""
    found = ts.experimental_collect_matching_metrics(f"/tensorstore/kvstore/{name}")
    return sum(
        value["value"] for metric in found for value in metric["values"] if metric["name"].endswith(name)
    )
