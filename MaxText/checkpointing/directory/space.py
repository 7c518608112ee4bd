"""How much storage steps take, given that some share files by hard links."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import UsageError
from ...runtime.log import format_bytes
from ...runtime.storage import PARTIAL_SUFFIX, Location


class Space(NamedTuple):
    size: int
    added: int
    """Without the files that an earlier folder holds too."""


def taken_by(folders: Sequence[Location]) -> list[Space]:
    """For each folder, in that order."""
    seen: set[Hashable] = set()
    spaces = []
    for files in for_each(folders, _files):
        spaces.append(
            Space(sum(files.values()), sum(size for file, size in files.items() if file not in seen))
        )
        seen |= files.keys()
    return spaces


def _files(folder: Location) -> dict[Hashable, int]:
    sizes = {}
    for name, size in folder.files().items():
        with contextlib.suppress(FileNotFoundError):  # a running job has just deleted it
            sizes[(folder / name).file_id()] = size
    return sizes


def require_free(folder: Location, nbytes: int) -> None:
    if (free := folder.free_bytes()) is not None and free < nbytes:
        raise UsageError(f"This needs {format_bytes(nbytes)}, and {folder} has {format_bytes(free)} free.")


def unshare(older: Location, newer: Location, progress: Progress) -> None:
    """Gives `newer` a copy of each file that the two have in common."""
    theirs = _files(older) if older.capabilities.file_system else {}
    for name in newer.files() if theirs else ():
        if (file := newer / name).file_id() in theirs:
            file.copy_to(copy := newer / (name + PARTIAL_SUFFIX))
            copy.rename(file)
            progress.advance()
