"""The stored form of a data position, and whether a run can continue from one.

Format 1, which must stay readable, is one JSON object for each process:

    {"maxtext_data": 1,
     "settings": {"max_target_length": 128, ...},
     "sources": [{"name": "/data/*.jsonl", "records": 1000, "digest": "9f2c...", "weight": 1.0}],
     "streams": 8, "global_batch": 8, "turn": 0,
     "bookmarks": {"0": [documents, source, offset, cursor of source 0, ...], ...}}

All but `bookmarks` is the same in every process. Together, the bookmarks cover every stream.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.errors import MismatchError, listing
from . import streams
from .streams import Bookmark, Position, Recipe, Schedule

FORMAT = 1
_FORMAT_KEY = "maxtext_data"


@dataclasses.dataclass(frozen=True)
class StoredSource:
    name: str
    records: int
    digest: str
    weight: float

    def __str__(self) -> str:
        return f"{self.name} ({self.records:,} records, {self.digest})"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What a position is a position in. The names and weights of the sources may change; nothing else may."""

    settings: Mapping[str, Any]
    sources: tuple[StoredSource, ...]

    @classmethod
    def of(cls, recipe: Recipe, settings: Mapping[str, Any]) -> "Fingerprint":
        pairs = zip(recipe.sources, recipe.weights, strict=True)
        return cls(settings, tuple(StoredSource(s.name, len(s), s.digest, weight) for s, weight in pairs))

    def checksum(self) -> int:
        """A positive int32 on which all hosts of one job must agree, wherever each keeps its files."""
        sources = [(source.records, source.digest, source.weight) for source in self.sources]
        return zlib.crc32(json.dumps([self.settings, sources]).encode()) >> 1

    def changes_since(self, old: "Fingerprint") -> list[str]:
        changes = [
            f"{key} was {json.dumps(old.settings[key])}, is now {json.dumps(value)}"
            for key, value in self.settings.items()
            if old.settings.get(key, value) != value
        ]
        if len(old.sources) != len(self.sources):
            return [*changes, f"the number of sources was {len(old.sources)}, is now {len(self.sources)}"]
        return changes + [
            f"the data was {was}, is now {now}"
            for was, now in zip(old.sources, self.sources, strict=True)
            if (was.records, was.digest) != (now.records, now.digest)
        ]


def beginning(recipe: Recipe, schedule: Schedule, rows: Sequence[int]) -> Position:
    """The position before the first batch, for a host that needs these rows."""
    marks = {
        stream: streams.start(recipe, stream, schedule.streams) for stream in schedule.streams_behind(rows)
    }
    return Position(schedule, marks)


def encode(fingerprint: Fingerprint, position: Position) -> dict[str, Any]:
    return {
        _FORMAT_KEY: FORMAT,
        "settings": dict(fingerprint.settings),
        "sources": [dataclasses.asdict(source) for source in fingerprint.sources],
        "streams": position.schedule.streams,
        "global_batch": position.schedule.rows,
        "turn": position.schedule.turn,
        "bookmarks": {str(stream): [*mark[1:], *mark.cursors] for stream, mark in position.bookmarks.items()},
    }


def decode(states: Sequence[Any]) -> tuple[Fingerprint, Position]:
    """Joins the states of the processes that saved."""
    if not states:
        raise MismatchError("The checkpoint holds no data position.")
    decoded = [_decode_one(state) for state in states]
    fingerprint, first = decoded[0]
    bookmarks: dict[int, Bookmark] = {}
    for other, position in decoded:
        # Hosts that share rows ran the same streams, and must have come to the same place.
        agreed = all(
            bookmarks.setdefault(stream, mark) == mark for stream, mark in position.bookmarks.items()
        )
        if not agreed or position.schedule != first.schedule or other.changes_since(fingerprint):
            raise MismatchError("The processes that saved the checkpoint disagree about the data position.")
    return fingerprint, Position(first.schedule, bookmarks)


def _decode_one(state: Any) -> tuple[Fingerprint, Position]:
    if not isinstance(state, dict) or _FORMAT_KEY not in state:
        raise MismatchError(
            "The data position was written by another input pipeline, such as MaxText's own Grain iterator."
        )
    if state[_FORMAT_KEY] != FORMAT:
        raise MismatchError(
            f"The data position has format {state[_FORMAT_KEY]}, which needs a newer version."
        )
    try:
        sources = tuple(StoredSource(**source) for source in state["sources"])
        schedule = Schedule(state["streams"], state["global_batch"], state["turn"])
        marks = {
            int(stream): Bookmark(tuple(mark[3:]), *mark[:3]) for stream, mark in state["bookmarks"].items()
        }
        return Fingerprint(dict(state["settings"]), sources), Position(schedule, marks)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise MismatchError(f"The data position is malformed ({error!r}).") from None


def continued(
    states: Sequence[Any],
    fingerprint: Fingerprint,
    rows: Sequence[int],
    global_batch: int,
    data_streams: int | None,
    epochs: int | None,
) -> tuple[Position, list[str]]:
    """The stored position for a host that now needs `rows`, and the changes worth a line in the log."""
    old, stored = decode(states)
    schedule = dataclasses.replace(stored.schedule, rows=global_batch)
    changes = fingerprint.changes_since(old)
    if data_streams not in (None, schedule.streams):
        changes.append(f"data_streams was {schedule.streams}, is now {data_streams}")
    if not schedule.is_even:
        changes.append(f"the global batch is now {global_batch}, but {batch_sizes(schedule.streams)}")
    if epochs and _is_beyond(epochs, old, stored):
        changes.append(f"num_epoch is now {epochs}, but the run has already read further")
    if changes:
        raise MismatchError(f"The stored data position does not fit this run:{listing(changes)}")

    needed = schedule.streams_behind(rows)
    if missing := [stream for stream in needed if stream not in stored.bookmarks]:
        raise MismatchError(f"The data position lacks stream {missing[0]}: it takes every process's state.")
    news = []
    if stored.schedule.rows != global_batch:
        news.append(
            f"The global batch was {stored.schedule.rows} and is now {global_batch}. "
            "The data continues with no token lost or repeated."
        )
    was, now = ([source.weight for source in each.sources] for each in (old, fingerprint))
    if was != now:
        news.append(
            f"The mixture's weights were {was} and are now {now}. Each source continues where it was."
        )
    return Position(schedule, {stream: stored.bookmarks[stream] for stream in needed}), news


def batch_sizes(count: int) -> str:
    divisors = "".join(f"{size}, " for size in range(1, count) if count % size == 0)
    return f"{count} data streams can fill a batch of {divisors}{count} or any multiple of {count}"


def _is_beyond(epochs: int, fingerprint: Fingerprint, position: Position) -> bool:
    """Whether any stream has taken something from a later epoch than the first `epochs`."""
    for stream, mark in position.bookmarks.items():
        for i, source in enumerate(fingerprint.sources):
            end = streams.first_cursor(stream, position.schedule.streams, source.records, epochs)
            if (mark.cursors[i], mark.offset if mark.source == i else 0) > (end, 0):
                return True
    return False


def describe_position(states: Sequence[Any]) -> list[str]:
    """A few lines about a stored position, for people."""
    try:
        fingerprint, position = decode(states)
    except MismatchError as error:
        return [str(error)]
    marks, schedule = position.bookmarks.values(), position.schedule
    lines = [
        f"{sum(mark.documents for mark in marks):,} documents finished by {schedule.streams} streams, "
        f"at a global batch of {schedule.rows}"
    ]
    for i, source in enumerate(fingerprint.sources):
        epochs = sum(mark.cursors[i] for mark in marks) / len(marks) / source.records
        lines.append(f"{source}: weight {source.weight:g}, about {epochs:.2f} epochs read")
    return [*lines, " ".join(f"{key}={json.dumps(value)}" for key, value in fingerprint.settings.items())]
