"""The stored form of a data position, and whether a run can continue from one.

Format 1, which must stay readable, is one JSON object for each process:

    {"maxtext_data": 1,
     "settings": {"max_target_length": 128, ...},
     "sources": [{"name": "/data/*.jsonl", "records": 1000, "digest": "9f2c...", "weight": 1.0}],
     "streams": 8, "global_batch": 8, "turn": 0,
     "bookmarks": {"0": [documents, source, offset, cursor of source 0, ...], ...}}

All but `bookmarks` is the same in every process. Together, the bookmarks cover every stream.
A source with ArrayRecord files also has a "checksum". That, or a setting, is not compared if an older
position lacks it.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.errors import MismatchError
from . import streams
from .sources import FileSource
from .streaming import stream_batches
from .streaming.schedule import DISAGREEMENT, Position, Schedule, changed_settings, reading_state
from .streams import Bookmark, Recipe
from .tokenizer import Marks

FORMAT = 1
_FORMAT_KEY = "maxtext_data"
_BEFORE_THEY_WERE_STORED = {"add_bos": True, "add_eos": True}


@dataclasses.dataclass(frozen=True)
class StoredSource:
    name: str
    records: int
    digest: str
    weight: float
    checksum: str = ""

    def is_same_as(self, old: "StoredSource") -> bool:
        return (old.records, old.digest) == (self.records, self.digest) and old.checksum in (
            "",
            self.checksum,
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.records:,} records, {self.checksum[:8]}{self.digest})"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What a position is a position in. Sources may be added, renamed, reordered and weighted anew."""

    settings: Mapping[str, Any]
    sources: tuple[StoredSource, ...]

    @classmethod
    def of(cls, recipe: Recipe, settings: Mapping[str, Any]) -> "Fingerprint":
        pairs = zip(recipe.sources, recipe.weights, strict=True)
        return cls(settings, tuple(StoredSource(s.name, len(s), s.digest, w, s.checksum) for s, w in pairs))

    @property
    def marks(self) -> Marks:
        return {key: self.settings[key] for key in ("bos_id", "eos_id") if key in self.settings}

    def checksum(self) -> int:
        """A positive int32 on which all hosts of one job must agree, wherever each keeps its files."""
        sources = [(s.records, s.digest + s.checksum, s.weight) for s in self.sources]
        return zlib.crc32(json.dumps([self.settings, sources]).encode()) >> 1

    def origins(self, old: "Fingerprint") -> list[int | None]:
        """For each source, its place among the old ones; None if it is new."""
        found: list[int | None] = []
        for source in self.sources:
            same = (place for place, known in enumerate(old.sources) if source.is_same_as(known))
            found.append(next((place for place in same if place not in found), None))
        return found

    def changes_since(self, old: "Fingerprint") -> list[str]:
        """Those that a position cannot follow."""
        changes = changed_settings(_BEFORE_THEY_WERE_STORED | dict(old.settings), self.settings)
        origins = self.origins(old)
        lost = [source for place, source in enumerate(old.sources) if place not in origins]
        added = [source for source, origin in zip(self.sources, origins, strict=True) if origin is None]
        copies = [source for source in added if any(map(source.is_same_as, old.sources))]
        if len(lost) == len(added):
            changes += [f"the data was {was}, is now {now}" for was, now in zip(lost, added, strict=True)]
        elif lost or copies:
            changes.append(f"the number of sources was {len(old.sources)}, is now {len(self.sources)}")
            changes += [f"the source {source} is gone, or has changed" for source in lost]
            changes += [f"the run already reads {source}; raise its weight instead" for source in copies]
        if lost:
            changes.append("(new files can join as a source of their own, and weight 0 stops an old source)")
        return changes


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
        "sources": [{key: x for key, x in vars(source).items() if x != ""} for source in fingerprint.sources],
        **position.schedule.encode(),
        "bookmarks": {str(stream): [*mark[1:], *mark.cursors] for stream, mark in position.bookmarks.items()},
    }


def decode(states: Sequence[Any]) -> tuple[Fingerprint, Position]:
    """Joins the states of the processes that saved."""
    if not states:
        raise MismatchError("The checkpoint holds no data position.")
    (first, *others), positions = zip(*map(_decode_one, states), strict=True)
    if any(other.checksum() != first.checksum() for other in others):
        raise MismatchError(DISAGREEMENT)
    return first, Position.join(positions)


def _decode_one(state: Any) -> tuple[Fingerprint, Position]:
    if not isinstance(state, dict) or _FORMAT_KEY not in state:
        raise MismatchError(
            "The data position was written by another input pipeline, such as MaxText's own Grain iterator."
        )
    if state[_FORMAT_KEY] != FORMAT:
        raise MismatchError(
            f"The data position has format {state[_FORMAT_KEY]}, which needs a newer version."
        )
    with reading_state():
        sources = tuple(StoredSource(**source) for source in state["sources"])
        fingerprint = Fingerprint(dict(state["settings"]), sources)
    return fingerprint, Position.decode(state, lambda mark: Bookmark(tuple(mark[3:]), *mark[:3]))


def with_kept_marks(new: Fingerprint, old: Fingerprint, recipe: Recipe) -> tuple[Fingerprint, list[str]]:
    """`new` with the BOS and EOS that the run began with, and a warning if the tokenizer declares others."""
    source = recipe.sources[0]
    if not isinstance(source, FileSource) or old.settings.get("tokenizer") != source.tokenizer.identity:
        return new, []
    kept = old.marks or source.tokenizer.usual_marks  # Positions with no ids went by the tokens' names.
    if not new.marks or kept == new.marks:
        return new, []
    warning = (
        "This run began with BOS {bos_id} and EOS {eos_id}, and keeps them. ".format(**kept)
        + "The tokenizer's config declares {bos_id} and {eos_id}, so a model ".format(**new.marks)
        + "that is to stop at the declared EOS needs a new run, started with load_parameters_path."
    )
    return dataclasses.replace(new, settings={**new.settings, **kept}), [warning]


def continued(
    old: Fingerprint,
    stored: Position,
    fingerprint: Fingerprint,
    rows: Sequence[int],
    global_batch: int,
    data_streams: int | None,
    epochs: int | None,
) -> tuple[Position, list[str]]:
    """The stored position for a host that now needs `rows`, and the changes worth a line in the log."""
    changes = fingerprint.changes_since(old)
    if data_streams not in (None, stored.schedule.streams):
        changes.append(f"data_streams was {stored.schedule.streams}, is now {data_streams}")
    if epochs and _is_beyond(epochs, old, stored):
        changes.append(f"num_epoch is now {epochs}, but the run has already read further")
    mine, news = stored.continued(rows, global_batch, changes)

    origins = fingerprint.origins(old)
    pairs = list(zip(fingerprint.sources, origins, strict=True))
    news += [f"The source {s} is new, and is read from its start." for s, origin in pairs if origin is None]
    was, now = ([source.weight for source in each.sources] for each in (old, fingerprint))
    if was != now or origins != list(range(len(origins))):
        news.append(
            f"The mixture's weights were {was} and are now {now}. Each source continues where it was."
        )

    def moved(stream: int, mark: Bookmark) -> Bookmark:
        cursors = tuple(
            streams.first_cursor(stream, mine.schedule.streams, source.records)
            if origin is None
            else mark.cursors[origin]
            for source, origin in pairs
        )
        return mark._replace(cursors=cursors, source=origins.index(mark.source) if mark.offset else 0)

    return Position(mine.schedule, {n: moved(n, mark) for n, mark in mine.bookmarks.items()}), news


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
        if states and isinstance(states[0], dict) and stream_batches.FORMAT_KEY in states[0]:
            schedule = stream_batches.decode(states).schedule
            return [f"{schedule.streams} streams of StreamBatches, at a global batch of {schedule.rows}"]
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
