"""One launch of a program for Orbax: it resumes, and saves two more steps. `beside_stock` runs it."""

import json
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp

from MaxText.checkpointing import orbax as ours
from MaxText.ckpt.bench.settings import Settings
from MaxText.ckpt.bench.workloads import Values, abstract_state


def main(contender: str, folder: str, workload: str, scale: str) -> None:
    """The contender `raw` is stock Orbax without compression."""
    library = ours if contender == "ours" else ocp
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (1, -1, 1)), ("data", "fsdp", "tensor"))
    template = abstract_state(Settings(workload=workload, scale=float(scale)), mesh)
    how = ocp.checkpoint_utils.construct_restore_args(template)
    handler = ocp.PyTreeCheckpointHandler(use_compression=contender != "raw")
    leaves, start = jax.tree.leaves(template), 0
    figures: dict[str, float] = {
        "arrays": len(leaves),
        "bytes": sum(x.size * x.dtype.itemsize for x in leaves),
    }
    with library.CheckpointManager(folder, item_handlers=handler) as manager:
        if (latest := manager.latest_step()) is not None:
            started = time.perf_counter()
            state = jax.block_until_ready(manager.restore(latest, args=ocp.args.PyTreeRestore(template, how)))
            figures["restore"], start = time.perf_counter() - started, latest + 1
            Values("normal", latest).check(state, template, contender)
        for step in (start, start + 1):
            state = Values("normal", step).fill(template)
            started = time.perf_counter()
            manager.save(step, args=ocp.args.PyTreeSave(state))
            figures["pause"] = time.perf_counter() - started
            manager.wait_until_finished()
            figures["save"] = time.perf_counter() - started
            print("figures:", json.dumps({"step": step, **figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
