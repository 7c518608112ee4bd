"""Noticing SIGTERM and Ctrl-C, also while the main thread is inside XLA."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from . import threads
from .errors import CheckpointError
from .log import logger

_EXIT_INTERRUPTED = 130

_listeners: list[Callable[[], None]] = []
_handlers = contextlib.ExitStack()
_signalled = False


def signalled() -> bool:
    """Whether this process was asked to stop since `listening` began."""
    return _signalled


@contextlib.contextmanager
def listening(callback: Callable[[], None] = lambda: None, ctrl_c: bool = False) -> Iterator[None]:
    """Within this block SIGTERM, and Ctrl-C if asked for, only run `callback` and set `signalled()`.

    A second Ctrl-C ends the process at once. Blocks may overlap, and the first chooses the signals. A
    handler that the program had installed still runs.
    """
    global _signalled
    if not _listeners:
        _signalled = False
        if threading.current_thread() is threading.main_thread():
            _handlers.enter_context(
                _catching({signal.SIGTERM, signal.SIGINT} if ctrl_c else {signal.SIGTERM})
            )
        else:
            logger.warning("Only the main thread can catch signals, so SIGTERM will not cause a save.")
    _listeners.append(callback)
    try:
        yield
    finally:
        _listeners.remove(callback)
        if not _listeners:
            _handlers.close()


@contextlib.contextmanager
def _catching(numbers: set[signal.Signals]) -> Iterator[None]:
    def handle(number: int, frame: FrameType | None) -> None:
        global _signalled
        _signalled = True
        earlier = previous[signal.Signals(number)]
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    # Python runs a handler only between bytecodes of the main thread, but writes to this socket at once.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    previous_socket = signal.set_wakeup_fd(sender.fileno())
    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, handle)
    threads.submit(_relay, receiver, numbers, previous_socket)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(previous_socket)
            sender.close()
        else:
            sender.detach()  # Python goes on writing to it


def _relay(receiver: socket.socket, numbers: set[signal.Signals], previous_socket: int) -> None:
    global _signalled
    interrupts = 0
    with receiver:
        while received := receiver.recv(1):
            if previous_socket != -1:  # an event loop was listening first
                with contextlib.suppress(OSError):
                    os.write(previous_socket, received)
            if received[0] not in numbers:
                continue
            interrupts += received[0] == signal.SIGINT
            if interrupts > 1:
                logger.error("Interrupted again; leaving without a save.")
                os._exit(_EXIT_INTERRUPTED)
            _signalled = True
            hint = " Ctrl-C again leaves at once." if interrupts else ""
            logger.warning(
                "Received %s; stopping at the next step.%s", signal.Signals(received[0]).name, hint
            )
            for callback in list(_listeners):
                with contextlib.suppress(CheckpointError):  # the training loop meets the same error
                    callback()
