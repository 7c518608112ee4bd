"""One process of a job that saves and restores, and prints its traffic with the coordination service.

python -m benchmarks.support.coordination DIRECTORY
"""

import collections
import json
import sys
from typing import Any

import jax

from MaxText import checkpointing
from MaxText.ckpt.bench import Settings, workloads
from MaxText.runtime.job.board import ServiceBoard
from MaxText.runtime.job.mesh import create_mesh


def count_calls(method: str, tally: collections.Counter[str]) -> None:
    """Signs of life follow the clock and not the job, so they are counted apart."""
    original = getattr(ServiceBoard, method)

    def counted(board: ServiceBoard, key: str, *args: Any, **options: Any) -> Any:
        result = original(board, key, *args, **options)
        if "pulses" in key:
            tally["signs of life"] += 1
        else:
            tally["calls"] += 1
            tally["bytes"] += len(key) + len(json.dumps(args[0] if method == "post" else result))
        return result

    setattr(ServiceBoard, method, counted)


def main(directory: str) -> None:
    jax.config.update("jax_cpu_collectives_implementation", None)
    checkpointing.initialize_distributed("cpu")
    tally: collections.Counter[str] = collections.Counter()
    for method in ("post", "peek", "wait", "by_process", "clear"):
        count_calls(method, tally)
    mesh = create_mesh((1, -1, 1), (1, 1, 1), num_slices=1)
    template = workloads.abstract_state(Settings(workload="small", arrays=100), mesh)
    state, traffic = workloads.Values("normal", 0).fill(template), {}
    with checkpointing.CheckpointManager(directory, checkpointing.Options(checkpoint_period=1000)) as manager:
        for name, operation in {
            "save": lambda: manager.save(1, state, force=True),
            "100 other steps": lambda: [manager.save(step, state) for step in range(2, 102)],
            "restore": lambda: manager.restore(template),
        }.items():
            tally.clear()
            operation()
            manager.wait_until_finished()
            traffic[name] = {kind: tally[kind] for kind in ("calls", "bytes", "signs of life")}
    print(json.dumps(traffic))


if __name__ == "__main__":
    main(sys.argv[1])
