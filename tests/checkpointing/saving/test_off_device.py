"""What only accelerators need, on CPU devices and on stand-ins that report a TPU's memory."""

import functools
import gc
import types

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from MaxText import checkpointing
from MaxText.checkpointing.arrays import pinned
from MaxText.checkpointing.format import zarr
from MaxText.checkpointing.saving import off_device

KIB, GIB = 2**10, 2**30


def shards(count):
    return [jax.device_put(np.full(KIB, number, np.uint8)) for number in range(count)]


def numbers(arrays):
    return [int(np.asarray(array)[0]) for array in arrays]


@pytest.fixture
def plain_copies(monkeypatch):
    """How many shards went the ordinary way, for each call."""
    calls, plainly = [], off_device._plainly
    monkeypatch.setattr(off_device, "_plainly", lambda some: calls.append(len(some)) or plainly(some))
    monkeypatch.setattr(pinned, "budget", pinned.Budget())
    return calls


def test_past_the_cap_on_pinned_memory_copies_are_ordinary_until_some_is_free(plain_copies, monkeypatch):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(4 * KIB / GIB))  # of which we take 3
    first = off_device.to_host(shards(5), GIB, "gpu")
    second = off_device.to_host(shards(2), GIB, "gpu")
    assert (numbers(first), numbers(second)) == ([0, 1, 2, 3, 4], [0, 1])
    view = first[0][10:]
    del first
    gc.collect()
    assert numbers(off_device.to_host(shards(3), GIB, "gpu")) == [0, 1, 2]
    assert (plain_copies, view[0]) == ([2, 2, 1], 0)


def test_a_pinned_pool_that_the_program_has_filled_costs_only_speed(plain_copies, monkeypatch):
    def exhausted(*args, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")

    some = shards(3)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", exhausted)
        assert numbers(off_device.to_host(some, GIB, "gpu")) == [0, 1, 2]
    assert (plain_copies, pinned.budget.held.total()) == ([3], 0)


@pytest.mark.parametrize("snapshot", [False, True])
def test_no_more_leaves_the_devices_at_once_than_the_flag_allows(
    plain_copies, monkeypatch, tmp_path, snapshot
):
    monkeypatch.setattr(off_device, "to_host", functools.partial(off_device.to_host, platform="tpu"))
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    state = {str(number): jax.device_put(np.full(2 * KIB, number, np.uint8), sharding) for number in range(6)}
    options = checkpointing.Options(
        checkpoint_storage_device_host_concurrent_gb=4 * KIB / GIB, checkpoint_device_snapshot=snapshot
    )
    with checkpointing.CheckpointManager(tmp_path, options) as manager:
        manager.save(0, state)
    assert [count for count in plain_copies if count] == [4, 4, 4]
    assert numbers(checkpointing.load(tmp_path, state).values()) == list(range(6))


@pytest.mark.parametrize(("host_kib", "plain"), [(100, 2), (12, 4)])
def test_each_gpu_has_its_own_cap_within_the_hosts_memory(plain_copies, monkeypatch, host_kib, plain):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(4 * KIB / GIB))
    monkeypatch.setattr(pinned, "_host_bytes", lambda: host_kib * KIB)
    some = [jax.device_put(shard, device) for device in jax.devices()[:2] for shard in shards(4)]
    assert numbers(off_device.to_host(some, GIB, "gpu")) == [0, 1, 2, 3] * 2
    assert plain_copies == [plain]


def test_a_tpus_window_stays_within_its_premapped_buffer(plain_copies, monkeypatch):
    monkeypatch.setenv("TPU_PREMAPPED_BUFFER_SIZE", str(4 * KIB))
    off_device.to_host(shards(7), GIB, "tpu")
    assert plain_copies == [3, 3, 1]


class Chip:
    def __init__(self, **stats):
        self.stats = {"bytes_limit": 100, **stats}
        self.shard = types.SimpleNamespace(device=self, nbytes=30)

    def memory_stats(self):
        return self.stats


def test_a_tpus_reserved_memory_counts_against_a_snapshot():
    assert off_device.Room.for_copies([Chip(peak_bytes_in_use=30).shard])
    assert not off_device.Room.for_copies([Chip(peak_bytes_in_use=30, peak_bytes_reserved=40).shard])


def test_a_snapshot_that_is_still_held_counts_and_one_that_is_gone_does_not():
    chip = Chip(peak_bytes_in_use=50)
    first = off_device.Room.for_copies([chip.shard])
    chip.stats["peak_bytes_in_use"] = 80
    assert first
    assert not off_device.Room.for_copies([chip.shard])
    del first
    assert off_device.Room.for_copies([chip.shard])


@given(
    st.lists(st.sampled_from([1, 3, 17, 70]), min_size=2, max_size=3).flatmap(
        lambda shape: st.tuples(st.just(shape), st.permutations(range(len(shape))))
    ),
    st.sampled_from(["uint8", "bfloat16", "float32", "complex64", "complex128"]),
)
def test_a_transposed_shard_is_stored_as_one_in_order(layout, dtype):
    (shape, axes), dtype = layout, np.dtype(dtype)
    raw = np.random.default_rng(0).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    shard = raw.view(dtype).reshape(shape)
    turned = np.ascontiguousarray(shard.transpose(axes)).transpose(np.argsort(axes))
    assert bytes(zarr.encode(turned, compressed=False).body) == raw.tobytes()
