"""MaxText's steps before our `Guard`.

A step is judged once the next is dispatched, which is when MaxText waits for its metrics anyway; or at once,
if it is to be saved.
"""

import collections
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ..checkpointing import CheckpointManager, Guard, Options, Restored
from .flags import Own

_LOSS, _WEIGHT, _GRADIENT = "learning/loss", "learning/total_weights", "learning/raw_grad_norm"
_OF_NO_EFFECT = {"steps", "metrics_file", "log_period", *(x.name for x in dataclasses.fields(Options))}
"""Flags that may change between launches and leave the losses as they are."""


class Judge:
    """It lasts until a rollback.

    Attributes:
        stops_at_nan: false if the user has told MaxText to train on through such losses.
    """

    def __init__(
        self, manager: CheckpointManager, restored: Restored | None, config: Any, own: Own, mesh: Any
    ) -> None:
        self.guard = Guard(
            manager,
            restored,
            max_rollbacks=own.max_rollbacks,
            skip_batches=own.rollback_skip_batches,
            data=_digest(config),
            mesh=mesh.shape,
            repeats=_resumes_exactly(config),
        )
        self.stops_at_nan = bool(own.max_rollbacks or (config.abort_on_nan_loss and config.abort_on_inf_loss))
        # With that flag, the optimizer leaves out a gradient that is not finite.
        self._names = {_LOSS, _WEIGHT} | (set() if config.skip_step_on_spikes else {_GRADIENT})
        self._waiting = collections.OrderedDict[int, dict[str, Any]]()

    def following(self, train_step: Callable[..., Any], step_now: Callable[[], int]) -> Callable[..., Any]:
        """If MaxText trains a step twice, for an overflow of its experts, the second result counts."""

        @functools.wraps(train_step)
        def followed(*args: Any) -> Any:
            state, metrics = train_step(*args)
            wanted = {name: x for name, x in metrics["scalar"].items() if name in self._names}
            self._waiting[step_now()] = jax.copy_to_host_async(wanted)
            return state, metrics

        return followed

    def judge(self, until: float = math.inf) -> None:
        """Raises `Trouble`, as `Guard.check` does."""
        while self._waiting and next(iter(self._waiting)) <= until:
            step, metrics = self._waiting.popitem(last=False)
            values = {name: float(np.mean(x)) for name, x in jax.device_get(metrics).items()}
            if self.stops_at_nan or all(map(math.isfinite, values.values())):
                self.guard.check(step, values.pop(_LOSS), weight=values.pop(_WEIGHT, 1.0), metrics=values)


def _digest(config: Any) -> str:
    """Of all that may decide the batches and the losses."""
    flags: Mapping[str, Any] = config.get_keys()
    settings = sorted((name, repr(value)) for name, value in flags.items() if name not in _OF_NO_EFFECT)
    return hashlib.sha256(repr([settings, jax.process_count()]).encode()).hexdigest()[:16]


def _resumes_exactly(config: Any) -> bool:
    """With the others, some state of the loop or of the data is not in MaxText's checkpoints."""
    return config.dataset_type in ("grain", "synthetic") and not (
        config.enable_rampup_batch_size
        or config.reuse_example_batch
        or config.retry_dropless_first_steps
        or config.enable_diloco
        or config.lora.enable_lora
    )
