"""One contender's saves while a real model trains, or its restore. Each is a fresh process."""

import contextlib
import shutil
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from MaxText import checkpointing, data, model, pyconfig
from MaxText.checkpointing.arrays import pinned
from MaxText.ckpt.bench import contenders, meter
from MaxText.runtime.concurrency import threads
from MaxText.runtime.job.mesh import create_mesh
from MaxText.runtime.storage import Location, locate

from .workers import Setting, emit, serve

# With Adam's two moments in float32, a layer takes 0.75 GiB, and the embeddings 1.5.
_WIDE = """
    base_emb_dim=2048 base_mlp_dim=8192 base_num_query_heads=16 base_num_kv_heads=16 head_dim=128
    vocab_size=32000 max_target_length=2048 global_batch_size=4
"""
_SIZES = {
    "small": "base_num_decoder_layers=1 max_target_length=16 global_batch_size=1",
    "full": f"{_WIDE} base_num_decoder_layers=3",
    "large": f"{_WIDE} base_num_decoder_layers=25",
}


def to_pinned(state: Any) -> Any:
    places = jax.tree.map(lambda leaf: leaf.sharding.with_memory_kind(pinned.KIND), state)
    return jax.block_until_ready(jax.device_put(state, places))


class BareCopy:
    """The floor for a pause: the state goes to pinned memory, and no further."""

    @contextlib.contextmanager
    def saving(self, folder: Location) -> Iterator[contenders.Saving]:
        yield contenders.Saving(to_pinned, lambda: None)


CONTENDERS = {
    "copy": BareCopy(),
    "ours": contenders.Ours(checkpointing.Options(), ["direct"]),
    "snapshot": contenders.Ours(checkpointing.Options(checkpoint_device_snapshot=True), ["direct"]),
    "orbax": contenders.Orbax(compression=True, modes=["direct"]),
}


class Training:
    def __init__(self, config: pyconfig.Config, mesh: jax.sharding.Mesh) -> None:
        self.state = model.create_state(config, mesh)
        self._step = model.make_train_step(config, mesh)
        with data.train_batches(config, model.batch_sharding(mesh)) as batches:
            self._batch = next(batches).arrays

    def step(self) -> float:
        """Returns its seconds."""
        started = time.perf_counter()
        self.state, metrics = self._step(self.state, self._batch)
        jax.block_until_ready(metrics)
        return time.perf_counter() - started


@jax.jit
def digest(state: Any) -> jax.Array:
    """Of every bit, and of its place in its array."""

    def weighted_sum(leaf: jax.Array) -> jax.Array:
        words = jax.lax.bitcast_convert_type(leaf, jnp.uint32).ravel()
        return jnp.sum(words * (2 * jnp.arange(words.size, dtype=jnp.uint32) + 1), dtype=jnp.uint32)

    return jnp.stack([weighted_sum(leaf) for leaf in jax.tree.leaves(state)])


def measure(setting: Setting, action: str, name: str) -> None:
    flags = ["run_name=check", "dataset_type=synthetic", *_SIZES[setting.size].split()]
    config, mesh = pyconfig.initialize(["base.yml", *flags]), create_mesh((1, 1, 1), (1, 1, 1), None)
    folder, contender = locate(setting.folder / "timed"), CONTENDERS[name]
    if action == "restore":
        figures = restore(contender, folder, model.abstract_state(config, mesh))
        emit(digest=figures.pop("digest"), restore=figures)
        return
    training = Training(config, mesh)
    step_seconds = statistics.median([training.step() for _ in range(8)])
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(training.state))
    emit(state_bytes=nbytes, step_seconds=step_seconds, peak_device_bytes_without_saves=peak_device_bytes())
    if name == "ours":
        emit(preparation=begin_run(folder, training, step_seconds))
    for turn in ("first_save", "second_save"):
        figures = save(contender, folder, training, step_seconds)
        emit(digest=figures.pop("digest"), **{turn: figures}, peak_device_bytes=peak_device_bytes())
    if name == "copy":
        shardings = jax.tree.map(lambda leaf: leaf.sharding, training.state)
        on_host, training.state = to_pinned(training.state), None
        started = time.perf_counter()
        jax.block_until_ready(jax.device_put(on_host, shardings))
        emit(to_device_seconds=time.perf_counter() - started)


def begin_run(folder: Location, training: Training, step_seconds: float) -> dict:
    """As a job does, it asks for a step to resume from, and trains while its memory is pinned."""
    with checkpointing.CheckpointManager(folder) as manager:
        manager.restore(training.state)
        steps = [training.step()]
        while not pinned.preparation.running.done():
            steps.append(training.step())
    return {"seconds": sum(steps), "lost_seconds": sum(steps) - len(steps) * step_seconds}


def save(contender: Any, folder: Location, training: Training, step_seconds: float) -> dict:
    """Trains on until the save is committed. What those steps take beyond their usual time is lost too."""
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.make_folder()
    saved = digest(training.state).tolist()
    with contender.saving(folder) as saving:
        started = time.perf_counter()
        saving.start(training.state)
        pause = time.perf_counter() - started
        committed = threads.start("timing", lambda: (saving.wait(), time.perf_counter() - started)[1])
        steps = [training.step()]
        while not committed.done():
            steps.append(training.step())
    return {
        "pause_seconds": pause,
        "seconds": committed.result(),
        "steps_meanwhile": len(steps),
        "slowdown_meanwhile": statistics.mean(steps) / step_seconds - 1,
        "lost_seconds": pause + sum(steps) - len(steps) * step_seconds,
        "digest": saved,
    }


def restore(contender: Any, folder: Location, template: Any) -> dict:
    meter.evict(folder)
    with contender.restoring(folder, template, "direct") as read:
        started = time.perf_counter()
        state = jax.block_until_ready(read())
        seconds = time.perf_counter() - started
    return {"seconds": seconds, "peak_device_bytes": peak_device_bytes(), "digest": digest(state).tolist()}


def peak_device_bytes() -> int:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


if __name__ == "__main__":
    serve(measure)
