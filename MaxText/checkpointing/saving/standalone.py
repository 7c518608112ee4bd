"""Saving one checkpoint at a path, with no run around it."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import UsageError
from ...runtime.job.agreement import Channel, Seat
from ...runtime.log import format_bytes, logger
from ...runtime.storage import Location, PathLike, locate
from .. import monitoring
from ..directory import commit, listing, space
from ..directory.listing import OUR_TEMPORARY, State, StepNames
from ..options import Options
from .draft import Contents, Draft, take_draft, versions
from .items import as_json, named
from .step_writer import Hooks, write_step

_one_save_at_a_time = threading.Lock()


def save(
    path: PathLike,
    state: Any,
    options: Options | None = None,
    *,
    items: Mapping[str, Any] | None = None,
    metadata: Any = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes one checkpoint, whole or not at all, and returns when it is durable.

    All processes must call this.

        save("exports/tuned", {"params": params})
        params = load("exports/tuned")["params"]

    Args:
        path: a folder that does not exist yet, or is empty.
        state: a tree of arrays, numbers and strings.
        options: those about storage and validation count.
        items: more to save beside it, by name, as for `CheckpointManager.save`.
        metadata: process 0's JSON, for the manifest.
        config: JSON that describes the model, for the manifest.

    Raises:
        UsageError: something cannot be stored, or `path` is taken. Nothing is ever overwritten.
        StorageError: it could not be written.
    """
    options, target, began = options or Options(), locate(path), time.time()
    with _one_save_at_a_time:
        channel = _shared_channel()
        channel.timeout = options.checkpoint_timeout_seconds
        launch_id, renames_folders = channel.lead(f"looking at {target}", functools.partial(prepare, target))
        contents = Contents(listing.number_in(target.name) or 0, named(state, None, items), metadata=metadata)
        draft = take_draft(channel, f"saving {target}", contents, options, target.capabilities.chunk_bytes)
        draft = draft.stamped(run_id=launch_id, launch_id=launch_id, config=as_json("config", config))
        strategy = commit.strategy(renames_folders)(target.parent, launch_id, OneName(target.name))
        write_step(channel, strategy, draft, options)
    nbytes, seconds = sum(leaf.nbytes for leaf in draft.manifest.leaves), time.time() - began
    monitoring.save_began(target, False, began, seconds)
    monitoring.saved(target, False, nbytes, seconds)
    logger.info("Saved %s (%s).", target, format_bytes(nbytes))


def save_draft(target: Location, draft: Draft, check: Callable[[Location, Progress], None]) -> None:
    """For a tool: on this process alone, and however long it takes."""
    launch_id, renames_folders = prepare(target, Progress())
    strategy = commit.strategy(renames_folders)(target.parent, launch_id, OneName(target.name))

    def make_room(progress: Progress) -> None:
        if not draft.manifest.compressed:
            space.require_free(target.parent, draft.source.nbytes)

    if not draft.manifest.run_id:
        draft = draft.stamped(run_id=launch_id, launch_id=launch_id, versions=versions())
    draft.start_self_saving(strategy.staging(draft.manifest.step))
    options = Options(checkpoint_storage_concurrent_gb=0.5)
    write_step(
        Channel(math.inf, Seat.alone()), strategy, draft, options, Hooks(prepare=make_room, check=check)
    )


@dataclasses.dataclass(frozen=True)
class OneName(StepNames):
    """The prefix is the whole name."""

    def of(self, step: int) -> str:
        return self.prefix


def prepare(target: Location, progress: Progress) -> tuple[str, bool]:
    """Refuses a target that is taken. Returns an id for the save, and whether folders are renamed there."""
    found = listing.examine(target, 0)
    if found.state is not State.EMPTY and not (found.ours and found.state is State.UNFINISHED):
        raise UsageError(f"{target} exists, and nothing is overwritten. Choose another path, or remove it.")
    return clear_leftovers(target, progress)


def clear_leftovers(target: Location, progress: Progress) -> tuple[str, bool]:
    """Those of killed saves to this path. Returns what `prepare` does."""
    launch_id, folder, prefix = commit.new_id(), target.parent, f"{target.name}{OUR_TEMPORARY}"
    folder.make_folder()
    if renames_folders := (folder / f"{prefix}{launch_id}").renames_folders():
        eraser = commit.ByRename(folder, launch_id, OneName(target.name))
        for name in [name for name in folder.children() if name.startswith(prefix)]:
            eraser.erase(eraser.disarm(folder / name), progress)
    return launch_id, renames_folders


@functools.cache
def _shared_channel() -> Channel:
    """One for all such saves, since a channel's last keys stay in the coordination service."""
    return Channel(timeout=0)
