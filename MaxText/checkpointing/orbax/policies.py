"""Which steps to save and to keep: Orbax's policies, or our flags where the program has given none."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import orbax.checkpoint as ocp

from ..directory.step_info import StepInfo
from ..options import Options
from ..tiers import retention
from ..tiers.retention import Candidate

Info = Any
"""Orbax's `CheckpointInfo`: a step, its time and its metrics."""


def info_of(step: int, stored: StepInfo) -> Info:
    time = datetime.datetime.fromtimestamp(stored.time or 0, datetime.UTC)
    return ocp.checkpoint_manager.CheckpointInfo(step, time, stored.metrics)


def info_now(step: int, metrics: Any = None) -> Info:
    return ocp.checkpoint_manager.CheckpointInfo(step, datetime.datetime.now(datetime.UTC), metrics)


@dataclasses.dataclass(frozen=True)
class Policies:
    """`saving` and `keeping` are Orbax's. Where one is None, the flags decide."""

    saving: Any
    keeping: Any
    flags: Options

    @property
    def flags_for_manager(self) -> Options:
        """Without those that the policies replace."""
        replaced: dict[str, Any] = {}
        if self.saving:
            replaced |= {"checkpoint_period": 0, "save_checkpoint_on_start": False}
        if self.keeping:
            names = ("max_num_checkpoints_to_keep", "checkpoint_keep_period", "checkpoint_keep_best")
            replaced |= dict.fromkeys(names)
        return dataclasses.replace(self.flags, **replaced)

    def say_save(self, step: int, before: Sequence[Info], context: Any) -> bool:
        """The flags' periods are not asked here, since the manager knows them."""
        if not self.saving:
            return bool(context.reached_preemption)
        return bool(self.saving.should_save(info_now(step), previous_steps=before, context=context))

    def kept(self, infos: Sequence[Info]) -> set[int]:
        if self.keeping:
            context = ocp.checkpoint_managers.PreservationContext()
            verdicts = self.keeping.should_preserve(list(infos), context=context)
            return {info.step for info, kept in zip(infos, verdicts, strict=True) if kept}
        if keep := retention.by_flags(self.flags):
            known = [Candidate(x.step, True, functools.partial(StepInfo, metrics=x.metrics)) for x in infos]
            return set(keep(known))
        return {info.step for info in infos}

    def keep(self, candidates: Sequence[Candidate]) -> set[int]:
        """The manager's rule. A step too damaged to give its time and metrics is not judged."""
        known = {each.step: info for each in candidates if (info := each.info()).ours or not each.ours}
        unknown = {each.step for each in candidates} - known.keys()
        return unknown | self.kept([info_of(step, info) for step, info in known.items()])
