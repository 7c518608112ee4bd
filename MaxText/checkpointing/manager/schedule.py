"""Saves by the clock, on a signal and on request. All processes get the same answer, and none waits."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future

from ...runtime.errors import CheckpointError
from ...runtime.job import preemption
from ...runtime.job.agreement import Channel
from ...runtime.job.step_call import Moment, StepCall
from ...runtime.log import logger
from ..options import Options
from ..run import Kind, Mailbox, Note


class _Call:
    """A `StepCall`, with the moment that it has chosen and, on process 0, the notes that asked for it."""

    def __init__(self, options: Options) -> None:
        channel = Channel(options.checkpoint_timeout_seconds)
        self._call, self.is_leader = StepCall(channel), channel.is_leader
        self.request, self.close = self._call.request, self._call.close
        self.reached_at: Moment | None = None
        self.notes: queue.SimpleQueue[Note] = queue.SimpleQueue()

    def reached(self, moment: Moment) -> bool:
        if reached := self._call.reached(moment):
            self.reached_at = self.reached_at or moment
        return reached

    def rearm(self) -> None:
        self.reached_at = None
        self._call.rearm()

    def take_notes(self) -> list[Note]:
        return [self.notes.get() for _ in range(self.notes.qsize())]


class Schedule:
    """What happens on one process becomes an agreed step through one of three calls.

    `_save` is for the clock, SIGUSR1 and `save-now`, and stays due until a step is saved. `_preempt` is for
    SIGTERM and `_stop` for `stop`; they are apart so that all processes also agree on the reason.
    """

    def __init__(self, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._last_save = clock, clock()
        continuous = options.enable_continuous_checkpointing
        self._period = 0 if continuous else options.checkpoint_period_seconds or 0
        self._by_clock, self._is_owed = continuous or self._period > 0, False
        self._returns, self._last_step = 0, -1
        self._program_asks = False
        self._mailbox: Mailbox | None = None
        self._unanswered: list[Note] = []
        self._last_saved: Moment | None = None
        """When the step was saved after which the job is to end."""
        self._resources = contextlib.ExitStack()
        self._save, self._stop = self._call(options), self._call(options)
        self._preempt = self._call(options) if options.enable_autocheckpoint else None
        if self._preempt:
            self._resources.enter_context(preemption.listening(self._preempt.request))

    def _call(self, options: Options) -> _Call:
        return self._resources.enter_context(contextlib.closing(_Call(options)))

    def obey(self, mailbox: Mailbox | None) -> None:
        """Takes the notes of `save-now` and `stop`. Only process 0 has a mailbox."""
        self._mailbox = mailbox
        if mailbox:
            mailbox.listen(self._on_note)

    def _on_note(self, note: Note) -> None:
        calls: dict[Kind, _Call] = {"save": self._save, "stop": self._stop}
        logger.info("Asked through the run's folder to %s at the next step.", note.kind)
        calls[note.kind].notes.put(note)
        with contextlib.suppress(CheckpointError):  # the training loop meets the same error
            calls[note.kind].request()

    @property
    def is_stopping(self) -> bool:
        """After SIGTERM, when time is short."""
        return bool(self._preempt and self._preempt.reached_at)

    @property
    def is_told_to_stop(self) -> bool:
        return self._stop.reached_at is not None

    def is_due(self, step: int, saving: bool) -> bool:
        """`saving` says whether the previous save is still running."""
        moment = (self._returns, step)
        is_time = self._by_clock and self._clock() - self._last_save >= self._period
        if (is_time or self._is_owed) and not saving and self._save.is_leader:
            self._save.request()
        if preemption.take_call_to_save():
            logger.warning("Received SIGUSR1; saving at the next step.")
            self._save.request()
        return self._save.reached(moment) | self._is_last(moment)

    def advance_to(self, step: int) -> None:
        """For each call of `save`."""
        if step < self._last_step:
            self.go_back()
        self._last_step = step

    @property
    def is_overstaying(self) -> bool:
        """Whether a loop that never asks `reached_preemption` has gone on after its last step."""
        moment = (self._returns, self._last_step)
        return not self._program_asks and self._last_saved is not None and moment > self._last_saved

    @property
    def has_saved_last(self) -> bool:
        return self._last_saved is not None

    def go_back(self) -> None:
        """The steps that follow come after all so far, whatever their numbers."""
        self._returns, self._last_step = self._returns + 1, -1

    def saved(self) -> None:
        """Before the snapshot of a durable save, which serves the notes that have called for it."""
        self._last_save, self._is_owed = self._clock(), False
        if self._save.reached_at:
            self._save.rearm()  # first, so that a note which comes meanwhile is served now or calls again
            self._unanswered += self._save.take_notes()
        if self.is_stopping or self.is_told_to_stop:
            self._last_saved = self._last_saved or (self._returns, self._last_step)
        if self._stop.reached_at:
            self._unanswered += self._stop.take_notes()

    def answer(self, step: int, save: Future[None]) -> None:
        """After that snapshot."""
        notes, self._unanswered = self._unanswered, []
        for note in notes:
            assert self._mailbox
            self._mailbox.answer(note, step, save)

    def put_off(self) -> None:
        """Makes a save due once the running one has ended."""
        self._is_owed = True

    def reached_preemption(self, step: float) -> bool:
        self._program_asks = True
        return self._is_last((self._returns, step))

    def _is_last(self, moment: Moment) -> bool:
        """Each call is asked about every moment, since it votes with the last one."""
        if self._preempt and preemption.signalled():
            self._preempt.request()
        return any([call.reached(moment) for call in (self._preempt, self._stop) if call])  # noqa: C419

    def close(self) -> None:
        self._resources.close()
