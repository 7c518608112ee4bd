"""Says how a run is. The status is 1 if it is unfinished and has no live job, or no recent checkpoint.

maxtext-ckpt status runs/demo --max-age 3600 || page-someone
maxtext-ckpt status runs/demo --prometheus > maxtext.tmp; mv maxtext.tmp maxtext.prom
"""

import argparse
from typing import TYPE_CHECKING

from ....runtime.errors import UsageError
from ...output import EXIT_FOUND, count, format_age, print_json, printable, say, table
from .save_now import seconds

if TYPE_CHECKING:
    from ....checkpointing.run import status

_MOST_HOSTS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or its checkpoint_dir")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--prometheus", action="store_true", help="print gauges for a textfile collector")
    parser.add_argument("--max-age", type=seconds, metavar="S", help="the most that the newest step may age")


def run(args: argparse.Namespace) -> int:
    from ....checkpointing.run import lease, status, unjoined
    from ...runs import find_run, newest_step

    records = lease.Records(folder := find_run(args.run))
    if not (records.tickets or unjoined.since_claim(records)):
        raise UsageError(f"{folder} has no record of a launch. A manager of this package leaves one.")
    found = status.read(records, newest_step(records))
    alert = _alert(found, args.max_age)
    if args.json:
        print_json({"run": folder, "alert": alert, **found.figures(), **vars(found)})
    elif args.prometheus:
        label = printable(folder).replace("\\", "\\\\").replace('"', '\\"')
        for name, value in (found.figures() | {"alert": int(bool(alert))}).items():
            print(f'# TYPE maxtext_run_{name} gauge\nmaxtext_run_{name}{{run="{label}"}} {value}')
    else:
        say(*table(_rows(found)), *["", alert] * bool(alert))
    return EXIT_FOUND if alert else 0


def _alert(found: "status.Status", max_age: float | None) -> str | None:
    if found.state == "down":
        cause = (found.cause or "").partition("\n")[0]
        return f"The run is unfinished, and has had no job for {format_age(found.down_seconds)}: {cause}"
    if found.state == "finished" or max_age is None:
        return None
    if (age := found.checkpoint_age_seconds) is None:
        late = f"There is no checkpoint after {format_age(found.wall_seconds)}."
        return late if found.wall_seconds > max_age else None
    return f"The newest checkpoint is {format_age(age)} old." if age > max_age else None


def _rows(found: "status.Status") -> list[tuple[str, object]]:
    hosts, age = list(dict.fromkeys(found.hosts)), found.checkpoint_age_seconds
    named = ", ".join(hosts[:_MOST_HOSTS]) + ", ..." * (len(hosts) > _MOST_HOSTS)
    saved = f"step {found.checkpoint_step}" + ("" if age is None else f", {format_age(age)} old")
    joins = f" ({count(found.failed_joins, 'failure')} to join)" * bool(found.failed_joins)
    return [
        ("state", found.state),
        ("step", "-" if found.step is None else found.step),
        ("hosts", f"{len(hosts)} ({named})" if hosts else "-"),
        ("checkpoint", "-" if found.checkpoint_step is None else saved),
        ("restarts", f"{found.restarts}{joins}"),
        ("rollbacks", found.rollbacks),
        ("damaged steps", found.damaged_steps),
        ("goodput", f"{found.goodput:.1%} of {format_age(found.wall_seconds)}"),
    ]
