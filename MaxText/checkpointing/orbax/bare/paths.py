"""Saves at a path, with no run around them, as Orbax's checkpointers and v1's functions make them."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal

from ....runtime.job import launcher
from ....runtime.job.agreement import Channel
from ....runtime.storage import Location, locate
from ...directory import listing
from ...directory.paths import commit_at
from ...manager import Lane, at_exit
from ...options import Options
from ...saving.draft import Contents, Draft, take_draft
from ...saving.items import Declared
from ...saving.step_writer import Hooks, write_step
from ...tiers import Tier
from .. import supervision
from ..errors import as_orbax_raises


class PathSaver(Tier):
    """One save at a time. All processes create it, and make the same calls."""

    event: Literal["save"] = "save"
    writers = None

    def __init__(
        self, flags: Options, folder_mode: int | None, on_commit: Callable[[], None] | None = None
    ) -> None:
        self._flags, self._hooks, self._on_commit = flags, Hooks(folder_mode=folder_mode), on_commit
        supervision.present.saving_at_a_path()
        self._channel, self._lane = (
            Channel(flags.checkpoint_timeout_seconds),
            Lane(self, flags, lambda event: None),
        )

    def save(
        self,
        path: Any,
        items: Mapping[str, Declared],
        metadata: Any,
        *,
        replaces: bool,
        is_bare: bool = False,
    ) -> Future[None]:
        """On a disk, what it `replaces` stays until the new checkpoint is whole."""
        called, target = time.perf_counter(), locate(path)
        supervision.present.saving_at_a_path()
        self.wait()
        with as_orbax_raises():
            commit = commit_at(self._channel, target, replaces, may_be_empty=False)
            contents = Contents(listing.number_in(target.name) or 0, items, metadata=metadata)
            draft = take_draft(
                self._channel, f"saving {target}", contents, self._flags, target.capabilities.chunk_bytes
            )
        self.location, self._commit, save_id = target, commit, commit.launch_id
        at_exit.closers().add(self._at_exit)
        self._lane.start(
            draft.stamped(run_id=save_id, launch_id=save_id, layout="orbax", is_bare=is_bare), called
        )
        self._lane.running.add_done_callback(self._on_end)
        if not self._flags.async_checkpointing:
            self.wait()
        return self._lane.running

    def wait(self) -> None:
        """Raises the error of a save that has failed."""
        try:
            with as_orbax_raises():
                self._lane.finish()
        finally:
            at_exit.closers().discard(self._at_exit)

    def poll(self) -> None:
        if self._lane.running.done():
            self.wait()

    def _on_end(self, save: Future[None]) -> None:
        if not save.exception():  # or a program that never waits would end with status 0
            at_exit.closers().discard(self._at_exit)

    def _at_exit(self, cause: str | None) -> None:
        self._lane.finish()

    # As the tier of its lane

    def is_due(self, step: int) -> bool:
        return True

    def staging(self, step: int) -> Location:
        return self._commit.staging(step)

    def write(self, channel: Channel, draft: Draft) -> bool:
        write_step(channel, self._commit, draft, self._flags, self._hooks)
        return True

    def tidy(self, channel: Channel) -> None:
        if listing.number_in(self.location.name) is None:  # such as "latest", where each save is progress
            launcher.note_saved(str(self.location), time.time_ns())
        if self._on_commit and channel.is_leader:
            self._on_commit()
