"""A process's line to the launcher that started it. Without one, nothing here has any effect.

The line is a socket that carries JSON, a message a line:

1. The launcher sends the variables of a launch. Until then the process stands by.
2. The process may say where the lifeline of its job's coordinator is, how long its job may take to end, that
   it is up and running, and what it has saved.
3. If another of its processes fails, the launcher closes its half of the line.
"""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..concurrency import threads

VARIABLE = "MAXTEXT_LAUNCHER_FD"
IMPORTS = "MAXTEXT_LAUNCHER_IMPORTS"
JOINS = "MAXTEXT_LAUNCHER_JOINS"
"""Set if the launcher has made up the job, which a program cannot be expected to know of."""
_LOST_A_PEER = 128 + signal.SIGABRT  # as when JAX ends a process for that reason

Imports = Sequence[tuple[str, Mapping[str, str]]]
"""Slow modules, each with the variables that the program had set when it imported that."""

started = time.time() - time.process_time()
"""When this process began to work for a launch. What came before this line was imports."""
_line: socket.socket | None = None
_sending = threading.Lock()


def connect(descriptor: int) -> None:
    global _line
    _line = socket.socket(fileno=descriptor)
    _line.set_inheritable(False)


def is_present() -> bool:
    return _line is not None


def is_called() -> bool:
    return _line is not None and bool(select.select([_line], [], [], 0)[0])


def wait_for_call() -> dict[str, str] | None:
    """Step 1. None if the launcher has no use for this process."""
    global started
    assert _line
    with _line.makefile("rb") as messages:
        message = messages.readline()
    started = time.time()
    return json.loads(message) if message else None


def note_coordinator(address: Any) -> None:
    """So that the next launch does not join the coordinator of this one."""
    _send({"coordinator": address})


def note_running(imports: Imports = ()) -> None:
    """The start-up is over, so the launcher can prepare a standby without slowing it."""
    _send({"running": True, "imports": imports})


def note_patience(**seconds: float) -> None:
    """How long a process may go on `saving` once another has left, and how long a `heartbeat` may take."""
    _send({"patience": seconds})


def note_saved(place: str, step: int) -> None:
    """A launch has made progress if it gets further in some place than all before it."""
    _send({"saved": [place, step]})


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Within this block step 3 ends the process: it would wait in vain, and has nothing to save."""
    joined = threading.Event()

    def listen(line: socket.socket) -> None:
        with contextlib.suppress(OSError):
            line.recv(1)
        if not joined.is_set():
            os._exit(_LOST_A_PEER)

    if _line:
        threads.start_service("listening to the launcher", listen, _line)
    try:
        yield
    finally:
        joined.set()


def _send(message: dict[str, Any]) -> None:
    if _line:
        with _sending, contextlib.suppress(OSError):
            _line.sendall(json.dumps(message).encode() + b"\n")
