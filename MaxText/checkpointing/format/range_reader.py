"""Reading a step's files, and telling damage from storage that fails.

Spans that follow each other share a request, and on a disk a chunk is read straight into its final place.
"""

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import DamageError, StorageError
from ...runtime.storage import Location, SetUpError
from .manifest import MAX_FILE_BYTES, is_inside
from .zarr import CHECKSUM_BYTES, Stored

T = TypeVar("T")

_TRANSIENT = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ECONNRESET, errno.ENODEV}
_RETRY_SECONDS = (0.2, 0.5, 1.0)


class Span(NamedTuple):
    """Bytes of a file in a tree's folder. A length of None means all of them."""

    file: str
    offset: int = 0
    length: int | None = None


class Wanted(NamedTuple):
    what: str
    """For messages."""
    span: Span
    most_bytes: int
    into: np.ndarray | None = None
    """Bytes that may take the value's body, if it has just that size."""


def reading(what: str, read: Callable[[], T]) -> T:
    """Runs a read, and retries what is transient. Only a file that is absent counts as damage here."""
    delays = iter(_RETRY_SECONDS)
    while True:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise DamageError(f"{what} is missing") from error
        except DamageError as error:
            raise DamageError(f"{what}: {error}") from error
        except SetUpError:
            raise
        except OSError as error:
            if error.errno not in _TRANSIENT or (delay := next(delays, None)) is None:
                raise StorageError(f"Could not read {what}: {error}") from error
            time.sleep(delay)


def twice_if_damaged(read: Callable[[], T], files: Callable[[], Sequence[Location]]) -> T:
    """Damage sets a step aside, and a bit can flip on its way here. So damage must show in a second reading,
    for which this machine forgets what it has of the `files`."""
    try:
        return read()
    except DamageError:
        for file in files():
            file.forget_cached()
    return read()


def read_small_file(folder: Location, path: str, check: Callable[[bytes], T]) -> T:
    """What `check` makes of a whole file. It raises `DamageError` if the bytes are wrong."""

    def read() -> T:
        if len(data := (folder / path).read_bytes(MAX_FILE_BYTES)) > MAX_FILE_BYTES:
            raise DamageError("it is larger than any that we write")
        return check(data)

    return twice_if_damaged(lambda: reading(path, read), lambda: [folder / path])


def fetch(folder: Location, wanted: Sequence[Wanted]) -> list[Stored]:
    """The values as they are stored. What a short file lacks stays out, and so fails its checksum."""
    for one in wanted:
        if not is_inside(one.span.file):
            raise DamageError(f"{one.what} claims to lie in {one.span.file!r}, which is outside the step")
        _check_size(one, one.span.length or 0)
    in_place = folder.capabilities.reads_in_place
    found: dict[int, Stored] = {}

    def read_run(numbers: list[int]) -> None:
        run = [wanted[number] for number in numbers]
        found.update(zip(numbers, _read(folder / run[0].span.file, run, in_place), strict=True))

    runs = list(_runs(wanted, in_place))
    if in_place or len(runs) < 2:
        for numbers in runs:
            read_run(numbers)
    else:
        for_each(runs, read_run)
    return [found[number] for number in range(len(wanted))]


def _read(file: Location, run: list[Wanted], in_place: bool) -> list[Stored]:
    first, (_, start, length) = run[0], run[0].span
    if length is None and in_place:
        _check_size(first, length := reading(first.what, file.size))
        run = [first._replace(span=first.span._replace(length=length))]
    if length is None:
        data = reading(first.what, lambda: file.read_bytes(first.most_bytes))
        _check_size(first, len(data))
        return [Stored.of(data)]
    if in_place and first.into is not None and first.into.nbytes + CHECKSUM_BYTES == length:
        body, tail = memoryview(first.into), memoryview(bytearray(CHECKSUM_BYTES))  # type: ignore[arg-type]
        filled = reading(first.what, lambda: file.read_into(start, [body, tail]))
        return [Stored(body[:filled], tail[: max(0, filled - len(body))])]
    joined = reading(first.what, lambda: file.read_range(start, sum(one.span.length or 0 for one in run)))
    return [Stored.of(joined[one.span.offset - start :][: one.span.length]) for one in run]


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
