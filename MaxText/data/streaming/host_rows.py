"""The rows that one host needs, batch after batch. No device takes part."""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

import grain

from .schedule import Position, Schedule

Step = dict[int, tuple[Any, Any]]
"""By stream: its rows in one batch, and its bookmark after them."""


class Stream(Protocol):
    def take(self, count: int) -> Any:
        """A sequence of the next rows."""

    @property
    def bookmark(self) -> Any:
        """Where the stream is. Later rows do not change the value."""


def take_turns(streams: Mapping[int, Stream], schedule: Schedule) -> Generator[Step, None, None]:
    """What these streams give to each batch, without end."""
    while True:
        due = {number: stream for number, stream in streams.items() if schedule.is_due(number)}
        yield {number: (stream.take(schedule.depth), stream.bookmark) for number, stream in due.items()}
        schedule = schedule.after(1)


class HostRows(grain.DatasetIterator):
    """Yields the given rows of each global batch, stacked. Its state is a `Position`."""

    def __init__(self, position: Position, rows: Sequence[int]) -> None:
        super().__init__()
        self._position, self._rows = position, rows
        self._steps: Generator[Step, None, None] | None = None

    @abc.abstractmethod
    def _run(self, position: Position) -> Generator[Step, None, None]:
        """Starts the streams of `position`, each at its bookmark."""

    @abc.abstractmethod
    def _stack(self, rows: list[Any]) -> Any: ...

    def __next__(self) -> Any:
        self._steps = self._steps or self._run(self._position)
        schedule = self._position.schedule
        try:
            step = next(self._steps)
            rows = self._stack([step[schedule.stream_of(row)][0][row % schedule.depth] for row in self._rows])
        except BaseException:
            self.close()  # The position has not moved, so another call tries the same batch again.
            raise
        moved = {stream: bookmark for stream, (_, bookmark) in step.items()}
        self._position = Position(schedule.after(1), {**self._position.bookmarks, **moved})
        return rows

    def skip(self, batches: int, size: int) -> None:
        """Moves past the rows that so many global batches of `size` rows would take."""
        self.close()
        now, marks = self._position.schedule, dict(self._position.bookmarks)
        with contextlib.closing(
            self._run(Position(dataclasses.replace(now, rows=size), dict(marks)))
        ) as steps:
            for step in itertools.islice(steps, batches):
                marks |= {stream: bookmark for stream, (_, bookmark) in step.items()}
        # The turn moves by whole batches of the present size, so that each stream stays with its host.
        self._position = Position(now.after(batches * size // now.rows), marks)

    def get_state(self) -> Any:
        return self._position

    def set_state(self, state: Any) -> None:
        self.close()
        self._position = state

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
            self._steps = None
