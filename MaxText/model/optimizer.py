"""AdamW and its learning-rate schedule, with the state that MaxText's checkpoints hold."""

import jax
import optax

from ..pyconfig import Config
from .frozen import is_trained


def learning_rate_schedule(config: Config) -> optax.Schedule:
    """A linear rise from 0, a cosine down to the final rate at the schedule's last step, and then 0."""
    length, peak = config.learning_rate_schedule_steps, config.learning_rate
    warmup = int(length * config.warmup_steps_fraction)
    pieces = [
        optax.linear_schedule(0.0, peak, max(warmup, 1)),
        optax.cosine_decay_schedule(peak, max(length - warmup - 1, 1), config.learning_rate_final_fraction),
        optax.constant_schedule(0.0),
    ]
    return optax.join_schedules(pieces, [warmup, length])


def adamw(config: Config) -> optax.GradientTransformation:
    """Frozen parameters have no moments.

    Clipping is left to the step: chained in here, it would change the paths of the stored state.
    """
    optimizer = optax.adamw(
        learning_rate_schedule(config),
        b1=config.adam_b1,
        b2=config.adam_b2,
        eps=config.adam_eps,
        eps_root=config.adam_eps_root,
        weight_decay=config.adam_weight_decay,
    )
    if not config.trainable_parameters_mask:
        return optimizer
    labels = jax.tree.map(lambda trained: "trainable" if trained else "frozen", is_trained(config))
    return optax.partition({"trainable": optimizer, "frozen": optax.set_to_zero()}, labels)
