"""One process of a job that validates 1,000 leaves twice, and prints the seconds."""

import json
import time

import jax
import numpy as np

from MaxText import checkpointing
from MaxText.runtime.job.agreement import Channel
from MaxText.runtime.job.mesh import create_mesh

SPECS = (jax.P("fsdp", "tensor"), jax.P("tensor", "fsdp"), jax.P(("fsdp", "tensor"), None))


def main() -> None:
    jax.config.update("jax_cpu_collectives_implementation", None)
    checkpointing.initialize_distributed("cpu")
    mesh = create_mesh((2, -1, 2), (1, 1, 1), num_slices=1)
    state = {
        f"leaf_{number}": jax.ShapeDtypeStruct(
            (mesh.size * (number + 1), mesh.size),
            np.float32,
            sharding=jax.NamedSharding(mesh, SPECS[number % len(SPECS)]),
        )
        for number in range(1000)
    }
    channel, seconds = Channel(timeout=600), []
    for _ in range(2):
        channel.run("lining up", lambda _: None)
        started = time.perf_counter()
        checkpointing.validate_sharding(state, params=state, ways=mesh.size // 2)
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
