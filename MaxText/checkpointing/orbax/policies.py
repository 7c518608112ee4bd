"""Which steps to save and to keep: Orbax's policies, or our flags where the program has given none."""

import dataclasses
import datetime
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import orbax.checkpoint as ocp

from ..directory.listing import StepNames
from ..options import Options
from ..run import Step, retention
from . import internals

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)

Info = Any
"""Orbax's `CheckpointInfo`: a step, its time and its metrics."""


def infos_of(steps: Mapping[int, Step]) -> list[Info]:
    def time(step: Step) -> datetime.datetime:
        return _EPOCH + datetime.timedelta(seconds=step.info.time or 0)

    return [
        ocp.checkpoint_manager.CheckpointInfo(n, time(step), step.info.metrics) for n, step in steps.items()
    ]


@dataclasses.dataclass(frozen=True)
class Policies:
    """`saving` and `keeping` are Orbax's. Where one is None, the flags decide."""

    saving: Any
    keeping: Any
    flags: Options
    overrides: Mapping[str, Any]
    """The launcher's flags, which hold whatever the policies say."""

    @property
    def flags_for_manager(self) -> Options:
        """Without those that the policies replace."""
        replaced: dict[str, Any] = {}
        if self.saving:
            replaced |= {"checkpoint_period": 0, "save_checkpoint_on_start": False}
        if self.keeping:
            replaced |= dict.fromkeys(retention.FLAGS)
        return dataclasses.replace(self.flags, **{**replaced, **self.overrides})

    @property
    def is_continuous(self) -> bool:
        each = getattr(self.saving, "policies", [self.saving])
        continuous = ocp.checkpoint_managers.ContinuousCheckpointingPolicy
        return self.flags.enable_continuous_checkpointing or any(isinstance(x, continuous) for x in each)

    def say_save(self, step: int, before: Sequence[Info], context: Any) -> bool:
        """The flags' periods are not asked here, since the manager knows them."""
        if not self.saving:
            return bool(context.reached_preemption)
        now = ocp.checkpoint_manager.CheckpointInfo(step, datetime.datetime.now(datetime.UTC), None)
        return bool(self.saving.should_save(now, previous_steps=before, context=context))

    def rule(self, names: StepNames) -> retention.Keep | None:
        """None if every step is kept."""
        keeps_all = isinstance(self.keeping, internals.PreserveAll)
        if keeps_all or not (
            keep := self._preserved if self.keeping else retention.by_flags(self.flags_for_manager)
        ):
            return None

        def kept(steps: Mapping[int, Step]) -> set[int]:
            """Steps under other names are not this program's, and a damaged one cannot be judged."""
            spared = {n for n, step in steps.items() if step.name != names.of(n) or not step.info.author}
            return spared.union(keep({number: step._replace(ours=True) for number, step in steps.items()}))

        return kept

    def _preserved(self, steps: Mapping[int, Step]) -> set[int]:
        verdicts = self.keeping.should_preserve(
            infos_of(steps), context=ocp.checkpoint_managers.PreservationContext()
        )
        return set(itertools.compress(steps, verdicts))
