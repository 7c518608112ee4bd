"""Trains a model, and resumes it exactly: python -m MaxText.train CONFIG.yml key=value ...

Exit status: 0 finished; 2 something must be changed first; 75 preempted, so launch it again; anything else
is a failure worth a restart.
"""

import itertools
import math
import pathlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

if not __package__:  # run as a file, which put this folder on the path instead of the one above it
    sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])

import jax

from MaxText import checkpointing, data, model
from MaxText.pyconfig import Config
from MaxText.runtime.errors import EXIT_PREEMPTED, UsageError
from MaxText.runtime.log import logger
from MaxText.training.job import Job, run_job
from MaxText.training.start import initial_state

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

    train_step, eval_step = model.make_train_step(config, job.mesh), model.make_eval_step(config, job.mesh)
    last, loss, clock = start - 1, None, time.perf_counter()
    for step, batch in zip(range(start, config.steps), job.timely_batches(), strict=False):
        state, on_device = train_step(state, batch.arrays)
        values = {name: value.item() for name, value in jax.device_get(on_device).items()}
        seconds = time.perf_counter() - clock
        _require_finite(values, step, manager)
        if config.eval_interval > 0 and (step + 1) % config.eval_interval == 0:
            values |= _evaluate(job, eval_step, state["params"], step)
        job.metrics.record_step(step, values, batch, seconds)

        last, loss, clock = step, {"loss": values["learning/loss"]}, time.perf_counter()
        manager.save(step, state, batches, metrics=loss, metadata=job.metrics.pending())
        if manager.reached_preemption(step) and step + 1 < config.steps:
            manager.wait_until_finished()
            logger.info("Stopped after step %d, which is saved. Launch again to continue.", step)
            return EXIT_PREEMPTED

    if last >= start or restored:  # a step from the local tier may not be durable yet
        manager.save_last(last, state, batches, metrics=loss, metadata=job.metrics.pending())
        manager.wait_until_finished()
    if start < config.steps:
        reason = (
            "" if last + 1 == config.steps else f": the data is at its end (num_epoch={config.num_epoch})"
        )
        logger.info("Finished after %d steps%s.", last + 1, reason)
    return 0


def _require_finite(values: dict[str, float], step: int, manager: checkpointing.CheckpointManager) -> None:
    """Stops before a poisoned state is saved, and so before it can push a good one out."""
    if bad := [f"{name} is {values[name]}" for name in _MUST_BE_FINITE if not math.isfinite(values[name])]:
        manager.wait_until_finished()
        good = manager.latest_step()
        raise UsageError(
            f"Step {step} is not finite: {', '.join(bad)}. It was not saved"
            f"{'' if good is None else f'; the newest checkpoint is step {good}'}. A restart would get here "
            "again, so change something first, such as learning_rate."
        )


def _evaluate(job: Job, eval_step: Callable[..., Any], params: Any, step: int) -> dict[str, float]:
    """Gives up, with no result, when the job is preempted."""
    config: Config = job.config
    total = weight = 0.0
    with data.eval_batches(config, job.batch_sharding) as batches:
        for number, batch in enumerate(
            itertools.islice(batches, config.eval_steps if config.eval_steps > 0 else None)
        ):
            if job.manager.reached_preemption(step - 1 / (number + 2)):  # moments between two steps
                return {}
            batch_total, batch_weight = jax.device_get(eval_step(params, batch.arrays))
            total, weight = total + float(batch_total), weight + float(batch_weight)
    return {"eval/avg_loss": total / weight} if weight else {}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or arguments[0] in ("-h", "--help"):
        print(f"{__doc__}\nEvery flag is explained in configs/base.yml. To begin, try quickstart.yml.")
        return 0 if arguments else UsageError.exit_status
    return run_job(arguments, train)


if __name__ == "__main__":
    sys.exit(main())
