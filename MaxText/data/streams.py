"""The trainer's streams: each mixes, shuffles and packs its own share of the documents into rows.

What a stream yields is a pure function of the recipe and of its bookmark, so it does not matter which host,
process or thread runs it.
"""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import math
import zlib
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import grain
import numpy as np

from .sources import FileSource, Source
from .streaming.host_rows import Step, take_turns
from .streaming.schedule import Position
from .tokenizer import Marks

FIELDS = ("inputs", "targets", "inputs_position", "inputs_segmentation")

# The fractional parts of the golden ratio and of the square root of 2, in 64 bits.
_GOLDEN, _ROOT_TWO = 0x9E3779B97F4A7C15, 0x6A09E667F3BCC909


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides the rows. `seed` is None for no shuffling, `epochs` for no end."""

    sources: tuple[Source, ...]
    weights: tuple[float, ...]
    length: int
    packing: bool
    seed: int | None
    epochs: int | None

    def with_marks(self, marks: Marks) -> "Recipe":
        """The same documents between another BOS and EOS."""
        sources = (
            dataclasses.replace(source, tokenizer=dataclasses.replace(source.tokenizer, chosen=marks))
            if isinstance(source, FileSource)
            else source
            for source in self.sources
        )
        return dataclasses.replace(self, sources=tuple(sources))

    def close(self) -> None:
        for source in self.sources:
            source.close()


class Bookmark(NamedTuple):
    """Where one stream is. It holds no tokens, and does not grow with the run."""

    cursors: tuple[int, ...]  # By source: the first document not finished, as epoch * records + index.
    documents: int = 0  # How many it has finished, which drives the mixing.
    source: int = 0  # The source of a document that goes on in the next row,
    offset: int = 0  # and how many of its targets are already out; 0 if there is none.


def shuffled(index: int, count: int, seed: int) -> int:
    """Element `index` of a random permutation of range(count), in constant time and memory."""
    # Grain's index_shuffle loses one index and repeats another when `max_index` is 2**16, 2**18, and so on.
    # So it is given an odd one, and a result outside our range is shuffled again.
    while count > 1:
        index = grain.experimental.index_shuffle(index, max_index=(count - 1) | 1, seed=seed, rounds=4)
        if index < count:
            break
    return index


def first_cursor(stream: int, streams: int, records: int, epoch: int = 0) -> int:
    """The stream's first document in `epoch` or later. From there, it owns every `streams`-th of that epoch.

    The shares rotate from epoch to epoch, so that even unshuffled, every stream meets every record.
    """
    index = (stream - epoch) % streams
    if index >= records:
        epoch, index = epoch + index - records + 1, records - 1
    return epoch * records + index


def start(recipe: Recipe, stream: int, streams: int) -> Bookmark:
    return Bookmark(tuple(first_cursor(stream, streams, len(source)) for source in recipe.sources))


class Stream:
    """Stream `number` of `streams`, from a bookmark on."""

    def __init__(self, recipe: Recipe, number: int, streams: int, bookmark: Bookmark) -> None:
        self._recipe, self._number, self._streams = recipe, number, streams
        self._cursors = list(bookmark.cursors)
        self._documents, self._source, self._offset = bookmark[1:]
        self._tokens: np.ndarray | None = None
        self._sizes = [len(source) for source in recipe.sources]
        self._positions = np.arange(recipe.length, dtype=np.int32)
        self._find_open_sources()
        # A slow source is kept ahead by twice the most documents that one batch has taken from it.
        self._ahead = {source: 2 for source in self._open if recipe.sources[source].is_slow}
        self._taken: collections.Counter[int] = collections.Counter()
        self._announced = list(self._cursors)  # By source: the first document that it has not been told of.
        for source, count in self._ahead.items():
            self._announce(source, count)

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(
            tuple(self._cursors), self._documents, self._source if self._offset else 0, self._offset
        )

    def take(self, count: int) -> np.ndarray:
        """The next rows, as [count, FIELDS, length]. Once the documents run out, they are all padding."""
        rows = np.zeros((count, len(FIELDS), self._recipe.length), np.int32)
        self._taken.clear()
        for row in rows:
            self._fill(*row)
        return rows

    def _fill(
        self, inputs: np.ndarray, targets: np.ndarray, positions: np.ndarray, segments: np.ndarray
    ) -> None:
        used = segment = 0
        while used < len(inputs) and (tokens := self._document()) is not None:
            # Pieces overlap by one token, so that no target is lost where a document is split.
            piece = tokens[self._offset : self._offset + len(inputs) - used + 1]
            count, segment = len(piece) - 1, segment + 1
            span = slice(used, used + count)
            inputs[span], targets[span] = piece[:-1], piece[1:]
            positions[span], segments[span] = self._positions[:count], segment
            used += count
            self._offset += count
            if self._offset == len(tokens) - 1:
                self._documents += 1
                self._advance()
            if not self._recipe.packing:
                break

    def _document(self) -> np.ndarray | None:
        """The document in progress, or else the next one that passes the filter."""
        while self._tokens is None:
            if not self._offset:
                if not self._open:
                    return None
                self._source = self._choose_source()
            tokens = self._read()
            if len(tokens):
                self._tokens = tokens
            else:
                self._advance()
        return self._tokens

    def _choose_source(self) -> int:
        # Multiples of the golden ratio fall evenly, so the mixture is right even over a few documents.
        point = (self._documents * _GOLDEN + self._number * _ROOT_TWO) % 2**64 / 2**64
        return self._open[
            bisect.bisect_right(self._borders, point * self._borders[-1], hi=len(self._open) - 1)
        ]

    def _read(self) -> np.ndarray:
        source = self._source
        return self._recipe.sources[source][self._index(source, self._cursors[source])]

    def _advance(self) -> None:
        self._tokens, self._offset = None, 0
        source, size = self._source, self._sizes[self._source]
        before = self._cursors[source]
        self._cursors[source] = self._after(source, before)
        if source in self._ahead:
            self._taken[source] += 1
            more = max(0, 2 * self._taken[source] - self._ahead[source])
            self._ahead[source] += more
            self._announce(source, 1 + more)
        if self._cursors[source] // size > before // size:
            self._find_open_sources()

    def documents_until(self, end: Bookmark) -> Iterator[tuple[int, int]]:
        """The source and record of each document up to a later bookmark, filtered ones included."""
        for source, cursor in enumerate(self._cursors):
            while cursor < end.cursors[source] + (end.offset > 0 and end.source == source):
                yield source, self._index(source, cursor)
                cursor = self._after(source, cursor)

    def _announce(self, source: int, count: int) -> None:
        """Tells a slow source of more documents that this stream will read."""
        for _ in range(count):
            cursor = self._announced[source]
            if cursor // self._sizes[source] < (self._recipe.epochs or math.inf):
                self._recipe.sources[source].expect(self._index(source, cursor))
            self._announced[source] = self._after(source, cursor)

    def _index(self, source: int, cursor: int) -> int:
        size, seed = self._sizes[source], self._recipe.seed
        epoch, index = divmod(cursor, size)
        return index if seed is None else shuffled(index, size, zlib.crc32(f"{seed}/{epoch}".encode()))

    def _after(self, source: int, cursor: int) -> int:
        size = self._sizes[source]
        epoch, index = divmod(cursor, size)
        if index + self._streams < size:
            return cursor + self._streams
        return first_cursor(self._number, self._streams, size, epoch + 1)

    def _find_open_sources(self) -> None:
        weights, epochs = self._recipe.weights, self._recipe.epochs or math.inf
        self._open = [
            i for i, size in enumerate(self._sizes) if weights[i] and self._cursors[i] // size < epochs
        ]
        self._borders = list(itertools.accumulate(weights[i] for i in self._open))


def run_streams(recipe: Recipe, position: Position) -> Generator[Step, None, None]:
    """Runs the streams of `position`, without end."""
    count = position.schedule.streams
    with contextlib.closing(recipe):
        streams = {n: Stream(recipe, n, count, mark) for n, mark in position.bookmarks.items()}
        yield from take_turns(streams, position.schedule)


def documents_between(recipe: Recipe, before: Position, after: Position) -> list[str]:
    """Names the documents that the streams drew on. The recipe's own sources belong to another thread."""
    copy = dataclasses.replace(recipe, sources=tuple(map(_reopened, recipe.sources)))
    with contextlib.closing(copy):
        return [
            copy.sources[source].describe(index)
            for number, mark in before.bookmarks.items()
            if mark != (end := after.bookmarks[number])
            for source, index in Stream(copy, number, before.schedule.streams, mark).documents_until(end)
        ]


def _reopened(source: Any) -> Source:
    return dataclasses.replace(source)
