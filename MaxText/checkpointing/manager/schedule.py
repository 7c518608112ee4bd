"""When to save. Every process gets the same answer, and a step that saves nothing waits for nobody."""

import contextlib
import time
from collections.abc import Callable

import jax

from ...runtime import preemption
from ...runtime.step_call import StepCall
from ..options import Options


class Schedule:
    """Periods in steps need no agreement. One process's clock or signal goes through a `StepCall`."""

    def __init__(self, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        self._options, self._clock = options, clock
        self._last_save = clock()
        continuous = options.enable_continuous_checkpointing
        self._period = 0 if continuous else options.checkpoint_period_seconds or 0
        self._resources = contextlib.ExitStack()
        self._timer = self._stop = None
        self._timed_step: int | None = None
        if continuous or self._period:
            self._timer = StepCall(options.checkpoint_timeout_seconds)
            self._resources.callback(self._timer.close)
        if options.enable_autocheckpoint:
            self._stop = StepCall(options.checkpoint_timeout_seconds)
            self._resources.callback(self._stop.close)
            self._resources.enter_context(preemption.listening(self._stop.request))

    def is_due(self, step: int, saving: bool) -> bool:
        """`saving` says whether the previous save is still running."""
        options = self._options
        if self._timer and step != self._timed_step:
            if self._clock() - self._last_save >= self._period and not saving and jax.process_index() == 0:
                self._timer.request()
            if self._timer.reached(step):
                self._timed_step = step
                self._timer.rearm()
        timed = step == self._timed_step
        periodic = options.checkpoint_period > 0 and step % options.checkpoint_period == 0
        return self.preempted(step) or timed or (options.save_checkpoint_on_start if step == 0 else periodic)

    def saved(self) -> None:
        self._last_save = self._clock()

    def preempted(self, step: float) -> bool:
        if self._stop is None:
            return False
        if preemption.signalled():
            self._stop.request()
        return self._stop.reached(step)

    def close(self) -> None:
        self._resources.close()
