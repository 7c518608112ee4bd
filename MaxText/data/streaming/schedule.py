"""Which stream fills which row of a batch, and what becomes of a stored position when the job changes."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import MismatchError, listing

DISAGREEMENT = "The processes that saved the checkpoint disagree about the data position."


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which stream fills which row of a batch.

    A batch larger than the number of streams takes several neighbouring rows from each. A smaller one
    takes one row from the next few, starting at `turn`.
    """

    streams: int
    rows: int
    turn: int = 0

    @property
    def is_even(self) -> bool:
        """Whether each stream stays with the same rows, and so with the same hosts, at every step."""
        return self.rows % self.streams == 0 or self.streams % self.rows == 0

    @property
    def depth(self) -> int:
        """How many rows a stream gives to a batch in which it takes part."""
        return max(1, self.rows // self.streams)

    @property
    def period(self) -> int:
        """How many batches it takes to hear from every stream."""
        return max(1, self.streams // self.rows)

    def stream_of(self, row: int) -> int:
        return (self.turn + row // self.depth) % self.streams

    def after(self, batches: int) -> "Schedule":
        return dataclasses.replace(self, turn=(self.turn + batches * self.rows) % self.streams)

    def streams_behind(self, rows: Iterable[int]) -> list[int]:
        """Every stream that ever fills one of these rows."""
        firsts = {self.stream_of(row) for row in rows}
        return sorted((first + i * self.rows) % self.streams for first in firsts for i in range(self.period))

    def is_due(self, stream: int) -> bool:
        """Whether the stream takes part in the next batch."""
        return (stream - self.turn) % self.streams < self.rows

    def encode(self) -> dict[str, int]:
        return {"streams": self.streams, "global_batch": self.rows, "turn": self.turn}

    @property
    def even_sizes(self) -> str:
        count = self.streams
        divisors = "".join(f"{size}, " for size in range(1, count) if count % size == 0)
        return f"{count} data streams can fill a batch of {divisors}{count} or any multiple of {count}"


@dataclasses.dataclass(frozen=True)
class Position:
    """The schedule of the next batch, and the bookmarks of some streams."""

    schedule: Schedule
    bookmarks: Mapping[int, Any]

    def __deepcopy__(self, memo: object) -> "Position":
        return self  # Grain's prefetcher copies the state after every batch.

    @classmethod
    def decode(cls, state: Any, bookmark: Callable[[Any], Any]) -> "Position":
        """From one process's stored state. `bookmark` decodes that of a stream."""
        with reading_state():
            marks = {int(stream): bookmark(mark) for stream, mark in state["bookmarks"].items()}
            return cls(Schedule(state["streams"], state["global_batch"], state["turn"]), marks)

    @classmethod
    def join(cls, positions: Sequence["Position"]) -> "Position":
        """The position of the whole job, from those of the processes that saved."""
        schedule = positions[0].schedule
        bookmarks: dict[int, Any] = {}
        for position in positions:
            # Hosts that share rows ran the same streams, and must have come to the same place.
            if position.schedule != schedule or not all(
                _same(bookmarks.setdefault(stream, mark), mark) for stream, mark in position.bookmarks.items()
            ):
                raise MismatchError(DISAGREEMENT)
        return cls(schedule, bookmarks)

    def continued(
        self, rows: Sequence[int], global_batch: int, changes: Sequence[str]
    ) -> tuple["Position", list[str]]:
        """The part of a job's position for a host that now needs `rows`, and what to tell the user.

        `changes` are the caller's own reasons to refuse, so that one message has them all.
        """
        schedule = dataclasses.replace(self.schedule, rows=global_batch)
        if not schedule.is_even:
            changes = [*changes, f"the global batch is now {global_batch}, but {schedule.even_sizes}"]
        if changes:
            raise MismatchError(f"The stored data position does not fit this run:{listing(changes)}")
        needed = schedule.streams_behind(rows)
        if missing := [stream for stream in needed if stream not in self.bookmarks]:
            raise MismatchError(
                f"The data position lacks stream {missing[0]}: it takes every process's state."
            )
        resized = (
            f"The global batch was {self.schedule.rows} and is now {global_batch}. "
            "The data continues with nothing lost or repeated."
        )
        mine = Position(schedule, {stream: self.bookmarks[stream] for stream in needed})
        return mine, [resized] if schedule != self.schedule else []


@contextlib.contextmanager
def reading_state() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MismatchError(f"The data position is malformed ({error!r}).") from None


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each setting that both have, with different values."""
    return [
        f"{key} was {json.dumps(old[key])}, is now {json.dumps(value)}"
        for key, value in new.items()
        if old.get(key, value) != value
    ]


def _same(one: Any, other: Any) -> bool:
    """A bookmark of the user's may hold arrays."""
    if one is other:
        return True
    ours, theirs = (dict(jax.tree.leaves_with_path(bookmark)) for bookmark in (one, other))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[path], theirs[path]) for path in ours)
