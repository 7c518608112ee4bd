"""This machine's processes of a job, launch after launch: their signals, their end, and their standbys."""

import contextlib
import dataclasses
import json
import queue
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..runtime.concurrency import clock, threads
from ..runtime.errors import EXIT_PREEMPTED
from ..runtime.job import launcher, lifeline
from ..runtime.log import logger
from .child import Child
from .restarts import job_status

_TICK_SECONDS = 0.2
_GLANCE_SECONDS = 0.01

Environments = Mapping[int, Mapping[str, str]]
"""The variables to add for each child, by process id."""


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


class Supervisor:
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
        self._events: queue.SimpleQueue[tuple[Child, dict[str, Any]] | signal.Signals] = queue.SimpleQueue()
        self._standbys: dict[int, Child] = {}
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGUSR1, lambda *_: self._events.put(signal.SIGUSR1))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._on_signal)

    def run(
        self, command: Sequence[str], environments: Environments, label: bool, stand_by: bool = False
    ) -> int:
        """Runs `command` once for each process id, waits for all, and returns the job's exit status.

        With `stand_by`, the processes of the next launch are started as soon as this one is training.
        """

        def hear(child: Child, news: dict[str, Any]) -> None:
            self.reports.take(news)  # here, since a last message may come after the status
            self._events.put((child, news))

        def start(process: int) -> Child:
            hints = {launcher.IMPORTS: json.dumps(self.reports.imports)}
            return Child(command, {**environments[process], **hints}, f"[{process}] " if label else "", hear)

        self.reports.coordinator = None
        with contextlib.ExitStack() as cleanup:
            running = {}
            for process, env in environments.items():
                child = running[process] = self._living_standby(process) or start(process)
                cleanup.callback(child.close)
                logger.info("process %d: pid %d", process, child.process.pid, extra={"timestamp": False})
                child.call(env)
            statuses = self._watch(running, start if stand_by else None)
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

    def close(self) -> None:
        while self._standbys:
            self._standbys.popitem()[1].close()

    def _on_signal(self, number: int, _: object) -> None:
        passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        if passed_on == signal.SIGINT or passed_on not in self.signals:
            self.signals.append(passed_on)
            self._events.put(passed_on)

    def _living_standby(self, process: int) -> Child | None:
        if (child := self._standbys.pop(process, None)) and child.process.returncode is not None:
            child.close()
            return None
        return child

    def _watch(self, running: dict[int, Child], start_standby: Callable[[int], Child] | None) -> list[int]:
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
                    child.process.send_signal(event)
                if self.signals.count(signal.SIGINT) > 1:
                    deadline = min(deadline, clock.now() + self._grace_seconds)
                continue
            process, news = process_of.get(event[0]), event[1]
            if process is None:  # a standby, or one that was killed at the end of an earlier launch
                continue
            if news.get("running") and start_standby and process not in self._standbys:
                self._standbys[process] = start_standby(process)
            if "status" in news:
                del running[process]
                statuses.append(news["status"])
                deadline = min(deadline, clock.now() + self._ended(process, news["status"], running))
        return statuses

    def _ended(self, process: int, status: int, others: Mapping[int, Child]) -> float:
        """Returns how long the others have from now."""
        if status in (0, EXIT_PREEMPTED):
            return self.reports.patience["saving"]
        logger.warning("Process %d ended with status %d.", process, status)
        for child in others.values():
            child.tell_of_failure()
        return self._grace_seconds
