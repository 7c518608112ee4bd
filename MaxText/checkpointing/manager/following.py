"""`follow`: the steps of a run as they come, for an evaluator beside the job. It changes nothing.

1. Process 0 looks at the run until it has a step to give, has finished, or has been quiet for too long.
2. All restore that step by its number, with a read-only manager.
3. All vote on how that went. A step counts only if every process has read the one that was chosen.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...runtime import errors
from ...runtime.concurrency import clock
from ...runtime.errors import CheckpointError, DamageError, StallError, UsageError
from ...runtime.job import launcher
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import PathLike
from ..options import Options
from ..restoring.step_reader import Restored
from ..run import goodput, lease
from .manager import CheckpointManager

_DISK_POLL_SECONDS, _BUCKET_POLL_SECONDS = 1.0, 5.0
_FINISHED, _QUIET = "finished", "quiet"


def follow(
    directory: PathLike,
    template: Any = None,
    options: Options | None = None,
    *,
    every: bool = False,
    lacking: str | None = None,
    timeout_seconds: float | None = None,
    **how: Any,
) -> Iterator[Restored]:
    """Yields each newest step of a run once, on all processes alike, and ends when the run has finished.

        for restored in checkpointing.follow("runs/demo", template):
            print(restored.step, evaluate(restored.state))

    It waits for a run that has not begun or has no job, and passes over steps that are deleted or damaged.
    A step that is saved again after a rewind is a new one.

    Args:
        directory: the folder of the run's steps.
        template: as for `CheckpointManager.restore`.
        options: how to restore.
        every: give every step that is still there, oldest first, instead of only the newest.
        lacking: give only steps without this metric, so that a restarted evaluator repeats none.
        timeout_seconds: the longest wait for the next step. None is for ever.
        how: `items`, `partial`, `surgery` and `adapt`, as for `CheckpointManager.restore`.

    Raises:
        StallError: no step has come in time, and the run is unfinished.
        MismatchError: a step does not fit the template.
    """
    if timeout_seconds is not None and not timeout_seconds >= 0:
        raise UsageError(f"timeout_seconds must be None, or 0 or more, not {timeout_seconds!r}.")
    if unknown := how.keys() - {"items", "partial", "surgery", "adapt"}:
        raise UsageError(f"follow has no argument {', '.join(sorted(unknown))}.")
    options = dataclasses.replace(options or Options(), read_only=True, enable_checkpointing=True)
    follower = _Follower(CheckpointManager(directory, options), every, lacking, timeout_seconds)
    return follower.steps(lambda step: follower.reader.restore(template, step=step, **how))


class _Saved(NamedTuple):
    """Tells a step from any other of its number."""

    step: int
    time: float | None


class _Follower:
    def __init__(
        self, reader: CheckpointManager, every: bool, lacking: str | None, timeout: float | None
    ) -> None:
        self.reader, self._every, self._lacking, self._timeout = reader, every, lacking, timeout
        self._channel = Channel(reader.options.checkpoint_timeout_seconds)
        self._given: set[_Saved] = set()
        self._damaged: set[_Saved] = set()
        self._nothing_new_at: object = None

    def steps(self, restore: Callable[[int], Restored | None]) -> Iterator[Restored]:
        with contextlib.closing(self.reader):
            while saved := self._wait():
                yield from self._read(saved, restore)
                if saved in self._given:
                    launcher.note_saved(f"the evaluation of {self.reader.directory}", saved.step)

    def _wait(self) -> _Saved | None:
        """Step 1. None once the run has finished."""
        run, began = self.reader.directory, clock.now()
        pause = _DISK_POLL_SECONDS if run.capabilities.file_system else _BUCKET_POLL_SECONDS
        while not (found := self._channel.lead(f"following {run}", lambda _: self._look(began))):
            wake = clock.now() + min(pause, self._timeout or pause)
            while (left := wake - clock.now()) > 0:  # which runs only while it is read
                time.sleep(min(left, 0.25))
        if found == _QUIET:
            raise StallError(f"No new step has come in {run} for {self._timeout:g} s, and it is unfinished.")
        return None if found == _FINISHED else _Saved(*found)

    def _look(self, began: float) -> _Saved | str | None:
        """A job stores its history after each commit, so the run is listed only if that has changed."""
        records = lease.Records(self.reader.directory)  # before the steps, or a last one might be missed
        launch = records.newest()
        is_late = self._timeout is not None and clock.now() - began >= self._timeout
        end = _FINISHED if launch and goodput.has_finished(launch) else _QUIET if is_late else None
        signs = None
        with contextlib.suppress(FileNotFoundError):  # a newer launch has just taken it over
            if file := records.history_file():
                signs = (file.name, file.version(), launch and launch.is_alive)
        if signs and signs == self._nothing_new_at and not end:
            return None
        metrics = {x: own for x, own in self._listed().items() if x not in self._damaged}
        for saved in list(metrics) if self._every else list(metrics)[-1:]:
            is_scored = isinstance(own := metrics[saved], Mapping) and self._lacking in own
            if not (is_scored or saved in self._given):
                return saved
        self._nothing_new_at = signs
        return end

    def _listed(self) -> dict[_Saved, Any]:
        """Each step's metrics, oldest first."""
        return {_Saved(step, info.time): info.metrics for step, info in self.reader.infos().items()}

    def _read(self, saved: _Saved, restore: Callable[[int], Restored | None]) -> list[Restored]:
        """Steps 2 and 3. Nothing if the step is passed over."""
        restored, error = None, None
        try:
            restored = restore(saved.step)
        except CheckpointError as failure:
            error = failure
        phase = f"following {self.reader.directory} to step {saved.step}"
        is_chosen = restored and restored.manifest and restored.manifest.time == saved.time
        vote = [bool(is_chosen), error and errors.to_record(error)]
        all_have_it, first = self._channel.run(phase, lambda _: vote, _count)
        if not (all_have_it or self._channel.lead(phase, lambda _: saved in self._listed())):
            return []  # It was deleted or replaced meanwhile.
        if not first:
            self._given.add(saved)
            return [restored] if restored else []
        if not isinstance(agreed := errors.from_record(first), DamageError):
            raise agreed from error
        self._damaged.add(saved)
        if self._channel.is_leader:
            logger.warning("Passing over step %d: %s", saved.step, agreed)
        return []


def _count(votes: list[list[Any]]) -> list[Any]:
    """Whether all have proof of reading the chosen step, and the first error."""
    return [all(is_chosen for is_chosen, _ in votes), next((error for _, error in votes if error), None)]
