"""The processes of a job, launch after launch: their signals, and their end."""

import abc
import contextlib
import dataclasses
import queue
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..runtime.concurrency import clock, threads
from ..runtime.errors import EXIT_PREEMPTED
from ..runtime.job import lifeline
from ..runtime.log import logger
from .restarts import job_status

_TICK_SECONDS = 0.2
_GLANCE_SECONDS = 0.01


@dataclasses.dataclass
class Reports:
    """What the children have said of their job. See `runtime/job/launcher.py`."""

    patience: dict[str, float] = dataclasses.field(default_factory=lambda: {"saving": 600, "heartbeat": 100})
    saved: dict[str, int] = dataclasses.field(default_factory=dict)
    """The highest step in each place."""
    imports: Any = ()
    has_run: bool = False
    coordinator: lifeline.Address | None = None

    def take(self, news: dict[str, Any]) -> None:
        self.patience |= news.get("patience", {})
        if "saved" in news:
            place, step = news["saved"]
            self.saved = self.saved | {place: max(step, self.saved.get(place, step))}
        if "running" in news:
            self.has_run, self.imports = True, news["imports"]
        if address := news.get("coordinator"):
            self.coordinator = tuple(address)


class Process(Protocol):
    """A `Child`, on this machine or on another."""

    def send_signal(self, number: int) -> None: ...

    def tell_of_failure(self) -> None: ...


class Supervisor(abc.ABC):
    """Runs children in process groups of their own, so that a signal reaches each once, through us.

    The first SIGTERM (or SIGHUP) is passed on and its repeats are dropped. Every SIGINT is passed on, and
    from the second one the children have only the short grace period left. SIGUSR1 is passed on, and
    stops nothing.
    """

    def __init__(self, grace_seconds: float) -> None:
        """After a failure, that is left to the processes that cannot leave by themselves."""
        self.reports = Reports()
        self.signals: list[signal.Signals] = []
        self._grace_seconds = grace_seconds
        self._events: queue.SimpleQueue[tuple[Process, dict[str, Any]] | signal.Signals] = queue.SimpleQueue()
        self.is_resized = False
        """Whether the last launch was ended only to go on with more hosts."""
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGUSR1, lambda *_: self._events.put(signal.SIGUSR1))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._on_signal)

    @abc.abstractmethod
    def _start(self, command: Sequence[str], cleanup: contextlib.ExitStack) -> dict[int, Process]:
        """The launch's processes, by id. Their news go to `_hear`, and `cleanup` kills what is left."""

    def _stand_by(self, command: Sequence[str], process: int) -> None:  # noqa: B027
        """May prepare that process of the next launch."""

    def close(self) -> None:  # noqa: B027
        pass

    def _hear(self, child: Process, news: dict[str, Any]) -> None:
        self.reports.take(news)  # at once, since a last message may come after the status
        self._events.put((child, news))

    def run(self, command: Sequence[str], stand_by: bool = False) -> int:
        """One launch. Returns the job's exit status.

        With `stand_by`, the processes of the next launch are started as soon as this one is training.
        """
        self.reports.coordinator, self.is_resized = None, False
        with contextlib.ExitStack() as cleanup:
            if not (running := self._start(command, cleanup)):  # A signal has come first.
                return EXIT_PREEMPTED
            statuses = self._watch(
                running, lambda process: self._stand_by(command, process) if stand_by else None
            )
            for process in running:
                logger.warning("Process %d did not end by itself; killing it.", process)
        # Those that we killed say nothing about the cause, but the job is not finished without them.
        return job_status(statuses) or (128 + signal.SIGKILL if running else 0)

    def sleep(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Waits, but not beyond a signal."""
        deadline = clock.now() + seconds
        while not (self.signals or until()) and clock.now() < deadline:
            time.sleep(_GLANCE_SECONDS)

    def outwait_coordinator(self) -> None:
        """That of the last launch may be on another machine, finishing a save that a newcomer would end."""
        if address := self.reports.coordinator:
            self.sleep(
                self.reports.patience["heartbeat"],
                threads.start("outwaiting", lifeline.has_died, address).done,
            )

    def _on_signal(self, number: int, _: object) -> None:
        passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        if passed_on == signal.SIGINT or passed_on not in self.signals:
            self.signals.append(passed_on)
            self._events.put(passed_on)

    def _watch(self, running: dict[int, Process], on_running: Callable[[int], None]) -> list[int]:
        """Takes children out of `running` as they end, and returns their statuses in that order."""
        statuses: list[int] = []
        deadline, process_of = float("inf"), {child: process for process, child in running.items()}
        while running and clock.now() < deadline:
            try:
                event = self._events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, signal.Signals):
                for child in running.values():
                    child.send_signal(event)
                if self.signals.count(signal.SIGINT) > 1:
                    deadline = min(deadline, clock.now() + self._grace_seconds)
                continue
            process, news = process_of.get(event[0]), event[1]
            if process is None:  # a standby, or one that was killed at the end of an earlier launch
                continue
            if news.get("running"):
                on_running(process)
            if "status" in news and process in running:
                del running[process]
                statuses.append(news["status"])
                deadline = min(deadline, clock.now() + self._ended(process, news["status"], running))
        return statuses

    def _ended(self, process: int, status: int, others: Mapping[int, Process]) -> float:
        """Returns how long the others have from now."""
        if status in (0, EXIT_PREEMPTED):
            return self.reports.patience["saving"]
        logger.warning("Process %d ended with status %d.", process, status)
        for child in others.values():
            child.tell_of_failure()
        return self._grace_seconds
