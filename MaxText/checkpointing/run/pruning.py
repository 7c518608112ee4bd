"""Deleting what a run has set aside, and what killed launches have left.

It disturbs no job that is running, and needs no free space.
"""

import contextlib
import dataclasses
import time

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import CheckpointError
from ...runtime.storage import Location
from ..directory import commit, finding, listing, pins, space
from ..directory.listing import NOTE, OUR_TEMPORARY, State, StepFolder
from ..format import manifest
from ..format.orbax_metadata import MARKER, STEP_METADATA
from ..restoring.verify import first_damage
from . import last_finite
from .launches import lease


@dataclasses.dataclass(frozen=True)
class Spare:
    """A folder that no launch will resume from."""

    folder: StepFolder
    nbytes: int
    """Without the files that it shares with a step that stays, or with a spare before it."""
    kept_because: str | None


class Pruning:
    """Creating it finds the `spares`, and changes nothing. If any was set aside, it reads a step."""

    def __init__(self, run: Location) -> None:
        self._claim = _Claim(run)
        folders = listing.scan(run)
        steps = [folder.location for folder in listing.committed(folders).values()]
        found = [x for x in folders if x.state is State.UNFINISHED] + listing.scan_set_aside(run)
        is_busy = lease.Records(run).running()  # after the listing, or a new job's first save would be in it
        reasons = dict(zip(found, for_each(found, reason_to_keep), strict=True))
        for folder in (x for x in found if is_busy and x.state is State.UNFINISHED and not reasons[x]):
            reasons[folder] = "a job is running, and may be writing it"
        reasons |= _ways_back(steps, [x for x in found if x.state is State.SET_ASIDE and not reasons[x]])
        staying_first = [*steps, *(x.location for x in sorted(found, key=lambda x: not reasons[x]))]
        taken = dict(zip(staying_first, space.taken_by(staying_first), strict=True))
        self.spares = [Spare(folder, taken[folder.location].added, reasons[folder]) for folder in found]

    def delete(self, spare: Spare) -> None:
        """Raises `CheckpointError` if a job has started since, whose an unfinished folder may now be."""
        if spare.folder.state is State.UNFINISHED:
            self._claim.hold()
            _erase_if_unfinished(spare.folder.location, Progress())
        else:
            erase(spare.folder.location, Progress())


def _ways_back(steps: list[Location], aside: list[StepFolder]) -> dict[StepFolder, str]:
    """Those that must stay, because the run's own steps are damaged or are not finite."""
    if not aside:
        return {}
    if not (good := next((step for step in reversed(steps) if not first_damage(step)), None)):
        return dict.fromkeys(aside, "the run has no other step" + " that is good" * bool(steps))
    finite = last_finite.step_to_keep(
        dict(enumerate([*(x.location for x in aside), good])), range(len(aside))
    )
    return {} if finite is None else {aside[finite]: "it is the last finite step"}


class _Claim:
    """A job that is silent may only be suspended. It must not go on with a save that has lost files."""

    def __init__(self, run: Location) -> None:
        self._run, self._tickets = run, lease.Records(run).tickets[-1:]

    def hold(self) -> None:
        """Its record is an empty file, which a full disk still takes."""
        records = lease.Records(self._run)
        if records.tickets[-1:] != self._tickets or records.running():
            raise CheckpointError(f"A job has started in {self._run}, and clears the leftovers itself.")
        if (
            self._tickets
            and (last := lease.read_record(records.folder / self._tickets[0]))
            and not last.ended
        ):
            self._tickets = [lease.ticket_after(self._tickets[0])]
            (records.folder / self._tickets[0]).write_bytes(b"")


def reason_to_keep(folder: StepFolder) -> str | None:
    """For a folder that is unfinished or set aside."""
    location, names = folder.location, folder.location.children()
    if folder.state is State.UNFINISHED:
        is_ours = folder.ours
    else:  # Format 2 set another writer's step aside as "deleted" when the program deleted it.
        is_ours = manifest.FILE in names or ".deleted." in location.name
        is_ours = is_ours or finding.was_ours(location, names) or not location.files()
    if location.is_link or location.is_file() or not is_ours:
        return "this package did not write it"
    if location.is_write_protected:
        return "it is write-protected"
    return "it is pinned" if folder.state is State.SET_ASIDE and pins.FILE in names else None


def erase(location: Location, progress: Progress) -> None:
    """An interrupted deletion leaves what shows whose the folder is, so the next one finishes it."""
    if OUR_TEMPORARY in location.name:
        with contextlib.suppress(FileNotFoundError):
            location = commit.ByRename(location.parent, "").disarm(location)
    names, signs = set(location.files()), {NOTE, MARKER, manifest.FILE}
    # Without its step metadata, `rewind --undo` no longer takes it for the step that it was.
    for batch in (names & {STEP_METADATA}, names - signs, names & signs - {NOTE}):
        location.remove_files(batch, progress)
    location.remove()


def _erase_if_unfinished(folder: Location, progress: Progress) -> None:
    """A silent job may have woken up since it was listed, committed it in place, and ended."""
    if folder.parent.name == listing.SET_ASIDE or listing.is_unfinished(folder, folder.entries()):
        erase(folder, progress)


def make_room(run: Location, progress: Progress) -> bool:
    """For a disk that is too full to claim. Returns whether a killed save's leftovers were there to erase."""
    claim, deadline = _Claim(run), time.monotonic() + lease.EXPIRY_SECONDS
    leftovers = commit.ByMarker(run, "").leftovers(listing.scan(run))
    while leftovers and lease.Records(run).running():
        if time.monotonic() > deadline:  # they are a running job's
            return False
        time.sleep(0.5)
        progress.advance()
    for leftover in leftovers:
        with contextlib.suppress(OSError):  # the job's own check of its files then stops a suspended one
            claim.hold()
        _erase_if_unfinished(leftover, progress)
    return bool(leftovers)
