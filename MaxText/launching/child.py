"""One process under the launcher, from its time as a standby to its end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from ..runtime.job import launcher

# A guard leads each child's process group, and kills the group when its input closes. The kernel closes that
# however the launcher ends, so not even SIGKILL leaves a trainer, a standby or a data worker behind.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1; read -r _; kill -s KILL 0"]
_DRAIN_SECONDS = 10

_output_lock = threading.Lock()


class Child:
    """Runs a command in a process group of its own, and gives each line of its output to `on_output`.

    `on_news` gets each of its messages (see `runtime/job/launcher.py`) and, last, `{"status": N}`.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        on_output: Callable[[str, bytes], None],
        on_news: Callable[["Child", dict[str, Any]], None],
    ) -> None:
        self._on_news = on_news
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self._line, theirs = socket.socketpair()
        # The child inherits the mask, so a SIGUSR1 during its imports waits for its handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        with theirs:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONUNBUFFERED": "1", launcher.VARIABLE: str(theirs.fileno()), **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._threads = [
            threading.Thread(target=_relay, args=(self.process.stdout, "stdout", on_output), daemon=True),
            threading.Thread(target=_relay, args=(self.process.stderr, "stderr", on_output), daemon=True),
            threading.Thread(target=self._listen, daemon=True),
            threading.Thread(target=self._report_exit, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def call(self, variables: Mapping[str, str]) -> None:
        """Has it start its work."""
        with contextlib.suppress(OSError):  # it has died, which is reported
            self._line.sendall(json.dumps(variables).encode() + b"\n")

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def tell_of_failure(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kills what is left of it, and waits for the rest of its output."""
        self._guard.communicate()
        for thread in self._threads:
            thread.join(_DRAIN_SECONDS)
        self._line.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._line.makefile("rb") as messages:
            for message in messages:
                self._on_news(self, json.loads(message))

    def _report_exit(self) -> None:
        code = self.process.wait()
        self._on_news(self, {"status": code if code >= 0 else 128 - code})


def _relay(source: IO[bytes], stream: str, on_output: Callable[[str, bytes], None]) -> None:
    with source:
        for line in source:
            on_output(stream, line)


def show(prefix: str, stream: str, line: bytes) -> None:
    """Writes a whole line to our own "stdout" or "stderr"."""
    target, rest = getattr(sys, stream).fileno(), prefix.encode() + line.removesuffix(b"\n") + b"\n"
    with _output_lock:
        try:
            while rest:
                rest = rest[os.write(target, rest) :]
        except OSError:
            # Ctrl-C also ends a `tee` behind us. Read on, or the child blocks before it saves.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), target)
