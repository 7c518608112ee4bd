"""The rows that one host needs, batch after batch, as NumPy arrays."""

from collections.abc import Generator, Sequence
from typing import Any

import grain
import numpy as np

from . import workers
from .streams import Position, Recipe, Step, run_streams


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
                workers.run_streams(self._recipe, self._position, self._worker_count)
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
