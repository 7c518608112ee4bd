"""The rows that one host needs, batch after batch, as NumPy arrays."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from . import workers
from .streams import Bookmark, Recipe, Schedule, Stream

# By stream: its rows in one batch, and where it is after them.
Step = dict[int, tuple[np.ndarray, Bookmark]]


@dataclasses.dataclass(frozen=True)
class Position:
    """The schedule of the next batch, and the bookmarks of some streams."""

    schedule: Schedule
    bookmarks: Mapping[int, Bookmark]

    def __deepcopy__(self, memo: object) -> "Position":
        return self  # Grain's prefetcher copies the state after every batch.


def run_streams(recipe: Recipe, position: Position) -> Generator[Step, None, None]:
    """Runs the streams of `position`, without end."""
    schedule = position.schedule
    streams = {n: Stream(recipe, n, schedule.streams, mark) for n, mark in position.bookmarks.items()}
    with contextlib.closing(recipe):
        while True:
            due = {n: s for n, s in streams.items() if (n - schedule.turn) % schedule.streams < schedule.rows}
            yield {n: (stream.take(schedule.depth), stream.bookmark) for n, stream in due.items()}
            schedule = schedule.after(1)


def _run_in_workers(recipe: Recipe, position: Position, count: int) -> Generator[Step, None, None]:
    """Like `run_streams`, with the streams dealt out to processes."""
    marks = sorted(position.bookmarks.items())
    shares = [Position(position.schedule, dict(marks[i::count])) for i in range(min(count, len(marks)))]
    with workers.running(run_streams, [(recipe, share) for share in shares]) as outputs:
        for parts in zip(*outputs, strict=True):
            yield {stream: result for part in parts for stream, result in part.items()}


class Rows(grain.DatasetIterator):
    """Yields the given rows of each global batch, as [rows, FIELDS, length]. Its state is a `Position`."""

    def __init__(
        self, recipe: Recipe, position: Position, rows: Sequence[int], worker_count: int = 0
    ) -> None:
        super().__init__()
        self._recipe, self._position, self._rows, self._worker_count = recipe, position, rows, worker_count
        self._steps: Generator[Step, None, None] | None = None

    def __next__(self) -> np.ndarray:
        if self._steps is None:
            self._steps = (
                _run_in_workers(self._recipe, self._position, self._worker_count)
                if self._worker_count
                else run_streams(self._recipe, self._position)
            )
        try:
            step = next(self._steps)
        except BaseException:
            self.close()  # The position has not moved, so another call tries the same batch again.
            raise
        schedule = self._position.schedule
        moved = {stream: bookmark for stream, (_, bookmark) in step.items()}
        self._position = Position(schedule.after(1), {**self._position.bookmarks, **moved})
        return np.stack([step[schedule.stream_of(row)][0][row % schedule.depth] for row in self._rows])

    def get_state(self) -> Any:
        return self._position

    def set_state(self, state: Any) -> None:
        self.close()
        self._position = state

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
            self._steps = None
