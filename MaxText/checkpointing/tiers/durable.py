"""A run's checkpoint folder, claimed for writing by all processes of one launch."""

import contextlib
import errno
from collections.abc import Callable
from typing import Any

from ...runtime.agreement import Channel, Progress
from ...runtime.bounded_io import for_each
from ...runtime.errors import CheckpointError, DamageError, StallError, StorageError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import lease
from ..directory import listing as steps
from ..directory.lease import Lease, Lineage
from ..directory.listing import RunFolder, State, StepFolder
from ..format.native import read_manifest
from ..options import Options
from ..saving.step_writer import Draft, write_step
from . import preflight as probe
from . import retention


class ClaimedRun:
    """Process 0 holds the lease and makes every change to the folder; all know the committed steps."""

    def __init__(self, channel: Channel, location: Location, options: Options) -> None:
        self._options = options
        self._lease: Lease | None = None
        self._losses: dict[int, float | None] = {}  # on process 0: the steps that we wrote, and so may delete
        try:
            claim = channel.lead(f"claiming {location}", lambda progress: self._claim(location, progress))
            self.folder = RunFolder(location, claim["launch_id"], claim["in_place"])
            self.run_id: str = claim["run_id"]
            self.steps: list[int] = claim["steps"]
            self.inherited_lineage: Lineage = claim["lineage"]
            record = location / lease.FOLDER / claim["record"]
            probe.check_shared(channel, location, record)
            scratch = RunFolder(lease.scratch(record), self.folder.launch_id, self.folder.in_place)
            self.use_ocdbt = probe.choose_layout(channel, scratch, options)
        except BaseException:
            self.release()
            raise

    def _claim(self, location: Location, progress: Progress) -> dict[str, Any]:
        launch_id = lease.new_id()
        try:
            try:
                self._lease = Lease(location, launch_id, lambda: _stored_run_id(location))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # It may be a killed save's leftovers that fill the disk.
                RunFolder(location, launch_id, in_place=True).clear_leftovers(progress)
                self._lease = Lease(location, launch_id, lambda: _stored_run_id(location))
            in_place = probe.must_commit_in_place(lease.scratch(self._lease.record))
        except OSError as error:
            raise probe.refusal(location, error) from error
        committed = RunFolder(location, launch_id, in_place).clear_leftovers(progress)
        ours = [folder for folder in committed if folder.ours]
        losses = (
            for_each(ours, _stored_loss, progress)
            if self._options.checkpoint_keep_best
            else [None] * len(ours)
        )
        self._losses = {folder.step: loss for folder, loss in zip(ours, losses, strict=True)}
        return {
            "launch_id": launch_id,
            "in_place": in_place,
            "record": self._lease.record.name,
            "run_id": self._lease.launch.run_id,
            "lineage": self._lease.launch.lineage,
            "steps": [folder.step for folder in committed],
        }

    def save(self, channel: Channel, draft: Draft, on_commit: Callable[[], None]) -> None:
        """Commits a step, and only then deletes those that are no longer kept."""
        step = draft.manifest.step
        write_step(channel, self.folder, draft, self._options, self._guard)
        self.steps = [*self.steps, step]
        if self._lease:
            self._losses[step] = retention.loss_of(draft.manifest.metrics)
        on_commit()
        if not retention.keeps_all(self._options):
            try:
                deleted = set(channel.lead("deleting old steps", self._delete_old))
            except (StorageError, StallError) as error:
                logger.warning("%s The next save will try again.", error)
            else:
                self.steps = [kept for kept in self.steps if kept not in deleted]

    def _delete_old(self, progress: Progress) -> list[int]:
        doomed = retention.to_delete(self._losses, self._options)
        for step in doomed:
            self._guard()
            self.folder.delete(step, progress)
        self._losses = {step: loss for step, loss in self._losses.items() if step not in doomed}
        return doomed

    def set_aside(self, channel: Channel, step: int) -> str:
        """Moves a damaged step out of the way, and returns where it went."""

        def move(progress: Progress) -> str:
            self._guard()
            self._losses.pop(step, None)
            return str(self.folder.set_aside(step, "damaged", progress))

        where = channel.lead(f"setting step {step} aside", move)
        self.steps = [kept for kept in self.steps if kept != step]
        return where

    def check_space(self, channel: Channel, step_bytes: int) -> None:
        location = self.folder.location
        channel.lead(
            "checking the free space",
            lambda _: probe.check_space(location, step_bytes, len(self._losses), self._options),
        )

    def set_lineage(self, lineage: Lineage) -> None:
        if self._lease:
            self._lease.set_lineage(lineage)

    def raise_if_superseded(self) -> None:
        if self._lease:
            self._lease.raise_if_lost()

    def release(self) -> None:
        if self._lease:
            self._lease.release()

    def _guard(self) -> None:
        assert self._lease, "only process 0 changes the folder"
        self._lease.check()


def _stored_run_id(run: Location) -> str | None:
    """For a folder whose steps were copied without the record of their launches."""
    for folder in reversed(steps.scan(run)):
        if folder.ours and folder.state is State.COMMITTED:
            with contextlib.suppress(CheckpointError):
                return read_manifest(folder.location).run_id
    return None


def _stored_loss(folder: StepFolder) -> float | None:
    try:
        return retention.loss_of(read_manifest(folder.location).metrics)
    except DamageError:
        return None
