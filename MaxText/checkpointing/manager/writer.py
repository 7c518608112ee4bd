"""What a manager does with a launch: it saves, changes the run, and obeys signals and requests."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import EXIT_PREEMPTED, CheckpointError, explain
from ...runtime.job import failure, launcher
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..arrays import pinned, tree
from ..format.checkpoint import Checkpoint
from ..options import Options
from ..restoring.array_reader import check_mode
from ..restoring.step_reader import Request, Restored
from ..restoring.template import with_devices
from ..run import History, Launch, SharedRun, Step, goodput, lease, requests, rewinding, status
from ..saving.draft import Contents
from . import at_exit
from .lane import Event
from .reader import Reader
from .resume import Resume
from .saver import Saver
from .schedule import Schedule

_DELETING_WHEN_PREEMPTED_SECONDS = 0.5

_undecided: dict[Location, "Writer"] = {}
"""The last that each run had, if only the end of the program can show whether the run has finished."""


class Writer(Reader):
    """All processes create it, and make the same calls. It goes on from what a reader has done so far."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(setup := reader.setup, reader.loop)
        self._options = options = setup.options
        self._channel = Channel(options.checkpoint_timeout_seconds)
        self._ledger, self._is_open = self.loop.ledger, True
        self._reloaded_at: History | None = None
        self._has_seen_state = False
        check_mode(options, self._channel)
        failure.watch_by_default()
        launcher.note_patience(saving=options.checkpoint_timeout_seconds)
        with contextlib.ExitStack() as resources:
            self._schedule = resources.enter_context(contextlib.closing(Schedule(options)))
            self._run = SharedRun(
                self._channel, setup.location, options, setup.conventions, reader.ticket, self._ledger
            )
            resources.callback(self._run.close)
            _undecided.pop(setup.location, None)
            self.ticket = lease.ticket_after(self._run.ticket)  # for opening again, once it was closed
            resources.push(self._record_end)
            if self.loop.current is not None:
                self._run.claim(self._channel)
            self._schedule.obey(self._run.launch.lease.mailbox if self._run.launch else None)
            self._saver = Saver(self._channel, self._run, setup, self.loop, self._report)
            hooks: list[tuple[set[Any], Any]] = [
                (at_exit.closers(), self.close),
                (failure.unfinished_work, self._saver.settle),
                (failure.listeners, self._record_failure),
            ]
            for registry, entry in hooks:
                registry.add(entry)
                resources.callback(registry.discard, entry)
            resources.callback(pinned.preparation.stop)
            resources.callback(self._finish)
            self._resources = resources.pop_all()

    def _report(self, event: Event) -> None:
        if event.kind == "save":
            self._ledger.saved(event.pause_seconds, event.seconds)
        self.setup.on_event(event)

    # The run's steps

    @property
    def run_id(self) -> str:
        return self._run.run_id

    @property
    def launch_id(self) -> str:
        return self._run.launch_id

    @property
    def history(self) -> History:
        """The launch's, unless this process has reloaded since that last changed."""
        return self._history if self._reloaded_at is self._run.history else self._run.history

    def _see(self, history: History) -> None:
        if self.current_save.done():
            self._saver.forget_plan()
            self._run.sort_steps()
        self._history, self._reloaded_at = history, self._run.history

    def figures(self) -> dict[str, float]:
        launch = self._run.launch
        found = launch and status.of_holder(launch.lease, launch.history.last_saved)
        return found.figures() if found else {}

    def steps(self) -> dict[int, Step]:
        return self._run.history.steps

    def newest_local(self) -> Checkpoint | None:
        """A whole local step that is newer than all in the run's folder."""
        look, local = functools.partial(self._run.look, self._channel), self._saver.local
        return Resume(self._channel, self._run.location, look, Request(), self._options, local).newest_local()

    def steps_ahead(self) -> dict[int, Step]:
        return self._saver.steps_ahead() or self.history.steps

    # Saving

    def save(self, contents: Contents, force: bool) -> bool:
        step, skips = contents.step, self._run.history.skips
        self._schedule.advance_to(step)
        if self._schedule.is_overstaying:
            self.end_the_program()
        self.loop.reach(step)
        self.loop.skipper.check(skips, step)
        with self._ledger.pausing():
            if due := self._is_due_now(step, force):
                self._schedule.saved()
            started = self._saver.save(contents, due)
        if not (self._has_seen_state or started):
            self._prepare(contents.items)
        self._has_seen_state = True
        if due:
            self._schedule.answer(step, self.current_save)
        self.loop.skipper.after_save(skips, step, contents.items.values())
        return started

    def _prepare(self, state: Any) -> None:
        if not self._options.checkpoint_device_snapshot:  # which pins its memory after the pause
            pinned.preparation.start(state)

    def end_the_program(self) -> NoReturn:
        code = 0 if self.stop_requested else EXIT_PREEMPTED
        self.close()
        logger.warning(
            "Stopped after step %s, which is saved. Launch again to continue.", self.history.newest
        )
        if threading.current_thread() is not threading.main_thread():  # which alone `sys.exit` would end
            os._exit(code)
        sys.exit(code)

    def should_save(self, step: int) -> bool:
        self.loop.reach(step)
        return self._is_called_for(step) or self._run.is_due(step) or self._saver.is_due_locally(step)

    def _is_called_for(self, step: int) -> bool:
        """By the clock, a signal or a request; to make up for a save; or since the data is about to jump."""
        is_due = self._schedule.is_due(step, not self.current_save.done())
        return is_due or self._saver.missed is not None or self._run.history.skips.after(step) > 0

    def _is_due_now(self, step: int, force: bool) -> bool:
        """A save that only the period asks for may be put off, unless it is one that is kept."""
        if self._is_called_for(step) or force:
            return True
        if not self._run.is_due(step):
            return False
        kept = self._options.checkpoint_keep_period and step % self._options.checkpoint_keep_period == 0
        if kept or not self._options.checkpoint_put_off_when_busy:
            return True
        if self._channel.lead(f"saving step {step}", lambda _: self.current_save.done()):
            return True
        if self._channel.is_leader:
            logger.warning("The save of step %d is put off until the previous one has finished.", step)
        self._schedule.put_off()
        return False

    def reached_preemption(self, step: float) -> bool:
        preempted = self._schedule.reached_preemption(step)
        self._saver.poll()
        return preempted

    @property
    def stop_requested(self) -> bool:
        return self._schedule.is_told_to_stop

    @property
    def current_save(self) -> Future[None]:
        return self._saver.running

    @property
    def has_saved_last(self) -> bool:
        """Whether the save has begun after which the job is to end."""
        return self._schedule.has_saved_last

    @property
    def waited(self) -> float:
        return self._saver.waited

    def wait(self) -> None:
        with self._ledger.pausing():
            self._finish()

    def _finish(self) -> None:
        self._saver.wait()
        brief = self._schedule.is_stopping  # the next launch can delete the rest
        self._run.wait_for_deletions(_DELETING_WHEN_PREEMPTED_SECONDS if brief else float("inf"))

    # Restoring

    def _restore(
        self, request: Request, step: int | None, options: Options
    ) -> tuple[Restored | None, Resume]:
        """The folder is claimed only once a step has been read, so a launch that does not fit stops none."""
        channel, run, local = self._channel, self._run, self._saver.local
        with channel.preparing("restoring"):
            self._saver.wait()
            flat = with_devices(
                tree.flatten({} if request.template is None else {tree.STATE: request.template})
            )
        self._schedule.go_back()
        run.check_space(channel, flat.nbytes)
        if local:
            local.warn_if_fragile(flat)
        resume = Resume(channel, run.location, functools.partial(run.look, channel), request, options, local)
        restored = resume.newest() if step is None else resume.exactly(step)
        if not run.run_id:
            run.claim(channel)
            if step is None and resume.best_offer(run.history) != resume.chosen:  # the older job has gone on
                restored = None  # which frees its memory
                restored = resume.newest()
        # Only now that an older step has proved good, so that no restart finds none.
        for damaged in resume.damaged:
            where, move = "", functools.partial(_set_aside, damaged)
            if damaged in run.history.steps:
                where = ", which was set aside as " + run.change(channel, f"moving step {damaged}", move)
            resume.warn(
                f"Falling back to step {restored and restored.step} from the damaged step {damaged}{where}."
            )
        if restored and resume.chosen and (step is None or resume.chosen.key):
            self._saver.resumed(resume.chosen, restored.manifest)
        self._prepare(restored.state if restored else flat.values)
        return restored, resume

    # Changing the run

    def _change(self, phase: str, steps: Collection[int], action: Callable[[Launch, Progress], Any]) -> Any:
        self._saver.relist(phase)
        for step in steps:
            self._folder(self._run.history, step)
        self._run.claim(self._channel)
        return self._run.change(self._channel, phase, action)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        def add(progress: Progress) -> None:
            requests.score(self._folder(self._run.history, step), metrics)

        self._saver.relist(phase := f"adding metrics to step {step}")
        self._channel.lead(phase, add)
        self._run.look(self._channel)

    def hold(self, steps: Collection[int]) -> None:
        self._change("holding steps", steps, lambda launch, _: launch.hold(steps))

    def delete(self, step: int) -> None:
        self._change(f"deleting step {step}", [step], lambda launch, progress: launch.delete(step, progress))

    def set_aside(self, step: int) -> str:
        return self._change(f"setting step {step} aside", [step], functools.partial(_set_aside, step))

    def rewind(self, step: int, skip: int | None, skip_after: int | None, cause: str) -> None:
        def go_back(launch: Launch, progress: Progress) -> None:
            target = rewinding.require_step(launch.run, step, skip, skip_after)
            if step == min(launch.history.steps):  # the restore that follows has no other to fall back to
                rewinding.require_good(target, step, progress)
            rewinding.go_back(launch, step, skip, skip_after, progress)

        self._change(f"rewinding to step {step}", [step], go_back)
        self._ledger.begin_anew(cause)

    # Leaving

    def on_closing(self, callback: Callable[[], None]) -> None:
        self._resources.callback(callback)

    def close(self, cause: str | None = None, error: BaseException | None = None) -> None:
        self._ledger.blame(error)
        if cause:
            self._ledger.end(cause)
        was_open, self._is_open = self._is_open, False
        if was_open:
            reason = error or CheckpointError(
                "It has closed its manager, so the processes do not make the same calls."
            )
            with contextlib.suppress(CheckpointError):
                self._channel.withdraw(reason)  # or the others would wait for this process at their next save
            self._resources.close()

    def _record_end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        stopped = self._schedule.is_stopping
        cause = "stopped on request" if self.stop_requested else "preempted" if stopped else "finished"
        if cause == "finished" and not (error or self._ledger.cause):
            if (passing := sys.exception()) and failure.is_failure(passing):  # as in a `finally` block
                error = passing
            elif launcher.is_present() and self._ledger.has_seen_one_step:  # a manager for each save
                cause = goodput.BETWEEN_SAVES
            if cause != "finished" or (error and not isinstance(error, SystemExit)):
                _undecided[self._run.location] = self
                at_exit.closers().add(_decide)
        self._ledger.blame(error)
        self._ledger.end(f"failed: {explain(error)}" if error else cause)

    def record_end_of_program(self, uncaught: str | None) -> None:
        if self._run.launch and self._run.location.exists():
            self._ledger.cause = None
            self._ledger.end(uncaught or "finished")
            self._run.close()

    def _record_failure(self, error: CheckpointError) -> None:
        self._ledger.blame(error)
        self._ledger.end(f"failed: {error}")
        self._run.close()


def _decide(uncaught: str | None) -> None:
    while _undecided:
        _undecided.popitem()[1].record_end_of_program(uncaught)


def _set_aside(step: int, launch: Launch, progress: Progress) -> str:
    return str(launch.set_aside(step, "damaged", progress))
