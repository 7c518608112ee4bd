"""Any process can call for action at a step; all then act at the same one."""

import concurrent.futures
import contextlib
import math
import threading

from .. import errors
from ..concurrency import threads
from ..errors import CheckpointError
from .agreement import Channel

Moment = tuple[float, float]
"""How often the program has gone back to an earlier step, and the step."""

_NEVER: Moment = (math.inf, math.inf)


class StepCall:
    """Turns an event on one process (a signal, a timer) into one step on which all agree.

    1. Any thread of any process calls `request`, which posts a key.
    2. On every process a listening thread wakes, and votes the last moment that its loop has asked about.
    3. The first moment after the highest vote is the one: from there on, `reached` says so.

    Until step 1, `reached` touches nothing but a lock. The loop waits only if it gets further during the
    vote.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._changed = threading.Condition()
        self._number = 0
        self._requested = self._voting = self._closed = False
        self._passed: Moment = (0, -1)
        self._after = self._chosen = _NEVER
        self._error: CheckpointError | None = None
        alone = channel.process_count == 1
        self._listener = None if alone else threads.start("listening for a call to save", self._listen)

    @property
    def _key(self) -> str:
        return f"{self._channel.name}/calls/{self._number}"

    def request(self) -> None:
        """Asks for a step. Further requests mean nothing until `rearm`."""
        with self._changed:
            if self._requested or self._closed:
                return
            self._requested = True
            if self._listener:
                self._channel.board.post(self._key, "vote")
            else:
                self._after = self._passed

    def reached(self, moment: Moment) -> bool:
        """Whether the agreed step has come. Every process asks about the same moments."""
        with self._changed:
            self._changed.wait_for(lambda: not self._voting or moment <= self._passed)
            if self._error:
                raise self._error
            self._passed = max(self._passed, moment)
            if moment > self._after:
                self._chosen = min(self._chosen, moment)
            return moment >= self._chosen

    def rearm(self) -> None:
        """Forgets the step that was reached."""
        with self._changed:
            self._requested = False
            self._after = self._chosen = _NEVER
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            if self._listener is None:
                return
            with contextlib.suppress(CheckpointError):
                self._channel.board.post(self._key, "closed")
        concurrent.futures.wait([self._listener], timeout=1)

    def _listen(self) -> None:
        try:
            while not self._closed and self._channel.board.wait(self._key) == "vote":
                with self._changed:
                    # The last call must have been acted on everywhere, or this one would take its place.
                    self._changed.wait_for(lambda: self._after == _NEVER or self._closed)
                    self._requested = self._voting = True
                after = self._channel.run("agreeing on a step to save", lambda _: list(self._passed), max)
                if self._channel.is_leader:
                    self._channel.board.clear(self._key)
                with self._changed:
                    self._after, self._voting = tuple(after), False
                    self._number += 1
                    self._changed.notify_all()
        except Exception as error:  # which `reached` raises
            with self._changed:
                self._error, self._voting = errors.explain(error), False
                self._changed.notify_all()
