"""Saving one checkpoint at a path, with no run around it."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.concurrency.progress import Progress
from ...runtime.job.agreement import Channel, Seat, borrowed_channel
from ...runtime.log import format_bytes, logger
from ...runtime.storage import Location, PathLike, locate
from .. import monitoring
from ..directory import listing, space
from ..directory.paths import commit_at
from ..options import Options
from .draft import Contents, Draft, take_draft, versions
from .items import as_json, named
from .step_writer import Hooks, write_step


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
    with borrowed_channel("saving", options.checkpoint_timeout_seconds) as channel:
        commit = commit_at(channel, target)
        contents = Contents(listing.number_in(target.name) or 0, named(state, None, items), metadata=metadata)
        draft = take_draft(channel, f"saving {target}", contents, options, target.capabilities.chunk_bytes)
        draft = draft.stamped(
            run_id=commit.launch_id, launch_id=commit.launch_id, config=as_json("config", config)
        )
        write_step(channel, commit, draft, options)
    nbytes, seconds = sum(leaf.nbytes for leaf in draft.manifest.leaves), time.time() - began
    monitoring.save_began(target, False, began, seconds)
    monitoring.saved(target, False, nbytes, seconds)
    logger.info("Saved %s (%s).", target, format_bytes(nbytes))


def save_draft(target: Location, draft: Draft, check: Callable[[Location, Progress], None]) -> None:
    """For a tool: on this process alone, and however long it takes."""
    commit = commit_at(channel := Channel(math.inf, Seat.alone()), target)

    def make_room(progress: Progress) -> None:
        if not draft.manifest.compressed:
            space.require_free(target.parent, draft.source.nbytes)

    if not draft.manifest.run_id:
        draft = draft.stamped(run_id=commit.launch_id, launch_id=commit.launch_id, versions=versions())
    draft.start_self_saving(commit.staging(draft.manifest.step))
    options = Options(checkpoint_storage_concurrent_gb=0.5)
    write_step(channel, commit, draft, options, Hooks(prepare=make_room, check=check))
