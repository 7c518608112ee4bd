"""Saves by the clock and on a signal. Every process gets the same answer, and none waits for another."""

import contextlib
import time
from collections.abc import Callable

from ...runtime import preemption
from ...runtime.agreement import Channel
from ...runtime.log import logger
from ...runtime.step_call import Moment, StepCall
from ..options import Options


class Schedule:
    """One process's clock or signal becomes an agreed step through a `StepCall`."""

    def __init__(self, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._last_save = clock, clock()
        continuous = options.enable_continuous_checkpointing
        self._period = 0 if continuous else options.checkpoint_period_seconds or 0
        self._resources = contextlib.ExitStack()
        self._timer = self._stop = None
        self._returns, self._last_step = 0, -1
        self._timed: Moment | None = None
        self._stopped_at: Moment | None = None
        self._program_asks = False
        self._by_clock, self._is_owed = continuous or self._period > 0, False
        if self._by_clock or options.checkpoint_put_off_when_busy:
            channel = Channel(options.checkpoint_timeout_seconds)
            self._timer, self._keeps_time = StepCall(channel), channel.is_leader
            self._resources.callback(self._timer.close)
        if options.enable_autocheckpoint:
            self._stop = StepCall(Channel(options.checkpoint_timeout_seconds))
            self._resources.callback(self._stop.close)
            self._resources.enter_context(preemption.listening(self._stop.request))

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at is not None

    def is_due(self, step: int, saving: bool) -> bool:
        """`saving` says whether the previous save is still running."""
        moment = (self._returns, step)
        if self._timer and moment != self._timed:
            is_time = self._by_clock and self._clock() - self._last_save >= self._period
            if (is_time or self._is_owed) and not saving and self._keeps_time:
                self._timer.request()
            if self._timer.reached(moment):
                self._timed = moment
                self._timer.rearm()
        return self._is_signalled(moment) or moment == self._timed

    def advance_to(self, step: int) -> None:
        """For each call of `save`."""
        if step < self._last_step:
            self.go_back()
        self._last_step = step
        if (
            self._stop
            and self._stopped_at
            and not self._program_asks
            and (self._returns, step) > self._stopped_at
        ):
            logger.warning(
                "The step after SIGTERM was saved, but this program does not ask reached_preemption(), so it "
                "goes on."
            )
            self._stopped_at = None
            preemption.forget_signal()
            self._stop.rearm()

    def go_back(self) -> None:
        """The steps that follow come after all so far, whatever their numbers."""
        self._returns, self._last_step = self._returns + 1, -1

    def saved(self) -> None:
        self._last_save, self._is_owed = self._clock(), False

    def put_off(self) -> None:
        """Makes a save due once the running one has ended."""
        self._is_owed = True

    def reached_preemption(self, step: float) -> bool:
        self._program_asks = True
        return self._is_signalled((self._returns, step))

    def _is_signalled(self, moment: Moment) -> bool:
        if self._stop is None:
            return False
        if preemption.signalled():
            self._stop.request()
        if reached := self._stop.reached(moment):
            self._stopped_at = self._stopped_at or moment
        return reached

    def close(self) -> None:
        self._resources.close()
