"""Splitting a run's wall time by what it was spent on. No I/O."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .lease import Record
from .ledger import Ledger

PARTS = ("training", "redone", "pauses", "start_up", "restoring", "downtime")
KILLED = "killed, or lost with its host"
BETWEEN_SAVES = "between saves"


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
    def start(self) -> float:
        """The lowest step that it has trained, or was about to."""
        first, resumed = self.ledger.first_step, self.ledger.resumed_from
        return min(math.inf if first is None else first, math.inf if resumed is None else resumed + 1)

    @property
    def was_cut_short(self) -> bool:
        """Without a last save."""
        return self.cause.startswith(("failed", "killed"))


class Outage(NamedTuple):
    since: float
    cause: str


def has_finished(launch: Record) -> bool:
    """Whether its program came to its end. Format 1 does not say why a launch ended."""
    return launch.ended and (not launch.ledger or launch.ledger.get("cause") == "finished")


def outage(launches: Sequence[Record], unjoined: Record | None) -> Outage | None:
    """For a run that is unfinished and has no job. `unjoined` is the last launch that failed to join."""
    last = launches[-1] if launches else None
    if last and last.is_alive:
        return None
    if unjoined and (not last or unjoined.refreshed > last.refreshed):
        since = last.refreshed if last and not has_finished(last) else unjoined.started
        return Outage(since, _cause(unjoined, is_last=True))
    if not last or has_finished(last) or (cause := _cause(last, is_last=True)) == BETWEEN_SAVES:
        return None
    return Outage(last.refreshed, cause)


def accounts(launches: Sequence[Record], until: float | None = None) -> list[Account]:
    """The last one lasts `until` then; by default, until it ended or last gave a sign."""
    ledgers = [Ledger.decode(x.ledger or {"began": x.started}) for x in launches]
    found: list[Account] = []
    redone_from = math.inf  # the lowest step that a later launch has begun at
    for launch, ledger, following in reversed(list(itertools.zip_longest(launches, ledgers, ledgers[1:]))):
        end = following.began if following else until or ledger.ended_at or launch.refreshed
        found.append(_account(launch, ledger, end, redone_from, following is None))
        redone_from = min(redone_from, found[-1].start)
    return found[::-1]


def _cause(launch: Record, is_last: bool) -> str:
    if (cause := (launch.ledger or {}).get("cause")) or launch.ended:
        return cause or "ended"
    return "running" if is_last and launch.is_alive else KILLED


def _account(launch: Record, ledger: Ledger, end: float, redone_from: float, is_last: bool) -> Account:
    cause = _cause(launch, is_last)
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
