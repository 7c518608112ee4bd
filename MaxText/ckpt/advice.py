"""What a run's launches suggest: how often to save, and which hosts to replace. No I/O."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from ..checkpointing.run import Ledger, goodput
from .bench.period import best_period
from .output import count

_LEAST_FAILURES = 2
_LEAST_SAVES = 5
_SHARE_OF_SAVES = 0.8
_SLOWER_BY = 1.5
_LEAST_LAG_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Suggestion:
    checkpoint_period: int
    checkpoint_period_seconds: float
    seconds_between_failures: float
    pause_seconds: float
    failures: int


@dataclasses.dataclass(frozen=True)
class Suspect:
    host: str
    reason: str


def suggest(found: Sequence[goodput.Account]) -> Suggestion | None:
    """None until a launch has failed, and a save and a step have been timed."""
    total, saves, steps = (
        goodput.totals(found),
        sum(x.ledger.saves for x in found),
        sum(x.steps for x in found),
    )
    failures = sum(x.was_cut_short for x in found if x.launch.ledger)
    if not (failures and saves and steps and (busy := total["training"] + total["redone"])):
        return None
    between = (sum(total.values()) - total["downtime"]) / failures
    pause = sum(x.ledger.save_pause_seconds for x in found) / saves
    period, _ = best_period(pause, sum(x.ledger.save_seconds for x in found) / saves, 0, between)
    return Suggestion(max(1, round(period * steps / busy)), period, between, pause, failures)


def suspects(found: Sequence[goodput.Account]) -> list[Suspect]:
    return [*_failing(found), *_slow([account.ledger for account in found])]


def _names(ledger: Ledger) -> dict[str, str]:
    """By process. A host is named, since the next launch may number them otherwise; unless it has all."""
    is_alone = len(set(ledger.hosts)) == 1
    return {str(x): f"process {x} on {host}" if is_alone else host for x, host in enumerate(ledger.hosts)}


def _failing(found: Sequence[goodput.Account]) -> Iterator[Suspect]:
    faults = collections.defaultdict[str, list[str]](list)
    for account in (x for x in found if len(x.ledger.hosts) > 1):
        names, culprits = _names(account.ledger), account.ledger.culprits
        if account.cause == goodput.KILLED and not culprits:
            culprits = {"0": "fell silent"}
        for host, how in {names[x]: how for x, how in culprits.items() if x in names}.items():
            faults[host].append(how)
    failures = count(sum(x.was_cut_short for x in found), "failure")
    for host, all_ways in sorted(faults.items(), key=lambda entry: -len(entry[1])):
        if len(all_ways) >= _LEAST_FAILURES:
            ways = collections.Counter(all_ways)
            told = ", ".join(f"{how} in {times}" for how, times in ways.items())
            doubt = " It kept the record, so any sudden end of the job looks the same." * (
                "fell silent" in ways
            )
            yield Suspect(host, f"Of {failures}, it {told}.{doubt}")


def _slow(ledgers: Sequence[Ledger]) -> Iterator[Suspect]:
    saves = collections.Counter[str]()
    lasts = collections.defaultdict[str, list[Sequence[float]]](list)
    for ledger in ledgers:
        names, timed = _names(ledger), int(sum(times for times, _, _ in ledger.last_at_saves.values()))
        saves.update(dict.fromkeys(names.values(), timed))
        for process in ledger.last_at_saves.keys() & names.keys():
            lasts[names[process]].append(ledger.last_at_saves[process])
    for host, sums in lasts.items():
        times, own, usual = map(sum, zip(*sums, strict=True))
        is_steady = times >= max(_LEAST_SAVES, _SHARE_OF_SAVES * saves[host])
        if is_steady and own >= max(_SLOWER_BY * usual, usual + _LEAST_LAG_SECONDS * times):
            took = f"took {own / times:.1f} s where the others took {usual / times:.1f} s"
            yield Suspect(host, f"It was last at {times:.0f} of {count(saves[host], 'save')}, and {took}.")
