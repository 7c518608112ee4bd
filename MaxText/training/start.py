"""Where a launch gets its first state: the run's own checkpoint, another run's, or a seed."""

import dataclasses
from typing import Any

from .. import checkpointing, convert, model
from ..runtime.log import logger
from .job import Job

_SCHEDULE_FLAGS = (
    "learning_rate",
    "learning_rate_schedule_steps",
    "warmup_steps_fraction",
    "learning_rate_final_fraction",
)


def initial_state(job: Job) -> tuple[Any, checkpointing.Restored | None]:
    """The state and, if it is this run's own, its checkpoint. Nothing is created that is about to be read."""
    config, abstract, options = job.config, job.abstract_state, job.manager.options
    stored_configs = []

    def adapt(stored: checkpointing.Checkpoint, template: Any) -> checkpointing.Adaptation:
        stored_configs.append(stored.manifest.config if stored.manifest else None)
        how = convert.adapt_state(config, stored, template)
        return dataclasses.replace(how, needs_data_position=not config.allow_fresh_data)

    if restored := job.manager.restore(abstract, job.batches, adapt=adapt):
        _report_changes(stored_configs[-1], config.to_dict())
        return restored.state, restored
    if path := config.load_full_state_path:
        state = checkpointing.load(
            path, abstract, options, data_iterator=job.batches, adapt=adapt, config=config.to_dict()
        )
        _report_changes(stored_configs[-1], config.to_dict())
        return state, None
    params = None
    if path := config.load_parameters_path:
        params = checkpointing.load(
            path,
            {"params": abstract["params"]},
            options,
            adapt=lambda stored, template: convert.adapt_params(config, stored, template),
            config=config.to_dict(),
        )["params"]
    elif config.enable_checkpointing:
        logger.info("There is no checkpoint yet; starting from step 0.")
    return model.create_state(config, job.mesh, params), None


def _report_changes(stored: dict[str, Any] | None, current: dict[str, Any]) -> None:
    changes = {
        key: f"{key} {was!r} -> {now!r}"
        for key, (was, now) in checkpointing.config_changes(stored, current).items()
    }
    if changes:
        logger.info("Changed since that checkpoint: %s.", ", ".join(changes.values()))
    if moved := [changes[key] for key in _SCHEDULE_FLAGS if key in changes]:
        hint = " It follows `steps` unless learning_rate_schedule_steps is set." if "steps" in changes else ""
        logger.warning("The learning-rate schedule has moved: %s.%s", ", ".join(moved), hint)
