"""Finding a run's history: one listing, the newest launch's record of it, and the steps that this lacks."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection

from ...runtime.concurrency import threads
from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import DamageError, UsageError
from ...runtime.errors import listing as lines
from ...runtime.storage import Location
from ..directory import listing, step_info
from ..directory.listing import State, StepFolder
from ..directory.step_info import StepInfo
from . import requests
from .conventions import Conventions
from .history import History, Step
from .launches import lease, sealed, skips


class View:
    """Creating it looks at the folder, on this process alone, and changes nothing.

    Steps do not change, so those that the history knows are not examined again. The exceptions are the newest
    and those that a reader has scored. Any other change by hand shows in the listing, or fails on use.

    Attributes:
        records: what lies in `_launches/`.
        folders: the numbered ones, whatever their state.
        damaged: the steps that a reader has marked as damaged. The history leaves them out.
    """

    def __init__(
        self,
        run: Location,
        conventions: Conventions,
        own: History | None = None,
        going: Collection[str] = (),
        wanted: int | None = None,
    ) -> None:
        """`own` is the history of a launch that holds the run, and `going` the names that it is moving.

        A step that is `wanted` by its number is shown even if it is marked: some of its items may be whole.
        The caller is about to open it, so the newest is not examined again.
        """
        before = None
        while True:
            self._look(run, conventions, own, going, wanted)
            # A job that keeps one step may have replaced it between the listing and the look at it.
            seen = [name for name in self.names if listing.number_in(name) is not None], self.folders
            if self.history.steps or not seen[0] or seen == before:
                return
            before = seen

    def _look(
        self,
        run: Location,
        conventions: Conventions,
        own: History | None,
        going: Collection[str],
        wanted: int | None,
    ) -> None:
        listing_records = threads.start("listing the launches", lease.Records, run)
        self.names = [name for name in run.entries() if name not in going]
        self.records = listing_records.result()
        past = own or recorded(self.records)
        self.scored = requests.scored(self.records)
        known = {
            x.name: x for x in past.steps.values() if x.info.author and x.name not in self.scored.values()
        }
        trusted = {
            x.name: StepFolder(step, run / x.name, State.COMMITTED, x.ours)
            for step, x in past.steps.items()
            if x.name in known
        }
        inside = functools.cache(lambda name: (run / name).entries())

        def look(name: str, step: int) -> StepFolder:
            return listing.examine(run / name, step, name in known, inside(name))

        while True:
            self.folders = listing.sort_out(self.names, conventions.names, look, trusted)
            found = listing.committed(self.folders)
            if not found or wanted in found or trusted.pop(found[max(found)].location.name, None) is None:
                break
        marked = requests.marked_damaged(self.records) if conventions.like_orbax else ()
        self.damaged = [
            found.pop(x.step) for x in list(found.values()) if x.location.name in marked and x.step != wanted
        ]
        new = [folder for folder in found.values() if folder.location.name not in trusted]
        read = dict(zip(new, for_each(new, lambda x: _read(x, inside(x.location.name))), strict=True))
        newest = max(found, default=-1)
        has_skips = found and skips.IN_STEP in inside(found[newest].location.name)
        self.history = dataclasses.replace(
            past,
            steps={step: read.get(folder) or known[folder.location.name] for step, folder in found.items()},
            skips=skips.read(self.records, found[newest].location if has_skips else None),
            remains=[
                (x.step, x.location.name, x.state)
                for x in self.folders
                if x.step > newest
                and (x.state is State.DANGLING or (x.state is State.EMPTY and x.location.exists()))
            ],
        )


def recorded(records: lease.Records) -> History:
    """What the last launch knew. Without it every step is examined, and no local step counts."""
    if file := records.history_file():
        try:
            return History.decode(sealed.read(file, "history"))
        except FileNotFoundError:  # a newer launch has just taken it over
            again = lease.Records(records.run)
            return History() if again.names == records.names else recorded(again)
        except DamageError:
            return History()
    lineages = (record.lineage for record in records.newest_first() if record.lineage is not None)
    return History(branches={launch: (0, last) for launch, last in next(lineages, {}).items()})


def _read(folder: StepFolder, names: list[str]) -> Step:
    info = StepInfo()
    with contextlib.suppress(UsageError):  # damaged, or of a later format: a restore says so
        info = step_info.read_info(folder.location, names)
    return Step(folder.location.name, folder.ours, info)


def require_nothing_saved(run: Location) -> None:
    """For a folder with no step: a run starts afresh only if nothing there suggests otherwise."""
    if found := listing.lookalikes(run):
        raise UsageError(
            f"There is no step to resume from in {run}, but it is not a new run's folder:{lines(found)}\n"
            "Nothing was changed. To start afresh, move that away or use another folder."
        )


def purged_above(run: Location, history: History, step: int) -> list[int]:
    """What is left of steps that were newer than this one. A link to nowhere among them is an error."""
    above = [entry for entry in history.remains if entry[0] > step]
    for _, name, state in above:
        if state == State.DANGLING:  # perhaps to a disk that is not mounted yet
            raise UsageError(
                f"{run / name} is {state}, and would be the newest step. Bring back what it led to, or "
                f"remove it to continue from step {step}."
            )
    return [number for number, _, _ in above]
