"""How a run is now, from the newest launch's record alone: each claim carries on a `Tally` of the past."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, Self

from . import goodput, lease, unjoined
from .goodput import Account
from .lease import Record

_MOST_STRETCHES = 64
_NO_JOB = ("rewound", "undid", "set up again", goodput.BETWEEN_SAVES)
"""The ends of the claims that a command makes, or that a job follows with another at once."""


@dataclasses.dataclass
class Tally:
    """The sums over some launches."""

    wall_seconds: float = 0.0
    stretches: list[tuple[int, int, float]] = dataclasses.field(default_factory=list)
    """The training that still counts: a first step, the one after the last, and their seconds."""
    jobs: int = 0
    unjoined: int = 0
    rollbacks: int = 0
    damaged: int = 0

    @classmethod
    def decode(cls, content: dict[str, Any]) -> Self:
        """A record has no checksum, and damage to these sums must not keep a run from resuming."""
        tally = cls(**{x.name: content[x.name] for x in dataclasses.fields(cls) if x.name in content})
        tally.stretches = [x for x in tally.stretches if len(x) == 3 and x[0] < x[1]]
        return tally

    def add(self, accounts: Sequence[Account]) -> None:
        ends = {account.launch.launch_id: account.cause for account in accounts}
        self.jobs += sum(not cause.startswith(_NO_JOB) for cause in ends.values())
        if accounts and (start := min(x.start for x in accounts)) < float("inf"):
            self.stretches = [
                (first, min(end, int(start)), seconds * (min(end, start) - first) / (end - first))
                for first, end, seconds in self.stretches
                if first < start
            ]
        for account in (x for x in accounts if x.launch.ledger):
            self.wall_seconds += sum(account.seconds.values())
            self.rollbacks += account.cause.startswith("rolled back")
            self.damaged += account.ledger.damaged
            if (kept := account.steps - account.redone_steps) > 0:
                first = (account.ledger.first_step or 0) + 1
                self.stretches = [*self.stretches, (first, first + kept, account.seconds["training"])]
        while len(self.stretches) > _MOST_STRETCHES:  # a rewind into these takes their steps as equally long
            (first, _, seconds), (_, end, more), *rest = self.stretches
            self.stretches = [(first, end, seconds + more), *rest]


@dataclasses.dataclass(frozen=True)
class Status:
    """docs/command_line.md explains the figures."""

    state: str
    """running, finished, down, or between saves."""
    cause: str | None
    step: int | None
    hosts: list[str]
    checkpoint_step: int | None
    checkpoint_age_seconds: float | None
    down_seconds: float
    wall_seconds: float
    restarts: int
    failed_joins: int
    rollbacks: int
    damaged_steps: int
    goodput: float

    def figures(self) -> dict[str, float]:
        """As numbers, without those that are not known yet."""
        states = {"alive": int(self.state == "running"), "finished": int(self.state == "finished")}
        named = states | vars(self) | {"hosts": len(set(self.hosts))}
        return {name: value for name, value in named.items() if isinstance(value, int | float)}


def _recent(records: lease.Records, newest: Record | None) -> tuple[Tally, list[Record]]:
    """A tally, and the launches that follow it. Formats 1 and 2 kept none, so all their records are read."""
    if newest and newest.before is not None:
        return Tally.decode(newest.before), lease.split(newest)
    return Tally(), lease.all_records(records.run) if records.tickets else []


def carried(records: lease.Records, newest: Record | None, began: float) -> dict[str, Any]:
    """The tally for a launch that `began` then, and is about to claim the run."""
    tally, launches = _recent(records, newest)
    tally.add(goodput.accounts(launches, until=began))
    tally.unjoined += len(unjoined.since_claim(records))
    return vars(tally)


def read(records: lease.Records, checkpoint: tuple[int, float | None] | None) -> Status:
    """`checkpoint` is the number and the time of the run's newest step."""
    tally, launches = _recent(records, records.newest())
    tally.unjoined += len(unjoined.since_claim(records))
    return _status(tally, launches, unjoined.newest(records), checkpoint)


def of_holder(hold: lease.Lease, checkpoint: tuple[int, float | None] | None) -> Status | None:
    """For the job itself, without I/O. None until it has claimed the run."""
    if not hold.record:
        return None
    now = dataclasses.replace(hold.record, refreshed=time.time(), ledger=dict(vars(hold.ledger)))
    return _status(Tally.decode(now.before or {}), lease.split(now), None, checkpoint)


def _status(
    tally: Tally, launches: list[Record], failed: Record | None, checkpoint: tuple[int, float | None] | None
) -> Status:
    now, outage = time.time(), goodput.outage(launches, failed)
    accounts = goodput.accounts(launches, until=outage and now)
    tally.add(accounts)
    last, (saved, saved_at) = accounts[-1].ledger if accounts else None, checkpoint or (None, None)
    steps = (last.last_step, last.resumed_from, saved) if last else (saved,)
    training = sum(seconds for _, _, seconds in tally.stretches)
    ended = goodput.BETWEEN_SAVES if last and last.cause == goodput.BETWEEN_SAVES else "finished"
    return Status(
        state="down" if outage else "running" if launches and launches[-1].is_alive else ended,
        cause=outage and outage.cause,
        step=next((step for step in steps if step is not None), None),
        hosts=last.hosts if last else [],
        checkpoint_step=saved,
        checkpoint_age_seconds=None if saved_at is None else max(0, now - saved_at),
        down_seconds=max(0, now - outage.since) if outage else 0,
        wall_seconds=tally.wall_seconds,
        restarts=max(0, tally.jobs + tally.unjoined - 1),
        failed_joins=tally.unjoined,
        rollbacks=tally.rollbacks,
        damaged_steps=tally.damaged,
        goodput=training / tally.wall_seconds if tally.wall_seconds else 0,
    )
