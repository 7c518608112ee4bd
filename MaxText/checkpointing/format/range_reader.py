"""Fetching spans of a step's files: in few requests, and on a disk straight into their final place.

TensorStore's Python interface hands over a copy of its own buffer, and we would copy that again. On a fast
disk those two copies took as long as the rest of a restore.
"""

import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.errors import DamageError
from ...runtime.storage import Location
from . import ocdbt as stores
from .manifest import is_inside
from .ocdbt_index import Span
from .zarr import CHECKSUM_BYTES, Stored


class Wanted(NamedTuple):
    what: str
    """For messages."""
    span: Span
    most_bytes: int
    into: np.ndarray | None = None
    """Bytes that may take the value's body, if it has just that size."""


class Fetcher:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._bucket = stores.open_files(folder) if folder.is_bucket else None

    def fetch(self, wanted: Sequence[Wanted]) -> list[Stored]:
        for one in wanted:
            if not is_inside(one.span.file):
                raise DamageError(f"{one.what} claims to lie in {one.span.file!r}, which is outside the step")
            _check_size(one, one.span.length or 0)
        runs = list(_runs(wanted, in_place=self._bucket is None))
        reads = [self._start([wanted[number] for number in run]) for run in runs]
        found: dict[int, Stored] = {}
        for run, read in zip(runs, reads, strict=True):
            found.update(zip(run, stores.reading(wanted[run[0]].what, read), strict=True))
        return [found[number] for number in range(len(wanted))]

    def _start(self, run: list[Wanted]) -> Callable[[], list[Stored]]:
        """Returns what finishes the read, and repeats it if called again."""
        if self._bucket is None:
            return functools.partial(self._read_disk, run)
        file, offset, length = _joined(run)
        byte_range = None if length is None else slice(offset, offset + length)
        request = functools.partial(self._bucket.read, file, byte_range=byte_range)
        started = [request()]

        def finish() -> list[Stored]:
            found = (started.pop() if started else request()).result()
            if found.state != "value":
                raise FileNotFoundError(file)
            data = memoryview(found.value)
            if length is None:
                _check_size(run[0], len(data))
            return _split(run, data)

        return finish

    def _read_disk(self, run: list[Wanted]) -> list[Stored]:
        first, (name, offset, length) = run[0], _joined(run)
        with io.FileIO((self._folder / name).path) as file:
            if length is None:
                _check_size(first, length := os.fstat(file.fileno()).st_size)
            file.seek(offset)
            if first.into is not None and first.into.nbytes + CHECKSUM_BYTES == length:
                return [Stored(_fill(file, first.into), _fill(file, bytearray(CHECKSUM_BYTES)))]
            return _split(run, _fill(file, np.empty(length, np.uint8)))


def _check_size(wanted: Wanted, nbytes: int) -> None:
    if nbytes > wanted.most_bytes:
        raise DamageError(f"{wanted.what} claims {nbytes} bytes, which is more than it can have")


def _runs(wanted: Sequence[Wanted], in_place: bool) -> Iterator[list[int]]:
    """Groups the values that follow each other in a file, except those to be read into their own place."""
    run: list[int] = []
    end = None
    for number in sorted(range(len(wanted)), key=lambda number: wanted[number].span[:2]):
        (file, offset, length), alone = wanted[number].span, in_place and wanted[number].into is not None
        if run and (alone or (file, offset) != end):
            yield run
            run = []
        run.append(number)
        end = None if alone or length is None else (file, offset + length)
    if run:
        yield run


def _joined(run: list[Wanted]) -> Span:
    first = run[0].span
    return first if len(run) == 1 else first._replace(length=sum(one.span.length or 0 for one in run))


def _split(run: list[Wanted], data: memoryview) -> list[Stored]:
    """What a short file lacks stays out, and fails its checksum."""
    start = run[0].span.offset
    return [Stored.of(data[one.span.offset - start :][: one.span.length]) for one in run]


def _fill(file: io.FileIO, buffer: np.ndarray | bytearray) -> memoryview:
    """As much of the buffer as the file fills."""
    view, filled = memoryview(buffer), 0  # type: ignore[arg-type]
    while filled < len(view) and (count := file.readinto(view[filled:])):
        filled += count
    return view[:filled]
