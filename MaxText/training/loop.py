"""The training loop. It keeps the devices one step ahead of the host, except where a step is to be saved.

For each step, on the main thread of every process:

1. Take its batch and dispatch it, while the devices still run the step before.
2. Wait for the metrics of that earlier step, check them (see `Guard`), and record them.
3. If this step is to be evaluated or saved, wait for its own metrics and check them first.

So a state is saved only once it is known to be finite, and before the next batch is taken: the data position
is always that of the state.
"""

import dataclasses
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from .. import data, model, pyconfig
from ..checkpointing import Guard, Trouble
from ..runtime.concurrency import threads
from ..runtime.errors import EXIT_PREEMPTED
from ..runtime.jax_settings import carrying_settings
from ..runtime.job import launcher
from ..runtime.log import logger
from . import evaluation
from .job import Job
from .start import OtherBasis

_WORKER_START_SECONDS = 60
_STATUS_SECONDS = 30


def train(job: Job) -> int:
    """The whole run, on every process. Returns the exit status."""
    program = threads.start("compiling", carrying_settings(model.compile_train_step), job.config, job.mesh)
    evaluator = evaluation.Evaluator(job.config, job.mesh, job.watchdog, like=job.batches)
    try:
        while (status := _launch(job, program, evaluator)) is None:
            job.metrics.close()
    except OtherBasis:
        program.exception()  # All processes must compile their programs in the same order.
        raise
    program.exception()  # A thread that is still inside XLA when Python ends would abort the process.
    return status


def _launch(job: Job, program: Future[Any], evaluator: evaluation.Evaluator) -> int | None:
    """None after a rollback."""
    config = job.config
    state, restored = job.start.state(job.manager, job.abstract_state, job.batches, job.channel)
    job.metrics.begin(int(state["step"]), restored, job.manager.run_id)
    guard = Guard(
        job.manager,
        restored,
        max_rollbacks=config.max_rollbacks,
        skip_batches=config.rollback_skip_batches,
        data=job.batches.identity,
        arithmetic=[getattr(config, name) for name in pyconfig.ARITHMETIC],
        mesh=job.mesh.shape,
    )
    results = _Results(job, evaluator, job.always_closed.enter_context(guard))
    try:
        return _steps(job, program, results, state, is_resumed=bool(restored))
    except Trouble as trouble:
        job.watchdog.begin("the rollback", start_up=True)
        guard.roll_back(trouble.with_traceback(None))  # which would keep the state on the devices
        return None


def _steps(job: Job, program: Future[Any], results: "_Results", state: Any, is_resumed: bool) -> int:
    config, manager, batches, watchdog = job.config, job.manager, job.batches, job.watchdog
    start = int(state["step"])
    if start >= config.steps:
        logger.info(
            "Nothing to do: %d steps are done, and steps=%d. Raise it to train on.", start, config.steps
        )

    last = start - 1
    for step in range(start, config.steps):
        if (batch := _next_batch(job, step, is_first=step == start)) is None:
            break
        watchdog.begin(f"starting step {step}", start_up=step == start)
        state, on_device = program.result()(state, batch.arrays)
        if step == start:
            launcher.note_running()
        results.follow(step, batch, on_device)
        last, ranked = step, False
        if evaluation.is_due(config, step):
            results.record(evaluating=state["params"])
            ranked = evaluation.ranks_checkpoints(config)
        stopping = manager.reached_preemption(step)
        if manager.should_save(step) or stopping or ranked:
            manager.save(step, state, batches, force=stopping or ranked, **results.for_checkpoint())
        if stopping and step + 1 < config.steps:
            manager.wait_until_finished()
            logger.info("Stopped after step %d, which is saved. Launch again to continue.", step)
            return 0 if manager.stop_requested else EXIT_PREEMPTED  # No launcher restarts a job after 0.

    if last >= start or is_resumed:  # a step from the local tier may not be durable yet
        manager.save_last(last, state, batches, **results.for_checkpoint())
        manager.wait_until_finished()
    watchdog.begin("leaving the loop", start_up=True)
    job.metrics.finish()
    if start < config.steps:
        _say_finished(job, last + 1)
    manager.close("finished")  # even if a signal or a request to stop has come with the last step
    return 0


def _say_finished(job: Job, steps: int) -> None:
    config, skipped = job.config, job.manager.batch_of(steps) - steps
    reason = f": the data is at its end (num_epoch={config.num_epoch})" * (steps < config.steps)
    skips = f" Up to {skipped} batches were skipped by rollbacks and rewinds." * bool(skipped)
    logger.info("Finished after %d steps%s.%s", steps, reason, skips)


def _next_batch(job: Job, step: int, is_first: bool) -> data.Batch | None:
    """Its files can hang as a checkpoint's can, and so by default get as long."""
    config = job.config
    seconds = config.step_timeout_seconds or max(config.checkpoint_timeout_seconds, _WORKER_START_SECONDS)
    if is_first and config.grain_worker_count:
        seconds = max(seconds, _WORKER_START_SECONDS)
    job.watchdog.begin(f"reading the training data for step {step}", seconds=seconds, start_up=is_first)
    return next(job.batches, None)


class _Running(NamedTuple):
    step: int
    batch: data.Batch
    metrics: dict[str, jax.Array]


class _Results:
    """The metrics of the newest step, from its dispatch until they are checked and recorded."""

    def __init__(self, job: Job, evaluator: evaluation.Evaluator, guard: Guard) -> None:
        self._job, self._evaluator, self._guard = job, evaluator, guard
        self._running: _Running | None = None
        self._scores: dict[str, float | None] | None = None
        self._clock, self._status_due = time.perf_counter(), time.monotonic()

    def follow(self, step: int, batch: data.Batch, metrics: dict[str, jax.Array]) -> None:
        """Takes a step that was just dispatched, and records the one before it."""
        self.record()
        self._running = _Running(step, batch, jax.copy_to_host_async(metrics))

    def for_checkpoint(self) -> dict[str, Any]:
        """Makes sure that the newest step may be saved, and returns what `save` stores beside it."""
        self.record()
        self._job.watchdog.begin("a save", seconds=self._job.config.checkpoint_timeout_seconds)
        metadata = self._job.metrics.pending() | self._job.start.origin.metadata() | self._guard.metadata()
        return {"metrics": self._scores, "metadata": metadata}

    def record(self, evaluating: Any = None) -> None:
        """Waits for the newest step. With its parameters as `evaluating`, their loss is recorded too."""
        if not self._running:
            return
        (step, batch, on_device), self._running, job = self._running, None, self._job
        job.watchdog.begin(f"step {step}")
        values = {name: value.item() for name, value in jax.device_get(on_device).items()}
        seconds = time.perf_counter() - self._clock
        self._guard.check(
            step,
            values["learning/loss"],
            weight=values["learning/total_weights"],
            metrics=values,
            digest=batch.digest,
            documents=dataclasses.replace(batch, arrays={}).documents,
        )
        if evaluating is not None:  # A preemption is asked for at moments between two steps.
            values |= self._evaluator.run(
                evaluating, gives_up=lambda number: job.manager.reached_preemption(step - 1 / (number + 2))
            )
        status = {}
        if time.monotonic() >= self._status_due or step + 1 == job.config.steps:
            status = {f"status/{name}": x for name, x in job.manager.role.figures().items()}
            self._status_due = time.monotonic() + _STATUS_SECONDS
        job.metrics.record_step(step, values | status, batch, seconds)
        self._scores, self._clock = evaluation.scores(job.config, values), time.perf_counter()
