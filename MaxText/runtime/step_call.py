"""Any process can call for action at a step; all then act at the same one."""

import contextlib
import math
import threading

from . import threads
from .agreement import Channel
from .board import Board
from .errors import CheckpointError


class StepCall:
    """Turns an event on one process (a signal, a timer) into one step on which all agree.

    Until someone calls `request`, `reached` touches nothing but a lock. A request wakes a thread on every
    process, which votes the last step that its process has passed; the step after the highest is the one.
    The training loop waits only if it gets further while that vote is open.
    """

    def __init__(self, timeout: float) -> None:
        self._channel = Channel(timeout)
        self._board = Board(f"{self._channel.name}/calls")
        self._changed = threading.Condition()
        self._number = 0
        self._requested = self._voting = self._closed = False
        self._passed = -1.0
        self._after = self._chosen = math.inf
        self._error: CheckpointError | None = None
        self._listener = threads.submit(self._listen) if self._channel.process_count > 1 else None

    def request(self) -> None:
        """Asks for a step. Further requests mean nothing until `rearm`."""
        with self._changed:
            if self._requested or self._closed:
                return
            self._requested = True
            if self._listener:
                self._board.post(str(self._number), "vote")
            else:
                self._after = self._passed

    def reached(self, step: float) -> bool:
        """Whether the agreed step has come. Every process asks about the same steps."""
        with self._changed:
            self._changed.wait_for(lambda: not self._voting or step <= self._passed)
            if self._error:
                raise self._error
            self._passed = max(self._passed, step)
            if step > self._after:
                self._chosen = min(self._chosen, step)
            return step >= self._chosen

    def rearm(self) -> None:
        """Forgets the step that was reached."""
        with self._changed:
            self._requested = False
            self._after = self._chosen = math.inf

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self._listener is None:
                return
            with contextlib.suppress(CheckpointError):
                self._board.post(str(self._number), "closed")
        with contextlib.suppress(TimeoutError):
            self._listener.result(timeout=1)

    def _listen(self) -> None:
        try:
            while not self._closed and self._board.wait(str(self._number)) == "vote":
                with self._changed:
                    self._requested = self._voting = True
                after = self._channel.run("agreeing on a step to save", lambda _: self._passed, max)
                if self._channel.is_leader:
                    self._board.clear(str(self._number))
                with self._changed:
                    self._after, self._voting = after, False
                    self._number += 1
                    self._changed.notify_all()
        except CheckpointError as error:
            with self._changed:
                self._error, self._voting = error, False
                self._changed.notify_all()
