"""Which steps to keep. A rule is a function from the steps to those of them that stay, with no I/O."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...runtime.log import logger
from ..options import Options
from .history import Step

FLAGS = ("max_num_checkpoints_to_keep", "checkpoint_keep_period", "checkpoint_keep_best")

Keep = Callable[[Mapping[int, Step]], Collection[int]]
"""Takes the run's steps, oldest first."""


def by_flags(options: Options) -> Keep | None:
    """None if everything is kept."""
    flags = [getattr(options, name) for name in FLAGS]
    return functools.partial(_kept, options) if any(flags) else None


def _kept(options: Options, steps: Mapping[int, Step]) -> set[int]:
    """Those that we did not write stay, and are not counted."""
    ours = [number for number, step in steps.items() if step.ours]
    kept = {*ours[-(options.max_num_checkpoints_to_keep or 1) :], *(steps.keys() - ours)}
    if period := options.checkpoint_keep_period:
        kept |= {step for step in ours if step % period == 0}
    if count := options.checkpoint_keep_best:
        scores = {step: score(steps[step].info.metrics, options.checkpoint_best_metric) for step in ours}
        if unranked := {step for step, value in scores.items() if value is None} - kept:
            _warn_of_unranked(options.checkpoint_best_metric)
        kept |= unranked | set(best_first(scores, options)[:count])
    return kept


@functools.cache
def _warn_of_unranked(metric: str) -> None:
    logger.warning(
        "checkpoint_keep_best keeps every step that has no number under metrics[%r], since it may be the "
        "best. Give each step one, or None; checkpoint_best_metric chooses the key.",
        metric,
    )


def score(metrics: Any, name: str) -> float | None:
    """A step's metric. NaN if it was given as None, and None if there is nothing to rank the step by."""
    if not isinstance(metrics, Mapping) or name not in metrics:
        return None
    value = metrics[name]
    while isinstance(value, list) and value and value == value[:1] * len(value):
        value = value[0]  # one number, or pmap's copies of it
    if value is None:
        return math.nan
    return float(value) if isinstance(value, int | float) else None


def best_first(scores: Mapping[int, float | None], options: Options) -> list[int]:
    """The steps whose score is finite. Of two that are equal, the newer is the better."""
    sign = 1 if options.checkpoint_best_mode == "min" else -1
    ranked = [(sign * x, -step) for step, x in scores.items() if x is not None and math.isfinite(x)]
    return [-step for _, step in sorted(ranked)]


def most_kept(options: Options) -> int | None:
    """How many steps the flags keep at once; None if there is no bound."""
    if by_flags(options) is None or options.checkpoint_keep_period:
        return None
    return (options.max_num_checkpoints_to_keep or 1) + (options.checkpoint_keep_best or 0)
