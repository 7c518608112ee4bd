"""Splitting a run's wall time by what it was spent on. No I/O."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ..checkpointing.run import Ledger, Record
from .bench.period import best_period

PARTS = ("training", "redone", "pauses", "start_up", "restoring", "downtime")


@dataclasses.dataclass(frozen=True)
class Account:
    """One launch, from its beginning to that of the next."""

    launch: Record
    ledger: Ledger
    cause: str
    redone_steps: int
    seconds: dict[str, float]
    """By the names of `PARTS`."""

    @property
    def steps(self) -> int:
        """Those that were timed: all but the first, which counts as start-up."""
        first, last = self.ledger.first_step, self.ledger.last_step
        return 0 if first is None or last is None else max(0, last - first)

    @property
    def was_cut_short(self) -> bool:
        """Without a last save."""
        return self.cause.startswith(("failed", "killed"))


@dataclasses.dataclass(frozen=True)
class Suggestion:
    checkpoint_period: int
    checkpoint_period_seconds: float
    seconds_between_failures: float
    pause_seconds: float
    failures: int


def accounts(launches: Sequence[Record]) -> list[Account]:
    ledgers = [Ledger.decode(x.ledger or {"began": x.started}) for x in launches]
    found: list[Account] = []
    redone_from = math.inf  # the lowest step that a later launch has begun at
    for launch, ledger, following in reversed(list(itertools.zip_longest(launches, ledgers, ledgers[1:]))):
        end = following.began if following else ledger.ended_at or launch.refreshed
        found.append(_account(launch, ledger, end, redone_from, following is None))
        starts = (ledger.first_step, None if ledger.resumed_from is None else ledger.resumed_from + 1)
        redone_from = min([redone_from, *(step for step in starts if step is not None)])
    return found[::-1]


def _account(launch: Record, ledger: Ledger, end: float, redone_from: float, is_last: bool) -> Account:
    if ledger.cause or launch.ended:
        cause = ledger.cause or "ended"
    else:
        cause = "running" if is_last and launch.is_alive else "killed, or lost with its host"
    ready = ledger.first_step_at or ledger.ended_at or launch.refreshed
    first, last = ledger.first_step or 0, ledger.last_step or 0
    busy = max(0, (ledger.last_step_at or ready) - ready - ledger.pause_seconds)
    redone = 0 if ledger.first_step is None else int(max(0, last + 1 - max(first, redone_from)))
    share = min(1, redone / (last - first)) if last > first else 0
    seconds = {
        "training": busy * (1 - share),
        "redone": busy * share,
        "pauses": ledger.pause_seconds,
        "start_up": max(0, ready - ledger.began - ledger.restore_seconds) if launch.ledger else 0,
        "restoring": ledger.restore_seconds,
    }
    wall, spent = max(0, end - ledger.began), sum(seconds.values())
    if spent > wall:  # The next launch began while this one ran, or its host's clock is behind.
        seconds = {part: x * wall / spent for part, x in seconds.items()}
    return Account(launch, ledger, cause, redone, seconds | {"downtime": max(0, wall - spent)})


def totals(found: Sequence[Account]) -> dict[str, float]:
    """Launches of format 1 kept no ledger, and are left out."""
    return {part: sum(x.seconds[part] for x in found if x.launch.ledger) for part in PARTS}


def suggest(found: Sequence[Account]) -> Suggestion | None:
    """None until a save and a step have been timed. A run that has not failed yet is taken to be about to."""
    total, saves, steps = totals(found), sum(x.ledger.saves for x in found), sum(x.steps for x in found)
    if not (saves and steps and (busy := total["training"] + total["redone"])):
        return None
    failures = sum(x.was_cut_short for x in found if x.launch.ledger)
    between = (sum(total.values()) - total["downtime"]) / max(1, failures)
    pause = sum(x.ledger.save_pause_seconds for x in found) / saves
    period, _ = best_period(pause, sum(x.ledger.save_seconds for x in found) / saves, 0, between)
    return Suggestion(max(1, round(period * steps / busy)), period, between, pause, failures)
