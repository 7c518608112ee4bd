"""`Guard` around a loop that has no model and no config. The trainer's tests cover the details."""

import math

import pytest

from MaxText.checkpointing import CheckpointError, CheckpointManager, Options
from MaxText.checkpointing.guard import Guard, Trouble


class Counter:
    """Batch N is the number N."""

    next = 0

    def __next__(self):
        self.next += 1
        return self.next - 1

    def get_state(self):
        return self.next

    def set_state(self, state):
        self.next = state


def train(folder, loss_of, steps=8, **how):
    """Returns the sum of the batches that stayed."""
    with CheckpointManager(folder, Options(checkpoint_period=4)) as manager:
        while True:
            restored = manager.restore({"sum": 0}, batches := Counter())
            state, start = (restored.state, restored.step + 1) if restored else ({"sum": 0}, 0)
            with Guard(manager, restored, **how) as guard:
                try:
                    for step in range(start, steps):
                        state = {"sum": state["sum"] + (batch := next(batches))}
                        guard.check(step, loss_of(batch))
                        manager.save(step, state, batches, metadata=guard.metadata())
                    return state["sum"]
                except Trouble as trouble:
                    guard.roll_back(trouble)


def test_a_loop_that_passes_only_its_loss_is_rolled_back(tmp_path):
    total = train(tmp_path, lambda batch: math.nan if batch == 6 else 1.0, max_rollbacks=1)
    assert total == sum([0, 1, 2, 3, 4, 7, 8, 9])


def test_a_loop_that_passes_only_its_loss_has_its_redone_steps_compared(tmp_path):
    train(tmp_path, float)
    with pytest.raises(CheckpointError, match="Step 6 was trained again, and differs"):
        train(tmp_path, lambda batch: batch + (batch == 6))
    assert train(tmp_path, float) == sum(range(8))
