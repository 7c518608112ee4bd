"""A library user's Grain pipeline. As a script, one process of their job: own_pipeline.py FOLDER STEPS"""

import itertools
import sys

import grain
import jax
import numpy as np

from MaxText import checkpointing
from MaxText.data import StreamBatches

IN_THIS_THREAD = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
BATCH = 6


def make_stream(index, count):
    """Shuffles, filters and packs, so that no count of rows tells where a stream is."""
    documents = grain.MapDataset.range(1, 400).shuffle(seed=3)[index::count].filter(lambda n: n % 5)
    tokens = documents.map(lambda n: {"tokens": np.full(1 + n % 6, n, np.int32)})
    packed = grain.experimental.FirstFitPackIterDataset(
        tokens.to_iter_dataset(IN_THIS_THREAD), length_struct={"tokens": 16}, num_packing_bins=3
    )
    return packed.map(lambda row: {"tokens": row["tokens"], "stream": index})


def main(folder, steps):
    checkpointing.initialize_distributed()
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    gather = jax.jit(lambda batch: batch, out_shardings=jax.NamedSharding(mesh, jax.P()))
    batches = StreamBatches(make_stream, jax.NamedSharding(mesh, jax.P("rows", None)), BATCH, finite=True)
    with batches, checkpointing.CheckpointManager(folder) as manager:
        restored = manager.restore({"taken": 0}, batches)
        taken = restored.state["taken"] if restored else 0
        for batch in itertools.islice(batches, steps):
            print("batch", np.asarray(gather(batch)["tokens"]).tolist())
            taken += 1
        manager.save(taken, {"taken": taken}, batches, force=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
