"""One tier's saves: one at a time, in the background, each followed by its event."""

import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from ...runtime.concurrency import clock, threads
from ...runtime.jax_settings import carrying_settings
from ...runtime.job import launcher
from ...runtime.job.agreement import Channel
from ...runtime.log import format_bytes, logger
from .. import monitoring
from ..options import Options
from ..saving.draft import Draft
from ..tiers import Tier

_this_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Event:
    """What `on_event` is told: a save was committed, or a restore succeeded.

        CheckpointManager(folder, on_event=lambda event: print(event.kind, event.step, event.seconds))

    Attributes:
        kind: "save", "local_save" or "restore".
        step: the step's number.
        nbytes: the size of its arrays, over all processes.
        pause_seconds: how long the training loop stood still, waiting for the previous save included.
        seconds: from the call until the step counted, or was restored.
    """

    kind: Literal["save", "local_save", "restore"]
    step: int
    nbytes: int
    pause_seconds: float
    seconds: float


def finished() -> Future[None]:
    done = Future[None]()
    done.set_result(None)
    return done


class Lane:
    """It has a channel of its own, so that a slow save to one tier never delays the other."""

    def __init__(self, tier: Tier, options: Options, on_event: Callable[[Event], None]) -> None:
        self.tier, self._options, self._on_event = tier, options, on_event
        self._channel = Channel(options.checkpoint_timeout_seconds)
        self.step: int | None = None
        """Of the save that has not been finished yet."""
        self._saved: Future[None] | None = None
        self._reported: Future[None] | None = None
        self._is_awaited = False
        self.waited = 0.0
        """For how many seconds the program has waited for its saves, in all."""
        self._told: set[threading.Thread] = set()
        """The threads that have learnt how the last save ended."""

    @property
    def running(self) -> Future[None]:
        """The last save that was started."""
        return self._saved or finished()

    def start(self, draft: Draft, called: float) -> None:
        """Ends the pause of a save that was called for at that `time.perf_counter()`."""
        self.step, self._saved, pause = draft.manifest.step, Future(), Future[float]()
        self._told = set()
        self._is_awaited = not self._options.async_checkpointing
        name = f"saving step {self.step}"
        self._reported = threads.start_service(
            name, carrying_settings(self._save), draft, called, pause, self._saved
        )
        try:
            draft.start_self_saving(self.tier.staging(self.step))
        finally:
            seconds, in_background = time.perf_counter() - called, self._options.async_checkpointing
            pause.set_result(seconds)
        if self.tier.event == "save":
            monitoring.save_began(self.tier.location, in_background, time.time() - seconds, seconds)

    def _save(self, draft: Draft, called: float, pause: Future[float], saved: Future[None]) -> None:
        event = None
        try:
            if self.tier.write(self._channel, draft):
                event = self._log(draft, pause.result(), time.perf_counter() - called)
                self.tier.tidy(self._channel)
        except BaseException as error:
            if not draft.begun.done():  # or an item that saves itself would wait for its folder for ever
                draft.begun.set_exception(error)
            if not self._is_awaited:  # or a program that never calls again would never hear of it
                logger.warning(
                    "Saving step %d has failed, which the next call will raise: %s",
                    draft.manifest.step,
                    error,
                )
            saved.set_exception(error)
        else:
            saved.set_result(None)
        if event:
            self._report(event)

    def _log(self, draft: Draft, pause: float, seconds: float) -> Event:
        step, nbytes = draft.manifest.step, sum(leaf.nbytes for leaf in draft.manifest.leaves)
        event = Event(
            self.tier.event, step, nbytes, pause if self._options.async_checkpointing else seconds, seconds
        )
        where = "locally" if event.kind == "local_save" else f"to {self.tier.location}"
        sizes = f"{format_bytes(nbytes)}, pause {event.pause_seconds:.3f} s, total {seconds:.2f} s"
        launcher.note_saved(str(self.tier.location), step)
        if event.kind == "save":
            monitoring.saved(self.tier.location, self._options.async_checkpointing, nbytes, seconds)
        logger.info("Saved step %d %s (%s).", step, where, sizes)
        return event

    def _report(self, event: Event) -> None:
        _this_thread.reports = True
        try:
            self._on_event(event)
        except Exception:
            logger.exception("on_event failed.")
        finally:
            _this_thread.reports = False

    def settle(self) -> None:
        """Waits for the save, and leaves its error for `finish`. Any thread may call this."""
        if saved := self._saved:
            concurrent.futures.wait([saved])

    def poll(self) -> None:
        """Raises the error of a save that has failed, without waiting."""
        if (saved := self._saved) and saved.done() and saved.exception():
            self.finish()

    @threads.bounded_wait()
    def finish(self) -> None:
        """Waits for the save and its event, and raises its error, once in each thread."""
        # on_event cannot wait for itself, nor take the loop's error.
        if getattr(_this_thread, "reports", False):
            self.settle()
            return
        saved, reported, told = self._saved, self._reported, self._told
        if not (saved and reported) or threading.current_thread() in told:
            return
        self._is_awaited, started = True, time.perf_counter()
        error, timeout = saved.exception(), self._options.checkpoint_timeout_seconds
        if self.tier.event == "save" and self._options.async_checkpointing:
            self.waited += (seconds := time.perf_counter() - started)
            monitoring.waited_for_save(seconds)
        told.add(threading.current_thread())
        if self._saved is saved:
            self.step = None
        if not clock.finishes(reported, timeout):
            logger.warning("on_event has not returned for %g s, and is no longer waited for.", timeout)
        if error:
            raise error
