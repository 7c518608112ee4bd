"""Lists a run's launches and why each ended, and shows where the wall time went.

maxtext-ckpt report runs/demo
maxtext-ckpt report runs/demo --timeline demo.png
"""

import argparse
import dataclasses
import pathlib
import re
import time
from typing import TYPE_CHECKING, Any

from ....runtime.errors import UsageError
from ...output import count, print_json, say, table

if TYPE_CHECKING:
    from ....checkpointing.run import goodput

LABELS = {"redone": "redone steps", "start_up": "start-up"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    parser.add_argument(
        "--timeline", metavar="FILE", type=pathlib.Path, help="draw it too: .png, .svg or .pdf"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import goodput, lease, unjoined
    from ... import advice
    from ...runs import find_run

    folder = find_run(args.run)
    launches, failed = lease.all_records(folder), unjoined.all_records(folder)
    if not (launches or failed):
        raise UsageError(f"{folder} has no record of a launch. A manager of this package leaves one.")
    now, outage = time.time(), goodput.outage(launches, failed[-1] if failed else None)
    accounts = goodput.accounts(launches, until=outage and now)
    seconds, suggestion = goodput.totals(accounts), advice.suggest(accounts)
    suspects, rows = advice.suspects(accounts), list(accounts)
    for launch in failed:  # Its time is part of the downtime of the launch before it.
        (row,) = goodput.accounts([launch], until=launch.started)
        rows.insert(sum(x.ledger.began <= launch.started for x in rows), row)
    wall = sum(seconds.values())
    share = {part: x / wall if wall else 0.0 for part, x in seconds.items()}
    if args.timeline and not accounts:
        raise UsageError(f"No launch of {folder} has got past joining, so there is nothing to draw.")
    if args.timeline:
        _draw(accounts, args.timeline)
    if args.json:
        summary: dict[str, Any] = {"run": folder, "wall_seconds": wall, "goodput": share["training"]}
        summary |= {"seconds": seconds, "outage": outage and outage._asdict()}
        summary |= {"suspects": list(map(vars, suspects))}
        summary |= {"suggestion": suggestion and vars(suggestion), "launches": list(map(_as_json, rows))}
        print_json(summary)
        return 0
    say(
        *table(
            [
                ("", "began", "lasted", "steps", "redone", "end"),
                *map(_row, rows, range(1, len(rows) + 1)),
            ],
            "><>>>",
        )
    )
    say(*_notes(rows), *(f"Suspect {x.host}: {x.reason}" for x in suspects))
    if outage:
        say(f"The run is unfinished, and has had no job for {_duration(max(0, now - outage.since))}.")
    say("")
    say(*table([(LABELS.get(x, x), _duration(seconds[x]), f"{share[x]:.1%}") for x in seconds], "<>>"))
    say("", f"Goodput: {share['training']:.1%} of {_duration(wall)}.")
    if suggestion:
        between, period = suggestion.seconds_between_failures, suggestion.checkpoint_period_seconds
        say(
            f"With {count(suggestion.failures, 'failure')} so far, expect one every {_duration(between)}.",
            f"A save pauses for {suggestion.pause_seconds:.3g} s, so least is lost with one every "
            f"{_duration(period)}: checkpoint_period={suggestion.checkpoint_period}.",
        )
    return 0


def _notes(accounts: list["goodput.Account"]) -> list[str]:
    """A note names a launch by its id, and the table by its number. One that rolled back has several."""
    numbers = {x.launch.launch_id: str(number) for number, x in reversed(list(enumerate(accounts, 1)))}
    return [
        f"Launch {number}: " + re.sub(r"(?<=launch )\w+", lambda name: numbers.get(name[0], name[0]), note)
        for number, x in enumerate(accounts, 1)
        for note in x.ledger.alarms
    ]


def _row(account: "goodput.Account", number: int) -> tuple[object, ...]:
    ledger = account.ledger
    return (
        number,
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(ledger.began)),
        _duration((ledger.ended_at or account.launch.refreshed) - ledger.began),
        "-" if ledger.first_step is None else f"{ledger.first_step}-{ledger.last_step}",
        account.redone_steps or "-",
        account.cause.partition("\n")[0][:120],
    )


def _as_json(account: "goodput.Account") -> dict[str, Any]:
    launch = {name: getattr(account.launch, name) for name in ("launch_id", "host", "pid")}
    found = {"cause": account.cause, "redone_steps": account.redone_steps, "seconds": account.seconds}
    return launch | dataclasses.asdict(account.ledger) | found


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def _draw(accounts: list["goodput.Account"], file: pathlib.Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--timeline draws a .png, .svg or .pdf file, not {file}.")
    try:
        from ... import timeline
    except ModuleNotFoundError as error:
        raise UsageError(f"--timeline needs {error.name}, which this package's [bench] extra has.") from None
    timeline.draw(accounts, LABELS, file)
