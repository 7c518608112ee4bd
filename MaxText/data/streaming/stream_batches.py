"""The user's own input pipeline, run as logical streams."""

import contextlib
import copy
import itertools
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import MismatchError, UsageError
from ...runtime.log import logger
from .feed import Feed
from .host_rows import HostRows, Step, take_turns
from .schedule import Position, Schedule, changed_settings

MakeStream = Callable[[int, int], Iterable[Any]]

FORMAT_KEY = "maxtext_streams"
_FORMAT = 1


class StreamBatches(Feed):
    """Global batches from a pipeline of your own, with a position that any number of processes can continue.

    Split the data by stream instead of by process. Each process runs the streams whose rows its devices hold,
    and the batches are the same on any number of processes and any mesh.

        def make_stream(index, count):
            return grain.MapDataset.source(records).shuffle(seed=0).repeat()[index::count].map(to_row)

        with StreamBatches(make_stream, sharding, global_batch=32) as batches:
            manager.restore(template, batches)
            for batch in batches:
                ...
                manager.save(step, state, batches)

    Args:
        make_stream: Takes a stream's index and the number of streams, and returns a Grain dataset, or another
            iterable whose iterator has `get_state()` and `set_state(state)`. Each element is one row: an
            array, or a tree of arrays, of fixed shape. The rows may depend on nothing but the two arguments.
        sharding: That of a batch's arrays, whose first axis is the rows. An array with fewer axes than the
            sharding's spec takes the first entries of it.
        global_batch: The rows of a batch, over all processes. It must divide the number of streams or be a
            multiple of it, and may change at a resume.
        streams: The number of streams. None takes the stored number or, in a new run, `global_batch`.
        settings: A JSON dict of what the rows depend on, such as a seed and the data's version. It is stored
            with the position, and a resume with another value is refused.
        finite: Whether the streams may end. All processes then stop at the first batch that some stream
            cannot fill. To agree on that, a job of several processes waits for its devices at every batch.
        prefetch: How many batches a thread prepares ahead.

    Raises:
        UsageError: if the batch does not fit the streams or the sharding. At a batch, if a stream has no
            position, if rows differ in shape, or if a stream ends without `finite`.
        MismatchError: at a restore, if the stored position does not fit.
    """

    def __init__(
        self,
        make_stream: MakeStream,
        sharding: jax.sharding.NamedSharding,
        global_batch: int,
        *,
        streams: int | None = None,
        settings: Mapping[str, Any] | None = None,
        finite: bool = False,
        prefetch: int = 2,
    ) -> None:
        schedule = Schedule(global_batch if streams is None else streams, global_batch)
        if not all(isinstance(count, int) and count > 0 for count in (schedule.streams, global_batch)):
            raise UsageError(f"global_batch={global_batch} and streams={streams} must be integers above 0.")
        try:
            self._settings = json.loads(json.dumps(dict(settings or {})))
        except TypeError as error:
            raise UsageError(f"The settings of StreamBatches must be a dict of JSON: {error}.") from None
        super().__init__(sharding, schedule, prefetch)
        self._make_stream, self._streams, self._finite = make_stream, streams, finite
        self._start_at(Position(schedule, dict.fromkeys(schedule.streams_behind(self._rows))))

    def __next__(self) -> Any:
        """A tree like one row's, of global arrays with the rows as their first axis."""
        before, rows = self._position, self._take()
        if self._finite and self._range_over_hosts(rows is None)[1]:
            self._start_at(before)  # Every host stays before the batch that one of them could not fill.
            raise StopIteration
        return jax.tree.map(self._to_devices, rows)

    def get_state(self) -> dict[str, Any]:
        """This process's streams after the last batch handed out. A stream that has not begun has None."""
        schedule, bookmarks = self._position.schedule, self._position.bookmarks
        return {
            FORMAT_KEY: _FORMAT,
            "settings": self._settings,
            **schedule.encode(),
            "bookmarks": {str(stream): bookmark for stream, bookmark in bookmarks.items()},
        }

    def set_states(self, states: Sequence[Any]) -> None:
        stored = decode(states)
        changes = changed_settings(states[0]["settings"], self._settings)
        if self._streams not in (None, stored.schedule.streams):
            changes.append(f"streams was {stored.schedule.streams}, is now {self._streams}")
        position, news = stored.continued(self._rows, self._global_batch, changes)
        for line in news:
            logger.info(line)
        self._last_batch = stored.schedule.rows
        self._start_at(position)

    def _start_at(self, position: Position) -> None:
        self._start(_Rows(self._make_stream, self._finite, position, self._rows))


def decode(states: Sequence[Any]) -> Position:
    """Joins the states of the processes that saved."""
    if not states or not all(isinstance(state, dict) and FORMAT_KEY in state for state in states):
        raise MismatchError("The checkpoint holds no data position that StreamBatches wrote.")
    if (found := states[0][FORMAT_KEY]) != _FORMAT:
        raise MismatchError(f"The data position has format {found}, which needs a newer version.")
    return Position.join([Position.decode(state, lambda bookmark: bookmark) for state in states])


class _Rows(HostRows):
    """Yields a tree of [rows, ...] arrays, or None for a batch that a stream could not fill."""

    def __init__(self, make: MakeStream, finite: bool, position: Position, rows: Sequence[int]) -> None:
        super().__init__(position, rows)
        self._make, self._finite = make, finite

    def _run(self, position: Position) -> Generator[Step, None, None]:
        with contextlib.ExitStack() as stack:
            streams = {}
            for number, bookmark in position.bookmarks.items():
                iterator = iter(self._make(number, position.schedule.streams))
                stack.callback(getattr(iterator, "close", lambda: None))
                streams[number] = _Stream(iterator, number, bookmark, self._finite)
            yield from take_turns(streams, position.schedule)

    def _stack(self, rows: list[Any]) -> Any:
        if any(row is None for row in rows):
            return None
        try:
            return jax.tree.map(lambda *arrays: np.stack(arrays), *rows, is_leaf=_is_list_of_numbers)
        except ValueError as error:
            raise UsageError(f"All rows must have one structure and shape, so pad them: {error}") from None


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float | np.number) for item in value)


class _Stream:
    def __init__(self, iterator: Any, number: int, bookmark: Any, finite: bool) -> None:
        if not (hasattr(iterator, "get_state") and hasattr(iterator, "set_state")):
            raise UsageError(
                f"Stream {number} is a {type(iterator).__name__}, which has no position to save. Return a "
                "Grain dataset, or an iterator with get_state() and set_state(state)."
            )
        if bookmark is not None:
            iterator.set_state(copy.deepcopy(bookmark))
        self._iterator, self._number, self._finite = iterator, number, finite

    @property
    def bookmark(self) -> Any:
        return copy.deepcopy(self._iterator.get_state())

    def take(self, count: int) -> list[Any]:
        """None stands for each row that is missing."""
        rows = list(itertools.islice(self._iterator, count))
        if len(rows) < count and not self._finite:
            raise UsageError(
                f"Data stream {self._number} has ended. Repeat the data, or give StreamBatches finite=True, "
                "so that all processes stop at the same batch."
            )
        return rows + [None] * (count - len(rows))
