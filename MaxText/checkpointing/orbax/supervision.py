"""What the launcher adds to a program that it runs. The program's calls of its managers are its pulse."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.job import launcher
from ...runtime.job.watchdog import Watchdog
from ..manager import CheckpointManager, Writer
from ..options import Options

_A_LONG_REST_SECONDS = 10.0**7


class Unsupervised:
    """Without a launcher."""

    flags: Mapping[str, Any] = {}

    def default_flags(self, timeout: float) -> Options:
        """For a program that has given none. As in Orbax, no signal is caught."""
        return Options(enable_autocheckpoint=False, checkpoint_timeout_seconds=timeout)

    def applied_to(self, flags: Options) -> Options:
        """For a program that has given its own."""
        return flags

    def watch(self, step_timeout: float | None) -> Watchdog:
        """For a trainer that is watched from its start, with a launcher or without."""
        return begin({}, step_timeout, lambda: None).watch(step_timeout)

    def running(self) -> None:
        """The program has restored, or begun to train."""

    def pulse(self, manager: CheckpointManager, step: int) -> None:
        """It asks about saving."""

    def saving_at_a_path(self) -> None:
        pass

    def saved(self, manager: CheckpointManager, step: int, program_asks: bool) -> None:
        """A save has begun. `program_asks` says whether it looks at `reached_preemption` itself."""

    def fell_back(self, manager: CheckpointManager, step: int) -> None:
        """Its restore has failed, and that of the next launch will get an older step."""


class Supervision(Unsupervised):
    def __init__(
        self, flags: Mapping[str, Any], step_timeout: float | None, on_running: Callable[[], None]
    ) -> None:
        self.flags, self._step_timeout, self._on_running = flags, step_timeout, on_running
        self.watchdog: Watchdog | None = None
        self.has_fallen_back = self._is_running = self._has_had_writers = self._was_preempted = False
        self._writers: list[Writer] = []
        self._last_step: dict[Writer, int] = {}
        """Of those that have saved for SIGTERM or `stop`."""

    def default_flags(self, timeout: float) -> Options:
        return Options(checkpoint_timeout_seconds=timeout)

    def applied_to(self, flags: Options) -> Options:
        return dataclasses.replace(flags, **{"enable_autocheckpoint": True, **self.flags})

    def watch(self, step_timeout: float | None) -> Watchdog:
        """All processes first come here together."""
        if not self.watchdog:
            self.watchdog = Watchdog(step_timeout if self._step_timeout is None else self._step_timeout)
        return self.watchdog

    def running(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._on_running()

    def _watchdog(self) -> Watchdog:
        self.running()
        return self.watch(None)

    def pulse(self, manager: CheckpointManager, step: int) -> None:
        if manager.options.read_only or not manager.options.enable_checkpointing:
            return
        # Before a writer, which would bring its own watch.
        self._watchdog().pulse(f"the work after step {step}")
        if isinstance(writer := manager.as_trainer(), Writer):
            if writer not in self._writers:
                self._writers.append(writer)
                writer.on_closing(lambda: self._closed(writer))
            if step > self._last_step.get(writer, step):
                writer.end_the_program()

    def saving_at_a_path(self) -> None:
        watchdog = self._watchdog()
        if self._writers or not self._has_had_writers:
            watchdog.pulse("the work after a save")

    def saved(self, manager: CheckpointManager, step: int, program_asks: bool) -> None:
        if isinstance(writer := manager.role, Writer) and writer.has_saved_last:
            self._last_step.setdefault(writer, step)
            self._was_preempted = not writer.stop_requested
            if not program_asks and all(each in self._last_step for each in self._writers):
                writer.end_the_program()

    def _closed(self, writer: Writer) -> None:
        """What follows the training may take as long as it likes."""
        self._writers.remove(writer)
        self._has_had_writers = True
        if self.watchdog and not self._writers:
            self.watchdog.begin("the work after the training", seconds=_A_LONG_REST_SECONDS, start_up=True)

    def fell_back(self, manager: CheckpointManager, step: int) -> None:
        self.has_fallen_back = True
        launcher.note_saved(f"the damaged step {step} of {manager.directory}", step)

    def end(self) -> bool:
        """The program has ended. Returns whether a preemption has cut it short."""
        if self.watchdog:
            self.watchdog.dismiss()
        return self._was_preempted


present: Unsupervised = Unsupervised()


def begin(
    flags: Mapping[str, Any], step_timeout: float | None, on_running: Callable[[], None]
) -> Supervision:
    global present
    present = supervision = Supervision(flags, step_timeout, on_running)
    return supervision
