"""What a GPU does with pinned memory, on CPU devices and their `pinned_host` memory."""

import functools
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.arrays import pinned
from MaxText.checkpointing.saving import off_device
from tests.support import states


@pytest.fixture(autouse=True)
def allocated(monkeypatch):
    """Takes the CPU for a GPU, and lists the buffers that are asked of its pools."""
    calls, allocate = [], pinned.allocate
    monkeypatch.setattr(pinned, "PLATFORM", "cpu")
    monkeypatch.setattr(pinned, "budget", pinned.Budget())
    monkeypatch.setattr(pinned, "allocate", lambda *wish: calls.append(wish) or allocate(*wish))
    monkeypatch.setattr(off_device, "to_host", functools.partial(off_device.to_host, platform="gpu"))
    return calls


def state():
    mesh = states.mesh_of((2, 4))
    return {
        "split": states.place(states.noise((512, 512)), mesh, "x", "y"),
        "half replicated": states.place(states.noise((256, 512), jnp.bfloat16), mesh, None, "x"),
        "count": states.place(np.int32(3), mesh),
        "key": jax.random.key(1),
        "name": "text",
    }


@pytest.mark.parametrize("told_by", ["restore", "a save that is not due"])
def test_just_what_the_first_save_needs_is_pinned_before_it(tmp_path, allocated, told_by):
    with checkpointing.CheckpointManager(
        tmp_path, checkpointing.Options(save_checkpoint_on_start=False)
    ) as m:
        assert not (m.restore(state()) if told_by == "restore" else m.save(1, state()))
        pinned.preparation.running.result()
        prepared, count = pinned.budget.most_held.copy(), len(allocated)
        assert (prepared.total(), pinned.budget.held.total()) == (2**20 + 2**18 + 4 + 8, 0)
        m.save(2, state())
        pinned.preparation.running.result()
        pinned.budget.most_held.clear()
        m.save(3, state(), force=True)
    assert (pinned.budget.most_held, len(allocated)) == (prepared, count)


def test_a_save_ends_the_preparation_and_takes_its_memory(tmp_path, monkeypatch, allocated):
    allocate, begun = pinned.allocate, threading.Event()

    def slowly(*wish):
        buffer = allocate(*wish)
        begun.set()
        pinned.preparation._stopped.wait(60)
        return buffer

    monkeypatch.setattr(pinned, "allocate", slowly)
    ones = {name: jnp.ones(256) for name in "abc"}
    with checkpointing.CheckpointManager(tmp_path) as manager:
        manager.restore(ones)
        begun.wait(60)
        manager.save(0, ones)
    assert (len(allocated), pinned.budget.most_held.total()) == (1, 3 * 1024)


@pytest.mark.parametrize("pool_bytes", [2**30, 2**18, 1])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_restore_reads_into_pinned_memory_while_there_is_room(
    tmp_path, monkeypatch, pool_bytes, compressed
):
    checkpointing.save(tmp_path / "a", state(), checkpointing.Options(checkpoint_compression=compressed))
    gc.collect()
    monkeypatch.setattr(pinned, "budget", pinned.Budget())
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(pool_bytes / 2**30))
    restored = checkpointing.load(tmp_path / "a", state())
    assert pinned.budget.held.total() == 0
    assert len(pinned.budget.most_held) == (8 if pool_bytes > 1 else 0)
    states.assert_same(restored, state())
    assert {shard.data.sharding.memory_kind for shard in restored["split"].addressable_shards} == {"device"}
    assert jax.jit(lambda x: x[0], donate_argnums=0)(restored["split"]).shape == (512,)
