"""Which steps to delete. Orbax's preservation policies decide; the newest step always stays."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

from orbax.checkpoint.checkpoint_managers import preservation_policy as policies

from ..options import Options


@dataclasses.dataclass
class _Candidate:
    step: int
    metrics: dict[str, Any] | None
    time: datetime.datetime = datetime.datetime.min


def keeps_all(options: Options) -> bool:
    return not (
        options.max_num_checkpoints_to_keep or options.checkpoint_keep_period or options.checkpoint_keep_best
    )


def most_kept(options: Options) -> int | None:
    """How many steps can be kept at once; None if there is no bound."""
    if keeps_all(options) or options.checkpoint_keep_period:
        return None
    return (options.max_num_checkpoints_to_keep or 1) + (options.checkpoint_keep_best or 0)


def loss_of(metrics: Mapping[str, Any] | None) -> float | None:
    loss = (metrics or {}).get("loss")
    return loss if isinstance(loss, int | float) and math.isfinite(loss) else None


def to_delete(losses: Mapping[int, float | None], options: Options) -> list[int]:
    """Given each step's loss, if it has one, the steps that no rule keeps."""
    if keeps_all(options) or not losses:
        return []
    rules: list[Any] = [policies.LatestN(n=options.max_num_checkpoints_to_keep or 1)]
    if options.checkpoint_keep_period:
        rules.append(policies.EveryNSteps(interval_steps=options.checkpoint_keep_period))
    if best := options.checkpoint_keep_best:
        by_loss = {"get_metric_fn": lambda metrics: metrics["loss"], "reverse": True}
        rules.append(policies.BestN(n=best, keep_checkpoints_without_metrics=False, **by_loss))
    steps = [
        _Candidate(step, None if loss is None else {"loss": loss}) for step, loss in sorted(losses.items())
    ]
    kept = policies.AnyPreservationPolicy(rules).should_preserve(
        steps, context=policies.PreservationContext()
    )
    return [candidate.step for candidate, keep in zip(steps, kept, strict=True) if not keep]
