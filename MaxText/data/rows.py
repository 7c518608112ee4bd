"""The trainer's rows for one host, from its own thread or from workers."""

from collections.abc import Generator, Sequence

import numpy as np

from . import streams, workers
from .streaming.host_rows import HostRows, Step
from .streaming.schedule import Position


class Rows(HostRows):
    """Yields the given rows of each global batch, as [rows, FIELDS, length]."""

    def __init__(
        self, recipe: streams.Recipe, position: Position, rows: Sequence[int], worker_count: int = 0
    ) -> None:
        super().__init__(position, rows)
        self._recipe, self._worker_count = recipe, worker_count

    def _run(self, position: Position) -> Generator[Step, None, None]:
        if self._worker_count:
            return workers.run_streams(self._recipe, position, self._worker_count)
        return streams.run_streams(self._recipe, position)

    def _stack(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.stack(rows)
