"""Orbax's statistics of each save and restore, measured, for the program's logger or else for Orbax's own."""

import dataclasses
import time
from collections.abc import Collection, Mapping
from typing import Any

import orbax.checkpoint as ocp

from ..run import Step, retention


class Statistics:
    def __init__(self, directory: Any, logger: Any, in_background: bool) -> None:
        self._directory, self._logger = str(directory), logger or ocp.logging.StandardLogger()
        self._in_background = in_background
        self._waited, self._commits = 0.0, list[float]()
        self._choosing: tuple[float, float] | None = None

    def timing(self, keep: retention.Keep | None) -> retention.Keep | None:
        def timed(steps: Mapping[int, Step]) -> Collection[int]:
            started, kept = time.time(), keep(steps) if keep else ()
            self._choosing = started, time.time() - started
            return kept

        return keep and timed

    def committed(self) -> None:
        self._commits = [*self._commits[-1:], time.time()]

    def saved(self, step: int, started: float, waited: float, preempted: bool) -> None:
        """`waited` is all the time that the program has waited for its saves so far."""
        now, previous = time.time(), max((x for x in self._commits if x < started), default=None)
        waited, self._waited = max(0.0, waited - self._waited), waited
        own_start = started + (waited if waited < now - started else 0)  # or it waited in a call of its own
        choosing = self._choosing or (now, 0.0)  # Nothing is chosen if all steps are kept.
        entry = ocp.logging.step_statistics.SaveStepStatistics(
            step=step,
            directory=self._directory,
            synchronous=not self._in_background,
            reached_preemption=preempted,
            preemption_received_at=started if preempted else None,
            wait_for_prev_start_time=started,
            wait_for_prev_duration_secs=waited,
            time_between_consecutive_saves_sec=previous and started - previous,
            checkpointer_blocking_start_time=own_start,
            checkpointer_blocking_duration_secs=now - own_start,
            get_old_steps_start_time=choosing[0],
            get_old_steps_duration_secs=choosing[1],
            checkpoint_manager_blocking_start_time=started,
            checkpoint_manager_blocking_duration_secs=now - started,
        )
        self._logger.log_entry(dataclasses.asdict(entry))

    def restored(self, step: int | None, started: float) -> None:
        seconds = time.time() - started
        entry = ocp.logging.step_statistics.RestoreStepStatistics(
            step=step,
            directory=self._directory,
            checkpointer_start_time=started,
            checkpointer_duration_secs=seconds,
            checkpoint_manager_start_time=started,
            checkpoint_manager_duration_secs=seconds,
        )
        self._logger.log_entry(dataclasses.asdict(entry))
