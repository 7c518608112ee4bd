"""Deleting what a run has set aside, and what killed launches have left. It takes no lease and writes no
file, so it disturbs no job and works on a full disk."""

import contextlib
import dataclasses

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import CheckpointError
from ...runtime.storage import Location
from ..format import manifest
from ..format.orbax_metadata import MARKER, STEP_METADATA
from . import commit, finding, listing, pins, space
from .launches import lease
from .listing import NOTE, OUR_TEMPORARY, State, StepFolder


@dataclasses.dataclass(frozen=True)
class Spare:
    """A folder that no launch will resume from."""

    folder: StepFolder
    nbytes: int
    """Without the files that it shares with a step that stays, or with a spare before it."""
    kept_because: str | None


class Pruning:
    """Creating it finds the `spares`, and changes nothing."""

    def __init__(self, run: Location) -> None:
        self._run, self._record = run, lease.newest_record(run)
        folders = listing.scan(run)
        found = [x for x in folders if x.state is State.UNFINISHED] + listing.scan_set_aside(run)
        self._has_steps = bool(listing.committed(folders))
        launch = lease.newest_launch(run)  # after the listing, or a new job's first save would be in it
        self._is_busy = bool(launch and launch.is_alive)
        reasons = dict(zip(found, for_each(found, self._reason_to_keep), strict=True))
        staying_first = [*listing.committed(folders).values(), *sorted(found, key=lambda x: not reasons[x])]
        taken = dict(zip(staying_first, space.taken_by([x.location for x in staying_first]), strict=True))
        self.spares = [Spare(folder, taken[folder].added, reasons[folder]) for folder in found]

    def _reason_to_keep(self, folder: StepFolder) -> str | None:
        location = folder.location
        if location.is_link or location.is_file() or not self._is_ours(folder):
            return "this package did not write it"
        if location.is_write_protected:
            return "it is write-protected"
        if folder.state is State.UNFINISHED:
            return "a job is running, and may be writing it" if self._is_busy else None
        if pins.is_pinned(location):
            return "it is pinned"
        return None if self._has_steps else "the run has no other step"

    @staticmethod
    def _is_ours(folder: StepFolder) -> bool:
        if folder.state is State.UNFINISHED:
            return folder.ours
        names = folder.location.children()
        return (
            manifest.FILE in names or finding.was_ours(folder.location, names) or not folder.location.files()
        )

    def delete(self, spare: Spare) -> None:
        """An interrupted deletion leaves what shows whose the folder is, so the next one finishes it.

        Raises:
            CheckpointError: a job has started since, and an unfinished folder may now be that job's.
        """
        location = spare.folder.location
        if spare.folder.state is State.UNFINISHED and lease.newest_record(self._run) != self._record:
            raise CheckpointError(f"A job has started in {self._run}, and clears the leftovers itself.")
        if OUR_TEMPORARY in location.name:
            with contextlib.suppress(FileNotFoundError):
                location = commit.ByRename(self._run, "").disarm(location)
        names, signs = set(location.files()), {NOTE, MARKER, manifest.FILE}
        # Without its step metadata, `rewind --undo` no longer takes it for the step that it was.
        for batch in (names & {STEP_METADATA}, names - signs, names & signs - {NOTE}):
            for_each(batch, lambda name: (location / name).remove_file())
        location.remove()
