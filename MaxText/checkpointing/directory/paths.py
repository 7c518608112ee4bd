"""Committing one checkpoint at a path, with no run around it."""

import dataclasses

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import UsageError
from ...runtime.job.agreement import Channel
from ...runtime.storage import Location
from . import listing
from .commit import ByMarker, ByRename, Commit, Guard, new_id, strategy
from .listing import OUR_TEMPORARY, State, StepNames


def commit_at(
    channel: Channel, target: Location, replaces: bool = False, may_be_empty: bool = True
) -> Commit:
    """Clears what killed saves to this path have left. Unless it `replaces`, it refuses a taken one."""
    folder, names, prefix = target.parent, _OneName(target.name), f"{target.name}{OUR_TEMPORARY}"

    def look(progress: Progress) -> tuple[str, bool]:
        found, save_id = listing.examine(target, 0), new_id()
        is_free = found.state is State.EMPTY and (may_be_empty or not target.exists())
        if not (replaces or is_free or (found.ours and found.state is State.UNFINISHED)):
            raise UsageError(
                f"{target} already exists, and nothing is overwritten. Choose another path, or remove it."
            )
        folder.make_folder()
        if renames_folders := (folder / f"{prefix}{save_id}").renames_folders():
            eraser = ByRename(folder, save_id, names)
            for name in [name for name in folder.children() if name.startswith(prefix)]:
                eraser.erase(eraser.disarm(folder / name), progress)
        return save_id, renames_folders

    save_id, renames_folders = channel.lead(f"looking at {target}", look)
    replacing = _ReplacingByRename if renames_folders else _ReplacingByMarker
    return (replacing if replaces else strategy(renames_folders))(folder, save_id, names)


@dataclasses.dataclass(frozen=True)
class _OneName(StepNames):
    """The prefix is the whole name."""

    def of(self, step: int) -> str:
        return self.prefix


class _ReplacingByRename(ByRename):
    def begin(self, step: int, progress: Progress, mode: int | None = None) -> None:
        self._open(self.staging(step), mode)

    def commit(self, step: int, guard: Guard) -> None:
        target, old = self.target(step), list[Location]()

        def make_way() -> None:
            guard()
            old.extend([self.retire(target)] if target.exists() else [])

        try:
            super().commit(step, make_way)
        except OSError:
            if old and not target.exists():
                old[0].rename(target)
            raise
        for leftover in old:
            leftover.remove()


class _ReplacingByMarker(ByMarker):
    def begin(self, step: int, progress: Progress, mode: int | None = None) -> None:
        if (target := self.target(step)).files():
            self.erase(self.retire(target), progress)
        self._open(target, mode)
