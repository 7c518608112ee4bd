"""How often to save, given what a save costs and how often the job fails."""

import dataclasses
import math

from .results.report import OURS, Report

_DAY = 24 * 3600


@dataclasses.dataclass(frozen=True)
class Period:
    saving: str
    failures_per_day: float
    seconds: float
    lost_share: float
    """Of the wall time: pauses, steps trained twice, and restores."""


def suggest_periods(report: Report, failures_per_day: float) -> list[Period]:
    """For saving in the background and for waiting on each save. Accelerators lie between the two: their
    pause includes a copy to the host, which a CPU does not make."""
    save, *restores = (result.job for result in report.results() if result.contender == OURS)
    commit, restore = save.seconds, restores[0].seconds
    return [
        Period(saving, failures_per_day, *best_period(pause, commit, restore, _DAY / failures_per_day))
        for saving, pause in (("in the background", save.pause_seconds), ("synchronously", commit))
    ]


def best_period(pause: float, commit: float, restore: float, between_failures: float) -> tuple[float, float]:
    """The period that loses least, and the share of the time that it loses.

    A period T loses pause / T to saving and, for each failure, T / 2 of training on average, plus a commit
    that came too late and a restore. The least is at Young's sqrt(2 * pause * between_failures); but a
    save cannot start before the last one is committed.
    """
    period = max(math.sqrt(2 * pause * between_failures), commit)
    return period, min(1.0, pause / period + (period / 2 + commit + restore) / between_failures)
