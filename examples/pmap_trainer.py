"""The checkpointing module in a trainer of one's own: pmap, a Flax TrainState and a hand-made iterator.

    JAX_NUM_CPU_DEVICES=4 python examples/pmap_trainer.py runs/pmap --steps 50
    JAX_NUM_CPU_DEVICES=2 python examples/pmap_trainer.py runs/pmap --steps 100  # resumes on fewer devices

It needs Flax, and runs as several processes too (see docs/library.md).
"""

import argparse
import functools
import sys

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from MaxText import checkpointing

ROWS, FEATURES = 48, 8


class Batches:
    """Points on a plane. `set_states` lets any number of processes continue the position."""

    def __init__(self) -> None:
        self.next = 0

    def __next__(self) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.random.default_rng(self.next).normal(size=(ROWS, FEATURES)).astype(np.float32)
        self.next += 1
        mine = inputs.reshape(jax.process_count(), jax.local_device_count(), -1, FEATURES)[
            jax.process_index()
        ]
        return mine, mine @ np.arange(FEATURES, dtype=np.float32)

    def get_state(self) -> int:
        return self.next

    def set_state(self, state: int) -> None:
        self.next = state

    def set_states(self, states: list[int]) -> None:
        self.set_state(states[0])


@functools.partial(jax.pmap, axis_name="batch")
def train_step(state: TrainState, inputs: jax.Array, targets: jax.Array) -> tuple[TrainState, jax.Array]:
    loss, grads = jax.value_and_grad(lambda params: ((inputs @ params["w"] - targets) ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=jax.lax.pmean(grads, "batch")), jax.lax.pmean(loss, "batch")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    checkpointing.initialize_distributed()
    state = TrainState.create(apply_fn=None, params={"w": np.zeros(FEATURES, np.float32)}, tx=optax.adam(0.2))
    batches, start = Batches(), 0
    options = checkpointing.Options(checkpoint_period=10, max_num_checkpoints_to_keep=2)
    with checkpointing.CheckpointManager(args.directory, options) as manager:
        if restored := manager.restore(state, batches):
            state, start = restored.state, restored.step + 1
            print(f"Resumed from step {restored.step}, saved with {restored.metadata}.")
        state = checkpointing.to_pmap(state)
        for step in range(start, args.steps):
            state, loss = train_step(state, *next(batches))
            print(f"step {step}  loss {np.asarray(loss)[0]:.4f}")
            is_last = step + 1 == args.steps
            if manager.should_save(step) or is_last:  # from_pmap copies the state, so ask first
                manager.save(
                    step, checkpointing.from_pmap(state), batches, metadata=vars(args), force=is_last
                )
            if manager.reached_preemption(step):
                return 75
    return 0


if __name__ == "__main__":
    sys.exit(main())
