"""One process's life around MaxText's loop: a hang or any process's error is printed by all, and ends all."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..checkpointing import Options
from ..checkpointing.orbax import supervision
from ..runtime.errors import CheckpointError
from ..runtime.job import preemption
from ..runtime.job.agreement import Channel
from ..runtime.job.distributed import compile_alike
from ..runtime.job.watchdog import Watchdog

_IDLE_START_SECONDS = 1800


class Job:
    """A launch, as one process sees it.

    Attributes:
        resources: what must be closed however the loop ends.
        watchdog: set by `run`.
    """

    watchdog: Watchdog

    def __init__(self) -> None:
        self.resources = contextlib.ExitStack()
        self._ending = "finishing"

    def run(self, loop: Callable[[], None], options: Options, step_timeout: float | None) -> None:
        """All processes call this, once they have joined the job."""
        compile_alike()
        with contextlib.ExitStack() as signals:
            if options.enable_checkpointing and options.enable_autocheckpoint:
                signals.enter_context(preemption.listening())  # already while the model is being built
            self.watchdog = watch = supervision.present.watch(step_timeout)
            watch.clean_up = self.resources.close
            try:
                farewell = Channel(options.checkpoint_timeout_seconds)
                loop()
                self.resources.close()
                farewell.run(self._ending, lambda _: None)
                watch.dismiss()
            except BaseException as error:
                # MaxText wraps the error of a save, which would lose its exit status.
                wrapped = type(error) is RuntimeError and isinstance(error.__cause__, CheckpointError)
                watch.fail((wrapped and error.__cause__) or error)

    def starting_up(self) -> None:
        """MaxText may wait long for its data, however quick its steps are."""
        self.watchdog.begin("the start-up", seconds=_IDLE_START_SECONDS, start_up=True)

    @contextlib.contextmanager
    def loading_batch(self, config: Any, their_guard: Callable[[Any], Any]) -> Iterator[None]:
        """MaxText takes any error of the data for its end: that process succeeds, and the others hang."""
        try:
            with their_guard(config):
                yield
        except Exception as stop:
            if isinstance(stop.__cause__, StopIteration):
                self._ending = "finishing at the end of this process's training data"
                raise
            raise (stop.__cause__ or stop) from None
