"""`CheckpointManager`: a run's checkpoints, from the first save to the last resume."""

import contextlib
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NoReturn, Self

from ...runtime.errors import EXIT_PREEMPTED, CheckpointError, UsageError, explain
from ...runtime.job import failure
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import PathLike, locate
from ..arrays import tree
from ..arrays.tree import STATE
from ..directory.launches.ledger import Ledger
from ..directory.listing import name_steps
from ..directory.step_info import StepInfo
from ..format.checkpoint import Checkpoint
from ..format.iterator_state import by_item
from ..options import Options
from ..restoring.array_reader import check_mode
from ..restoring.matching import Surgery
from ..restoring.step_reader import Adapter, Request, Restored
from ..restoring.template import with_devices
from ..saving.draft import Contents
from ..saving.items import as_json, named
from ..tiers import retention
from ..tiers.conventions import Conventions
from ..tiers.durable import DurableSteps, DurableTier
from . import at_exit
from .background import Saver
from .lane import Event
from .resume import Resume
from .schedule import Schedule
from .skipping import Skipper

_DELETING_WHEN_PREEMPTED_SECONDS = 0.5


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
        self._config, self._on_event = as_json("config", config), on_event
        conventions = conventions or Conventions()
        self._channel = Channel(options.checkpoint_timeout_seconds)
        check_mode(options, self._channel)
        failure.watch_by_default()
        self._closed, self._pid = False, os.getpid()
        self._durable = DurableSteps(self.directory, conventions)
        self._writer: DurableTier | None = None
        self._saver: Saver | None = None
        self._schedule: Schedule | None = None
        self._ledger, self._skipper = Ledger(), Skipper()
        with contextlib.ExitStack() as resources:
            if options.enable_checkpointing and options.read_only:
                self._warn_if_absent()
            elif options.enable_checkpointing:
                self._schedule = resources.enter_context(contextlib.closing(Schedule(options)))
                self._durable = self._writer = DurableTier(
                    self._channel, self.directory, options, conventions
                )
                resources.callback(self._writer.close)
                resources.push(self._record_end)
                self._schedule.obey(self._writer.mailbox)
                self._ledger = self._writer.ledger or self._ledger
                self._saver = Saver(
                    self._channel, self._writer, options, conventions, self._config, self._report
                )
                hooks: list[tuple[set[Any], Any]] = [
                    (at_exit.closers(), self.close),
                    (failure.unfinished_work, self._saver.settle),
                    (failure.last_words, self._record_failure),
                ]
                for registry, entry in hooks:
                    registry.add(entry)
                    resources.callback(registry.discard, entry)
                resources.callback(self._finish)
            self._resources = resources.pop_all()

    def _report(self, event: Event) -> None:
        if event.kind == "save":
            self._ledger.saved(event.pause_seconds, event.seconds)
        self._on_event(event)

    def _warn_if_absent(self) -> None:
        with contextlib.suppress(OSError):  # the first real read reports that
            if self._channel.is_leader and not self.directory.exists():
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
        self._require_open()
        if self.options.read_only:
            raise UsageError("This manager is read-only.")
        if not (self._saver and self._schedule):
            return False
        step = _step_number(step)
        self._skipper.check(self._durable.skips, step)
        self._schedule.advance_to(step)
        if self._schedule.is_overstaying:
            self._end_the_program()
        self._ledger.reach(step)
        with self._ledger.pausing():
            if due := self._is_due_now(step, force):
                self._schedule.saved()
            contents = Contents(step, named(state, data_iterator, items), metrics, metadata)
            started = self._saver.save(contents, due)
        if due:
            self._schedule.answer(step, self.current_save)
        self._skipper.after_save(self._durable.skips, step, contents.items.values())
        return started

    def _end_the_program(self) -> NoReturn:
        status = 0 if self.stop_requested else EXIT_PREEMPTED
        self.close()
        logger.warning("Stopped after step %s, which is saved. Launch again to continue.", self.latest_step())
        if threading.current_thread() is not threading.main_thread():  # which alone `sys.exit` would end
            os._exit(status)
        sys.exit(status)

    def save_last(self, step: int, state: Any, data_iterator: Any = None, **extras: Any) -> bool:
        """`save` for the run's last step: forced if `save_checkpoint_on_completion` is set."""
        return self.save(
            step, state, data_iterator, force=self.options.save_checkpoint_on_completion, **extras
        )

    def should_save(self, step: int) -> bool:
        """Whether `save(step, ...)` would write to either tier; for a state that is costly to prepare."""
        if self._saver is None:
            return False
        self._ledger.reach(step := _step_number(step))
        return self._is_due(step) or self._saver.is_due_locally(step)

    def _is_called_for(self, step: int) -> bool:
        """By the clock, a signal or a request; or since the data position is about to jump."""
        assert self._schedule
        return self._schedule.is_due(step, self.is_saving) or self._durable.skips.after(step) > 0

    def _is_due(self, step: int) -> bool:
        assert self._writer
        return self._is_called_for(step) or self._writer.is_due(step)

    def _is_due_now(self, step: int, force: bool) -> bool:
        """As `_is_due`, but a save that only the period asks for may be put off. One that is kept may not."""
        assert self._schedule
        assert self._writer
        if self._is_called_for(step) or force:
            return True
        if not self._writer.is_due(step):
            return False
        kept = self.options.checkpoint_keep_period and step % self.options.checkpoint_keep_period == 0
        if kept or not self.options.checkpoint_put_off_when_busy:
            return True
        if not self._channel.lead(f"saving step {step}", lambda _: self.is_saving):
            return True
        if self._channel.is_leader:
            logger.warning("The save of step %d is put off until the previous one has finished.", step)
        self._schedule.put_off()
        return False

    def reached_preemption(self, step: float) -> bool:
        """Whether all should stop after `step`, for SIGTERM or `maxtext-ckpt stop`; `save(step)` then saves.

        All get True at the same step. Long work between steps can ask too, with a fraction: 7.5.
        """
        if not (self._saver and self._schedule):
            return False
        preempted = self._schedule.reached_preemption(step)
        self._saver.poll()
        return preempted

    @property
    def stop_requested(self) -> bool:
        """Whether `reached_preemption` holds because of `maxtext-ckpt stop`, so that no restart is wanted."""
        return self._schedule is not None and self._schedule.is_told_to_stop

    @property
    def is_saving(self) -> bool:
        """Whether this process is still at work on a save to `directory`."""
        return not self.current_save.done()

    @property
    def current_save(self) -> Future[None]:
        """Ends when the running save to `directory` has, with its error. Any thread may wait for it."""
        if self._saver and (running := self._saver.running):
            return running
        none = Future[None]()
        none.set_result(None)
        return none

    def wait_until_finished(self) -> None:
        """Waits for running saves, and for the deletions that they have caused.

        Raises:
            CheckpointError: a save has failed, with its own cause.
        """
        if os.getpid() == self._pid:
            with self._ledger.pausing():
                self._finish()

    def _finish(self) -> None:
        if self._saver and self._writer and self._schedule:
            self._saver.wait()
            brief = self._schedule.is_stopping  # the next launch can delete the rest
            self._writer.wait_for_deletions(_DELETING_WHEN_PREEMPTED_SECONDS if brief else float("inf"))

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
            step: the step to restore. If it is damaged, no other is tried.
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
        if not self.options.enable_checkpointing:
            return None
        started = time.monotonic()
        with self._channel.preparing("restoring"):
            if self._saver:
                self._saver.wait()
            flat = with_devices(tree.flatten({} if template is None else {STATE: template}))
            step = None if step is None else _step_number(step)
        if self._writer and self._saver and self._schedule:
            self._schedule.go_back()
            self._writer.check_space(self._channel, flat.nbytes)
            if self._saver.local:
                self._saver.local.warn_if_fragile(flat)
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
            self._config,
            wants_state=template is not None or items is None,
            needs_whole_step=step is None and not self.options.read_only,
        )
        resume = Resume(self._channel, self._durable, self._saver, self.options, request)
        if restored := resume.newest() if step is None else resume.exactly(step):
            logger.info(
                "Resumed from step %d in %s (%s).",
                restored.step,
                restored.location.parent,
                restored.summary(),
            )
            self._ledger.restored(restored.step, time.monotonic() - started)
            self._on_event(
                Event("restore", restored.step, restored.nbytes, restored.seconds, restored.seconds)
            )
            received = [*request.iterators.values(), *restored.items.values()]
            self._skipper.after_restore(self._durable.skips, restored.step, received)
        return restored

    # The run's steps

    @property
    def run_id(self) -> str:
        """The same for all launches of a run. It is empty until this one has taken the folder over."""
        return self._writer.run_id if self._writer else ""

    @property
    def launch_id(self) -> str:
        """This launch's, as in `maxtext-ckpt report --json`. It is empty if the manager does not write."""
        return self._writer.launch_id if self._writer else ""

    def all_steps(self) -> list[int]:
        """The committed steps in `directory`, oldest first. A running save is not among them."""
        if not self._writer and self.options.enable_checkpointing:
            with _explained():
                self._durable.look()
        return list(self._durable.steps)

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
        self.all_steps()
        with _explained():
            return self._durable.infos()

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds to a step's metrics, once its save has finished: for an evaluation that takes a while.

            manager.add_metrics(step, {"accuracy": evaluate(state)})

        Until a step has the metric that `checkpoint_keep_best` ranks by, it is kept.

        Raises:
            UsageError: there is no such step.
        """
        self._changing(step).add_metrics(self._channel, step, as_json("metrics", metrics))

    def batch_of(self, step: int) -> int:
        """Which batch a step trains on: its own number, plus the batches that `rewind` has skipped."""
        return self._durable.skips.batch_of(step)

    def hold(self, *steps: int) -> None:
        """Pins steps because trouble followed them, so that the steps after it cannot push them out.

        Only the four newest of such pins stay.

        Raises:
            UsageError: there is no such step.
        """
        if writers := [self._changing(step) for step in steps]:
            writers[0].hold(self._channel, steps)

    def note(self, alarm: str) -> None:
        """Adds a line to this launch's record, which `maxtext-ckpt report` shows. Process 0's lines count."""
        self._ledger.alarm(alarm)

    def delete(self, step: int) -> None:
        """Deletes a step. One that this package did not write is only moved to `set_aside`.

        Raises:
            UsageError: there is no such step, or it is pinned.
        """
        self._changing(step).delete(self._channel, step)

    def set_aside(self, step: int) -> str:
        """Moves a damaged step out of the run's sight, as a restore of the newest step does by itself.

        Returns:
            Where it is now.

        Raises:
            UsageError: there is no such step.
        """
        return self._changing(step).set_aside(self._channel, step, "damaged")

    def _changing(self, step: int) -> DurableTier:
        self._require_open()
        if not (self._writer and self._saver):
            raise UsageError("This manager is read-only, or its checkpointing is off.")
        self._saver.relist()
        if step not in self._writer.steps:
            raise UsageError(
                f"There is no step {step} in {self.directory}; it has {name_steps(self._writer.steps)}."
            )
        self._writer.claim(self._channel)
        return self._writer

    # Leaving

    def close(self, cause: str | None = None) -> None:
        """Waits as `wait_until_finished` does, and gives up the folder. Leaving the program does so too.

        Args:
            cause: why the launch ends, for its record, if that is not a preemption, a stop or an error.
        """
        if cause:
            self._ledger.end(cause)
        self._leave(
            CheckpointError("It has closed its manager, so the processes do not make the same calls.")
        )

    def _leave(self, reason: BaseException) -> None:
        was_open, self._closed = not self._closed, True
        if was_open and os.getpid() == self._pid:  # a forked child has only a copy, with none of its threads
            with contextlib.suppress(CheckpointError):
                self._channel.withdraw(reason)  # or the others would wait for this process at their next save
            self._resources.close()

    def _record_end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        stopped = self._schedule and self._schedule.is_stopping
        cause = "stopped on request" if self.stop_requested else "preempted" if stopped else "finished"
        self._ledger.end(f"failed: {explain(error)}" if error else cause)

    def _record_failure(self, message: str) -> None:
        self._ledger.end(f"failed: {message}")
        if self._writer:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, SystemExit):
            failure.note_exit(error)
        if error and failure.is_failure(error):
            self._ledger.end(f"failed: {explain(error)}")
        if not isinstance(error, Exception):
            self.close()
            return
        try:
            self._leave(error)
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


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error) from error
