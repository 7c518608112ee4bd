"""The training loop. It keeps the devices one step ahead of the host, except where a step is to be saved.

For each step, on the main thread of every process:

1. Take its batch and dispatch it, while the devices still run the step before.
2. Wait for the metrics of that earlier step, check that they are finite, and record them.
3. If this step is to be evaluated or saved, wait for its own metrics and check them first.

So a state is saved only once it is known to be finite, and before the next batch is taken: the data position
is always that of the state.
"""

import math
import time
from typing import Any, NamedTuple

import jax

from .. import data, model
from ..runtime.errors import EXIT_PREEMPTED, UsageError
from ..runtime.log import logger
from . import evaluation
from .job import Job
from .start import initial_state

_MUST_BE_FINITE = ("learning/loss", "learning/grad_norm", "learning/param_norm")


def train(job: Job) -> int:
    """The whole run, on every process. Returns the exit status."""
    config, manager, batches = job.config, job.manager, job.batches
    state, restored = initial_state(job)
    start = int(state["step"])
    job.metrics.begin(start, restored, manager.run_id)
    if start >= config.steps:
        logger.info(
            "Nothing to do: %d steps are done, and steps=%d. Raise it to train on.", start, config.steps
        )

    train_step, results, last = model.make_train_step(config, job.mesh), _Results(job), start - 1
    for step, batch in zip(range(start, config.steps), job.timely_batches(), strict=False):
        state, on_device = train_step(state, batch.arrays)
        results.follow(step, batch, on_device)
        last, ranked = step, False
        if evaluation.is_due(config, step):
            results.record(evaluating=state["params"])
            ranked = evaluation.ranks_checkpoints(config)
        stopping = manager.reached_preemption(step)
        if stopping or ranked or manager.should_save(step):
            manager.save(step, state, batches, force=stopping or ranked, **results.for_checkpoint())
        if stopping and step + 1 < config.steps:
            manager.wait_until_finished()
            logger.info("Stopped after step %d, which is saved. Launch again to continue.", step)
            return 0 if manager.stop_requested else EXIT_PREEMPTED  # No launcher restarts a job after 0.

    if last >= start or restored:  # a step from the local tier may not be durable yet
        manager.save_last(last, state, batches, **results.for_checkpoint())
        manager.wait_until_finished()
    if start < config.steps:
        reason = (
            "" if last + 1 == config.steps else f": the data is at its end (num_epoch={config.num_epoch})"
        )
        logger.info("Finished after %d steps%s.", last + 1, reason)
    return 0


class _Running(NamedTuple):
    step: int
    batch: data.Batch
    metrics: dict[str, jax.Array]


class _Results:
    """The metrics of the newest step, from its dispatch until they are checked and recorded."""

    def __init__(self, job: Job) -> None:
        self._job, self._evaluator = job, evaluation.Evaluator(job.config, job.mesh, like=job.batches)
        self._running: _Running | None = None
        self._scores: dict[str, float | None] | None = None
        self._clock = time.perf_counter()

    def follow(self, step: int, batch: data.Batch, metrics: dict[str, jax.Array]) -> None:
        """Takes a step that was just dispatched, and records the one before it."""
        self.record()
        self._running = _Running(step, batch, jax.copy_to_host_async(metrics))

    def for_checkpoint(self) -> dict[str, Any]:
        """Makes sure that the newest step may be saved, and returns what `save` stores beside it."""
        self.record()
        return {"metrics": self._scores, "metadata": self._job.metrics.pending()}

    def record(self, evaluating: Any = None) -> None:
        """Waits for the newest step. With its parameters as `evaluating`, their loss is recorded too."""
        if not self._running:
            return
        (step, batch, on_device), self._running, job = self._running, None, self._job
        values = {name: value.item() for name, value in jax.device_get(on_device).items()}
        seconds = time.perf_counter() - self._clock
        self._require_finite(values, step)
        if evaluating is not None:  # A preemption is asked for at moments between two steps.
            values |= self._evaluator.run(
                evaluating, gives_up=lambda number: job.manager.reached_preemption(step - 1 / (number + 2))
            )
        job.metrics.record_step(step, values, batch, seconds)
        self._scores, self._clock = evaluation.scores(job.config, values), time.perf_counter()

    def _require_finite(self, values: dict[str, float], step: int) -> None:
        """Stops before a poisoned state is saved, and so before it can push a good one out."""
        if bad := [
            f"{name} is {values[name]}" for name in _MUST_BE_FINITE if not math.isfinite(values[name])
        ]:
            self._job.manager.wait_until_finished()
            good = self._job.manager.latest_step()
            raise UsageError(
                f"Step {step} is not finite: {', '.join(bad)}. It was not saved"
                f"{'' if good is None else f'; the newest checkpoint is step {good}'}. A restart would get "
                "here again, so change something first, such as learning_rate."
            )
