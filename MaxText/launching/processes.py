"""Running this machine's processes of a job once: their logs, their signals and their end."""

import contextlib
import dataclasses
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from ..runtime.errors import EXIT_PREEMPTED
from ..runtime.log import logger
from .restarts import job_status

# A guard leads each child's process group, and kills the group when its input closes. The kernel closes that
# however the launcher ends, so not even SIGKILL leaves a trainer or its data workers behind.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1; read -r _; kill -s KILL 0"]
_TICK_SECONDS = 0.2
_DRAIN_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Grace:
    """How many seconds the other processes get once one has ended."""

    after_failure: float  # They cannot save without it, so this is only time to say what they saw.
    after_clean_exit: float  # They may still be writing the last checkpoint.


@dataclasses.dataclass(frozen=True)
class _Exit:
    process: int
    child: subprocess.Popen[bytes]
    status: int


class Supervisor:
    """Runs children in process groups of their own, so that a signal reaches each once, through us.

    The first SIGTERM (or SIGHUP) is passed on and its repeats are dropped. Every SIGINT is passed on, and
    from the second one the children have only the short grace period left. SIGUSR1 is passed on, and
    stops nothing.
    """

    def __init__(self, grace: Grace) -> None:
        self.signals: list[signal.Signals] = []
        self._grace = grace
        self._events: queue.SimpleQueue[_Exit | signal.Signals] = queue.SimpleQueue()
        self._output_lock = threading.Lock()
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGUSR1, lambda *_: self._events.put(signal.SIGUSR1))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._on_signal)

    def run(self, command: Sequence[str], environments: Mapping[int, Mapping[str, str]], label: bool) -> int:
        """Starts `command` once for each process id, waits for all, and returns the job's exit status."""
        with contextlib.ExitStack() as cleanup:
            running = {
                process: self._start(process, command, env, f"[{process}] " if label else "", cleanup)
                for process, env in environments.items()
            }
            statuses = self._watch(running)
            for process in running:
                logger.warning("Process %d did not end by itself; killing it.", process)
        # Those that we killed say nothing about the cause, but the job is not finished without them.
        return job_status(statuses) or (128 + signal.SIGKILL if running else 0)

    def sleep(self, seconds: float) -> None:
        """Waits, but not beyond a signal."""
        deadline = time.monotonic() + seconds
        while not self.signals and time.monotonic() < deadline:
            time.sleep(min(seconds, _TICK_SECONDS))

    def _on_signal(self, number: int, _: object) -> None:
        passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        if passed_on == signal.SIGINT or passed_on not in self.signals:
            self.signals.append(passed_on)
            self._events.put(passed_on)

    def _start(
        self,
        process: int,
        command: Sequence[str],
        env: Mapping[str, str],
        prefix: str,
        cleanup: contextlib.ExitStack,
    ) -> subprocess.Popen[bytes]:
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        # The child inherits the mask, so a SIGUSR1 during its imports waits for its handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        child = subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=guard.pid,
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        logger.info("process %d: pid %d", process, child.pid)
        threads = [
            threading.Thread(target=self._relay, args=(child.stdout, sys.stdout, prefix), daemon=True),
            threading.Thread(target=self._relay, args=(child.stderr, sys.stderr, prefix), daemon=True),
            threading.Thread(target=self._report_exit, args=(process, child), daemon=True),
        ]
        for thread in threads:
            thread.start()
            cleanup.callback(thread.join, _DRAIN_SECONDS)
        cleanup.callback(guard.communicate)
        return child

    def _watch(self, running: dict[int, subprocess.Popen[bytes]]) -> list[int]:
        """Takes children out of `running` as they end, and returns their statuses in that order."""
        statuses = []
        deadline = float("inf")
        while running and time.monotonic() < deadline:
            try:
                event = self._events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, _Exit):
                if running.get(event.process) is not event.child:  # Killed at the end of an earlier launch.
                    continue
                del running[event.process]
                statuses.append(event.status)
                is_clean = event.status in (0, EXIT_PREEMPTED)
                if not is_clean:
                    logger.warning("Process %d ended with status %d.", event.process, event.status)
                grace = self._grace.after_clean_exit if is_clean else self._grace.after_failure
                deadline = min(deadline, time.monotonic() + grace)
            else:
                for child in running.values():
                    child.send_signal(event)
                if self.signals.count(signal.SIGINT) > 1:
                    deadline = min(deadline, time.monotonic() + self._grace.after_failure)
        return statuses

    def _report_exit(self, process: int, child: subprocess.Popen[bytes]) -> None:
        code = child.wait()
        self._events.put(_Exit(process, child, code if code >= 0 else 128 - code))

    def _relay(self, source: IO[bytes], target: IO[str], prefix: str) -> None:
        with source:
            for line in source:
                rest = prefix.encode() + line.removesuffix(b"\n") + b"\n"
                with self._output_lock:
                    try:
                        while rest:
                            rest = rest[os.write(target.fileno(), rest) :]
                    except OSError:
                        # Ctrl-C also ends a `tee` behind us. Read on, or the child blocks before it saves.
                        with open(os.devnull, "wb") as nowhere:
                            os.dup2(nowhere.fileno(), target.fileno())
