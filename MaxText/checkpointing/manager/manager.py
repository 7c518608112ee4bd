"""`CheckpointManager`: a run's checkpoints, from the first save to the last resume."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

import jax

from ...runtime.errors import CheckpointError, UsageError, explain
from ...runtime.job import failure, preemption
from ...runtime.log import logger
from ...runtime.storage import Location, PathLike, locate
from ..directory.step_info import StepInfo
from ..format.checkpoint import Checkpoint
from ..format.iterator_state import by_item
from ..options import Options
from ..restoring.matching import Surgery
from ..restoring.step_reader import Adapter, Request, Restored
from ..run import Conventions, Ledger, retention
from ..saving.draft import Contents
from ..saving.items import as_json, named
from .lane import Event
from .loop import Loop
from .reader import Disabled, Reader, Setup
from .writer import Writer

_late_writers: dict[Location, "CheckpointManager"] = {}
"""This process's stand-ins are one job, and take a folder over from each other. This one wrote there last."""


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

    Creating it proves the folder with a tiny save. It takes the folder over from an older job once it has
    restored, or is about to save. All processes make the same calls in the same order, and an error on one is
    raised on all. Call `save` at every step: it saves by period, by clock or after a SIGTERM, and otherwise
    costs no I/O and waits for no other host.

    Args:
        directory: a folder that all hosts share, or a place in a bucket.
        options: when to save, what to keep, how to restore.
        config: JSON that describes the run. It is stored, and its changes are named when a step does not fit.
        on_event: told of each restore and, from a background thread, of each commit. See `Event`.
        conventions: for front ends that stand in for another library's manager.

    Raises:
        UsageError: the folder cannot be written, or not all hosts see it.
        StorageError: it failed the trial save.
    """

    def __init__(
        self,
        directory: PathLike,
        options: Options | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], None] = lambda event: None,
        conventions: Conventions | None = None,
    ) -> None:
        self.directory = locate(directory)
        self.options = options = options or Options()
        conventions = conventions or Conventions()
        setup = Setup(self.directory, options, conventions, as_json("config", config), on_event)
        self._closed, self._pid = False, os.getpid()
        self.role = (Reader if options.enable_checkpointing else Disabled)(setup, Loop())
        """Does the work. Front ends ask it for more than this class shows."""
        self._may_write = options.enable_checkpointing and not options.read_only
        if not self._may_write:
            self._warn_if_absent()
        elif not conventions.may_only_read:
            self.role = Writer(self.role)

    def as_trainer(self) -> Reader:
        """For a stand-in, which is a reader until the program shows that it saves."""
        self._require_open()
        if self._may_write and not isinstance(self.role, Writer):
            catches = self.options.enable_autocheckpoint  # so that no signal is lost between the two
            with preemption.listening() if catches else contextlib.nullcontext():
                if other := _late_writers.get(self.directory):
                    other.close("set up again, by another of its managers")
                    self.role.ticket = self.role.ticket and max(self.role.ticket, other.role.ticket or "")
                self.role = Writer(self.role)
            _late_writers[self.directory] = self
        return self.role

    def _as_writer(self) -> Writer:
        if not isinstance(role := self.as_trainer(), Writer):
            raise UsageError("This manager is read-only, or its checkpointing is off.")
        return role

    def _warn_if_absent(self) -> None:
        with contextlib.suppress(OSError):  # the first real read reports that
            looks = self.options.enable_checkpointing and jax.process_index() == 0
            if looks and not (self.directory.entries() or self.directory.exists()):
                logger.warning(
                    "%s does not exist. It has no steps, unless a trainer is about to create it.",
                    self.directory,
                )

    # Saving

    def save(
        self,
        step: int,
        state: Any,
        data_iterator: Any = None,
        metrics: Mapping[str, Any] | None = None,
        metadata: Any = None,
        force: bool = False,
        *,
        items: Mapping[str, Any] | None = None,
    ) -> bool:
        """Saves the values as they are at this moment, if a save is due or forced.

            manager.save(step, state, batches, metrics={"loss": loss}, items={"ema": ema, "notes": notes})

        Args:
            step: above all steps that are saved. The one that was just saved or restored is skipped.
            state: a tree of arrays, numbers and strings; or None, if there are `items`.
            data_iterator: anything with `get_state` and `set_state`, or `state_dict` and `load_state_dict`;
                or a dict or list of such.
            metrics: JSON, by which `checkpoint_keep_best` ranks steps.
            metadata: process 0's JSON, which comes back as `Restored.metadata`.
            force: save even if no save is due.
            items: more to commit with the step, by name: trees, arrays, JSON, iterators, paths or `Files`.

        Returns:
            Whether a save to `directory` was started. One to the local tier does not count.

        Raises:
            UsageError: something cannot be stored, or `step` is not the newest. Nothing was written.
            SupersededError: a newer launch has taken the folder over.
            CheckpointError: the previous save has failed, with its own cause.
            SystemExit: the step after SIGTERM is saved, and the loop never asks `reached_preemption`.
        """
        contents = Contents(_step_number(step), named(state, data_iterator, items), metrics, metadata)
        return self.as_trainer().save(contents, force)

    def save_last(self, step: int, state: Any, data_iterator: Any = None, **extras: Any) -> bool:
        """`save` for the run's last step: forced if `save_checkpoint_on_completion` is set."""
        return self.save(
            step, state, data_iterator, force=self.options.save_checkpoint_on_completion, **extras
        )

    def should_save(self, step: int) -> bool:
        """Whether `save(step, ...)` would write to either tier; for a state that is costly to prepare."""
        return self.as_trainer().should_save(_step_number(step))

    def reached_preemption(self, step: float) -> bool:
        """Whether all should stop after `step`, for SIGTERM or `maxtext-ckpt stop`; `save(step)` then saves.

        All get True at the same step. Long work between steps can ask too, with a fraction: 7.5.
        """
        return self.role.reached_preemption(step)

    @property
    def stop_requested(self) -> bool:
        """Whether `reached_preemption` holds because of `maxtext-ckpt stop`, so that no restart is wanted."""
        return self.role.stop_requested

    @property
    def is_saving(self) -> bool:
        """Whether this process is still at work on a save to `directory`."""
        return not self.current_save.done()

    @property
    def current_save(self) -> Future[None]:
        """Ends when the running save to `directory` has, with its error. Any thread may wait for it."""
        return self.role.current_save

    def wait_until_finished(self) -> None:
        """Waits for running saves, and for the deletions that they have caused.

        Raises:
            CheckpointError: a save has failed, with its own cause.
        """
        if os.getpid() == self._pid:
            self.role.wait()

    # Restoring

    def restore(
        self,
        template: Any = None,
        data_iterator: Any = None,
        step: int | None = None,
        *,
        items: Mapping[str, Any] | Iterable[str] | Callable[[Checkpoint], Mapping[str, Any]] | None = None,
        partial: bool = False,
        surgery: Surgery | None = None,
        adapt: Adapter | None = None,
    ) -> Restored | None:
        """Restores the newest good step, or exactly `step`.

            restored = manager.restore(abstract_state, batches, items={"ema": abstract_ema, "notes": None})

        Args:
            template: a tree of arrays or `jax.ShapeDtypeStruct`s, which must match the stored state in all
                but its placement. With neither this nor `items`, everything comes back as it was saved.
            data_iterator: is set to the stored position.
            step: the step to restore. If it is damaged, no other is tried. If the program trains on from it
                and saves, the later steps are set aside.
            items: the named items to read, each with its template or None. With no `template`, only these
                are.
            partial: whether stored leaves that a template lacks may be left unread.
            surgery: how else templates may differ; see `Surgery`.
            adapt: bridges another layout of the state; see `Adaptation`.

        Returns:
            None only if nothing was ever saved.

        Raises:
            MismatchError: the step does not fit. A job that is running in the folder goes on.
            DamageError: no step is good, or `step` is not.
            UsageError: there is no such step, or the folder holds what only looks like a checkpoint.
            StorageError: the storage has failed, which says nothing about the step.
        """
        self._require_open()
        named = (
            items if items is None or callable(items) or isinstance(items, Mapping) else dict.fromkeys(items)
        )
        request = Request(
            template,
            by_item(data_iterator),
            {} if named is None and template is not None else named,
            partial,
            surgery or Surgery(),
            adapt,
            self.role.setup.config,
            wants_state=template is not None or items is None,
            needs_whole_step=step is None and not self.options.read_only,
        )
        return self.role.restore(request, None if step is None else _step_number(step), self.options)

    # The run's steps

    @property
    def run_id(self) -> str:
        """The same for all launches of a run. It is empty until this one has taken the folder over."""
        return self.role.run_id

    @property
    def launch_id(self) -> str:
        """This launch's, as in `maxtext-ckpt report --json`. It is empty if the manager does not write."""
        return self.role.launch_id

    def all_steps(self) -> list[int]:
        """The committed steps in `directory`, oldest first. A running save is not among them."""
        return sorted(self.role.steps())

    def latest_step(self) -> int | None:
        """The last of `all_steps`, or None."""
        return max(self.all_steps(), default=None)

    def best_step(self) -> int | None:
        """The step with the best `checkpoint_best_metric`, or None if no step has a finite one."""
        scores = {
            step: retention.score(x.metrics, self.options.checkpoint_best_metric)
            for step, x in self.infos().items()
        }
        return next(iter(retention.best_first(scores, self.options)), None)

    def infos(self) -> dict[int, StepInfo]:
        """The `time` and `metrics` of each of `all_steps`."""
        return {number: step.info for number, step in sorted(self.role.steps().items())}

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds to a step's metrics, once its save has finished: for an evaluation that takes a while.

            manager.add_metrics(step, {"accuracy": evaluate(state)})

        Until a step has the metric that `checkpoint_keep_best` ranks by, it is kept. A read-only manager may
        call this too, beside a running job, which takes the score in at its next save.

        Raises:
            UsageError: there is no such step.
        """
        self._require_open()
        self.role.add_metrics(step, as_json("metrics", metrics))

    def batch_of(self, step: int) -> int:
        """Which batch a step trains on: its own number, plus the batches that `rewind` has skipped."""
        return self.role.history.skips.batch_of(step)

    def hold(self, *steps: int) -> None:
        """Pins steps because trouble followed them, so that the steps after it cannot push them out.

        Only the four newest of such pins stay.

        Raises:
            UsageError: there is no such step.
        """
        if steps:
            self._as_writer().hold(steps)

    def note(self, alarm: str) -> None:
        """Adds a line to this launch's record, which `maxtext-ckpt report` shows. Process 0's lines count."""
        self.role.loop.ledger.alarm(alarm)

    def delete(self, step: int) -> None:
        """Deletes a step. One that this package did not write is only moved to `set_aside`.

        Raises:
            UsageError: there is no such step, or it is pinned.
        """
        self._as_writer().delete(step)

    def set_aside(self, step: int) -> str:
        """Moves a damaged step out of the run's sight, as a restore of the newest step does by itself.

        Returns:
            Where it is now.

        Raises:
            UsageError: there is no such step.
        """
        return self._as_writer().set_aside(step)

    def rewind(
        self, step: int, skip: int | None = None, *, skip_after: int | None = None, cause: str = ""
    ) -> None:
        """`checkpointing.rewind`, from inside the job. Call `restore` next.

        Args:
            step, skip, skip_after: as there.
            cause: for `maxtext-ckpt report`, which shows what follows as another launch.

        Raises:
            UsageError: there is no such step, or it has no data to skip.
            DamageError: it is the run's oldest step, which is therefore read first, and is damaged.
        """
        self._as_writer().rewind(step, skip, skip_after, cause or f"rewound to step {step}")

    # Leaving

    def close(self, cause: str | None = None) -> None:
        """Waits as `wait_until_finished` does, and gives up the folder. Leaving the program does so too.

        Args:
            cause: why the launch ends, for its record, if that is not a preemption, a stop or an error.
        """
        self._leave(cause, None)

    def _leave(self, cause: str | None, error: BaseException | None) -> None:
        role = self.role
        self._closed = not role.setup.conventions.like_orbax
        try:
            if os.getpid() == self._pid:  # a forked child has only a copy, with none of its threads
                role.close(cause, error)
        finally:
            if isinstance(role, Writer) and not self._closed:  # Orbax programs go on using closed managers
                role.loop.ledger = Ledger()
                self.role = Reader(role.setup, role.loop, role.history)
                self.role.ticket = role.ticket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, SystemExit):
            failure.note_exit(error)
        cause = f"failed: {explain(error)}" if error and failure.is_failure(error) else None
        if not isinstance(error, Exception):
            self.close(cause)
            return
        try:
            self._leave(cause, error)
        except CheckpointError as second:
            logger.error("%s", second)

    def _require_open(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "This manager belongs to the process that created it, and not to a forked child."
            )
        if self._closed:
            raise UsageError("This manager is closed.")


def _step_number(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise UsageError(f"A step is a whole number, 0 or more, not {step!r}.")
