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


class Departures:
    """The steps to delete once a save is committed. As in Orbax, that is decided when the save begins."""

    def __init__(self) -> None:
        self._newest_first: list[tuple[int, set[int]]] = []

    def __contains__(self, step: int) -> bool:
        return any(step in going for _, going in self._newest_first)

    def plan(self, saved: int, going: set[int], present: set[int]) -> None:
        """The previous save may still be running. What it was to delete stays due."""
        overdue = {step for step in present if step in self} - {saved}
        self._newest_first = [(saved, going | overdue), *self._newest_first[:1]]

    def withdraw(self) -> None:
        """For a save that was planned, but has not begun."""
        self._newest_first = self._newest_first[1:]

    def forget(self) -> None:
        self._newest_first = []

    def keep(self, candidates: Sequence[Candidate]) -> set[int]:
        """The manager's rule. A step too damaged to give its time and metrics is not judged."""
        steps = {each.step for each in candidates}
        going = next((going for saved, going in self._newest_first if saved in steps), set())
        return {x.step for x in candidates if x.step not in going or (x.ours and not x.info().ours)}
