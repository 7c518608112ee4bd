"""Noticing SIGTERM and Ctrl-C, also while the main thread is inside XLA; and SIGUSR1, a call to save."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from ..concurrency import threads
from ..errors import CheckpointError
from ..log import logger

_EXIT_INTERRUPTED = 130

_listeners: list[Callable[[], None]] = []
_handlers = contextlib.ExitStack()
_signalled = _called_to_save = False
_ours: set[signal.Signals] = set()
_forking = threading.local()


def signalled() -> bool:
    """Whether this process was asked to stop since `listening` began."""
    return _signalled


def save_on_sigusr1() -> None:
    """From now on, SIGUSR1 makes this process's manager save its next step. Call it on the main thread.

    A manager does not take the signal by itself, since schedulers and debuggers have other uses for it. A
    launcher may start the process with the signal blocked, so that an early one waits for this call.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        global _called_to_save
        _called_to_save = True

    if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})


def take_call_to_save() -> bool:
    """Whether SIGUSR1 has come since the last time that this said so."""
    global _called_to_save
    if not _called_to_save:
        return False
    _called_to_save = False
    return True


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
        if callback in _listeners:  # which in a forked child it is not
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
    _ours.update(numbers)
    threads.start_service("relaying signals", _relay, receiver, numbers, previous_socket)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            _ours.clear()
            for number, handler in previous.items():
                if signal.getsignal(number) is handle:  # or the program has installed another since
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


def _before_fork() -> None:
    """A signal that reached the child before it had let go of our socket would count as the parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """A pool's worker or a data loader is no part of the job, and gets the program's own handlers back."""
    global _signalled
    _signalled = False
    _listeners.clear()
    _handlers.close()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
