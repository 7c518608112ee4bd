"""`CheckpointManager`: a run's checkpoints, from the first save to the last resume."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

from ...runtime import private
from ...runtime.agreement import Channel
from ...runtime.errors import CheckpointError, UsageError, explain
from ...runtime.log import logger
from ...runtime.storage import locate
from ..arrays import tree
from ..directory import listing as steps
from ..format.iterator_state import DataIterator
from ..options import Options
from ..restoring.array_reader import check_mode
from ..restoring.loading import PathLike, summary
from ..restoring.step_reader import Adapter, Request, Restored, on_active_mesh
from ..tiers.durable import ClaimedRun
from .background import Contents, Event, Saver, as_json
from .resume import Recovery
from .schedule import Schedule


class CheckpointManager:
    """Saves and restores a state and its data position, together and exactly.

        with CheckpointManager("runs/demo", Options(checkpoint_period=100)) as manager:
            restored = manager.restore(state, batches)
            state, start = (restored.state, restored.step + 1) if restored else (state, 0)
            for step in range(start, steps):
                state = train_step(state, next(batches))
                manager.save(step, state, batches)
                if manager.reached_preemption(step):
                    break

    Creating it claims the folder (the newest launch wins) and proves it with a tiny save. All processes
    make the same calls in the same order, and an error on one is raised on all. Call `save` at every step:
    it saves by period, by clock or after a SIGTERM, and otherwise costs no I/O and waits for no other host.

    Args:
        directory: a folder that all hosts share, or `gs://...`.
        options: when to save, what to keep, how to restore.
        config: JSON that describes the run. It is stored, and its changes are named when a step does not fit.
        on_event: told of each restore and, from a background thread, of each commit.
    """

    def __init__(
        self,
        directory: PathLike,
        options: Options | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.directory = locate(directory)
        self.options = options = options or Options()
        self._config, self._on_event = as_json("config", config), on_event
        self._channel = Channel(options.checkpoint_timeout_seconds)
        check_mode(options, self._channel)
        self._closed = False
        self._saver: Saver | None = None
        self._schedule: Schedule | None = None
        with contextlib.ExitStack() as resources:
            if options.enable_checkpointing and not options.read_only:
                self._schedule = resources.enter_context(contextlib.closing(Schedule(options)))
                run = ClaimedRun(self._channel, self.directory, options)
                resources.callback(run.release)
                self._saver = Saver(self._channel, run, options, self._config, on_event)
                resources.callback(self._saver.wait)
                _close_at_exit(self, resources)
            self._resources = resources.pop_all()

    def restore(
        self,
        template: Any,
        data_iterator: DataIterator | None = None,
        step: int | None = None,
        *,
        adapt: Adapter | None = None,
    ) -> Restored | None:
        """Restores the newest good step, or exactly `step`. Returns None only if nothing was ever saved.

        `template` is a tree of arrays or of `jax.ShapeDtypeStruct`, and must match what is stored in all but
        its shardings. `adapt` can bridge another layout. The iterator is set to the stored position.
        """
        self._require_open()
        if not self.options.enable_checkpointing:
            return None
        with self._channel.preparing("restoring"):
            self.wait_until_finished()
            template = on_active_mesh(template)
            flat = tree.flatten(template)
        if self._saver:
            self._saver.run.check_space(self._channel, flat.nbytes)
            if self._saver.local:
                self._saver.local.warn_if_fragile(flat)
        request = Request(template, data_iterator, adapt=adapt, config=self._config)
        recovery = Recovery(self._channel, self.directory, self._saver, self.options, request)
        restored = recovery.newest() if step is None else recovery.exactly(_step_number(step))
        if restored:
            logger.info(
                "Resumed from step %d in %s (%s).", restored.step, restored.location.parent, summary(restored)
            )
            self._on_event(
                Event("restore", restored.step, restored.nbytes, restored.seconds, restored.seconds)
            )
        return restored

    def save(
        self,
        step: int,
        state: Any,
        data_iterator: DataIterator | None = None,
        metrics: Mapping[str, Any] | None = None,
        metadata: Any = None,
        force: bool = False,
    ) -> bool:
        """Saves to `directory` if a save is due or forced, and returns whether it did.

        What is saved is the value at this moment. `metrics["loss"]` ranks steps for `checkpoint_keep_best`;
        `metadata` is process 0's JSON, and comes back as `Restored.metadata`. A background save that failed
        raises its error here.
        """
        self._require_open()
        if self.options.read_only:
            raise UsageError("This manager is read-only.")
        if not (self._saver and self._schedule):
            return False
        contents = Contents(_step_number(step), state, data_iterator, metrics, metadata)
        due = self._schedule.is_due(contents.step, self._saver.busy) or force
        self._saver.save_locally(contents)
        if not due:
            self._saver.poll()
            return False
        self._schedule.saved()
        return self._saver.save(contents)

    def should_save(self, step: int) -> bool:
        """Whether `save(step, ...)` would write to either tier; for a state that is costly to prepare."""
        if not (self._saver and self._schedule):
            return False
        step = _step_number(step)
        return self._schedule.is_due(step, self._saver.busy) or self._saver.is_due_locally(step)

    def save_last(
        self, step: int, state: Any, data_iterator: DataIterator | None = None, **extras: Any
    ) -> bool:
        """`save` for the run's last step: forced if `save_checkpoint_on_completion` is set."""
        return self.save(
            step, state, data_iterator, force=self.options.save_checkpoint_on_completion, **extras
        )

    def reached_preemption(self, step: float) -> bool:
        """Whether some process got SIGTERM, and all should stop after `step`; `save(step)` then saves.

        All get True at the same step. Long work between steps can ask too, with a fraction: 7.5.
        """
        if not (self._saver and self._schedule):
            return False
        preempted = self._schedule.preempted(step)
        self._saver.poll()
        return preempted

    def all_steps(self) -> list[int]:
        """The committed steps in `directory`, oldest first. A running save is not among them."""
        if self._saver:
            return list(self._saver.run.steps)
        try:
            return steps.committed_steps(self.directory) if self.options.enable_checkpointing else []
        except OSError as error:
            raise explain(error) from error

    def latest_step(self) -> int | None:
        return max(self.all_steps(), default=None)

    def wait_until_finished(self) -> None:
        """Waits for running saves, and raises the error of one that failed."""
        if self._saver:
            self._saver.wait()

    def close(self) -> None:
        """Waits as `wait_until_finished` does, and gives up the folder. Leaving the program does so too."""
        self._closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, Exception):
            self.close()
            return
        with contextlib.suppress(CheckpointError):
            self._channel.withdraw(error)  # or the others would wait for this process at their next save
        try:
            self.close()
        except CheckpointError as second:
            logger.error("%s", second)

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("This manager is closed.")


def _step_number(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise UsageError(f"A step is a whole number, 0 or more, not {step!r}.")


def _close_at_exit(manager: CheckpointManager, resources: contextlib.ExitStack) -> None:
    _open_managers().add(manager)
    resources.callback(_open_managers().discard, manager)


@functools.cache
def _open_managers() -> set[CheckpointManager]:
    managers: set[CheckpointManager] = set()

    def close_all() -> None:
        status = 0
        for manager in list(managers):
            try:
                manager.close()
            except CheckpointError as error:
                logger.error("%s", error)
                status = error.exit_status
        if status:
            os._exit(status)  # an exception here would still end in status 0, with a save lost

    private.before_exit(close_all)
    return managers
