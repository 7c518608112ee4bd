"""What a storage backend provides. Its failures are `OSError`s, whatever library it uses."""

import abc
import dataclasses
import errno
import functools
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, ClassVar, Self

import google_crc32c

from ..concurrency.bounded_io import for_each
from ..concurrency.progress import Progress
from ..errors import UsageError

Buffer = Any
"""Contiguous bytes: `bytes`, a `memoryview`, or a flat NumPy array of uint8."""

_BLOCK_BYTES = 2**18  # `read` allocates all of it even for a small file, and on each thread


class SetUpError(UsageError, PermissionError):
    """The storage cannot be used until a person changes credentials, a bucket or a server. The message says
    what to change."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a kind of storage can do, and the sizes that keep it busy."""

    file_system: bool
    """Whether `path` means something to the operating system, which can then append, map, link and rename,
    and knows the free space."""
    reads_in_place: bool
    """Whether `read_into` fills the caller's memory without a copy of its own."""
    writes_in_place: bool
    """Whether `create` passes the caller's memory on piece by piece, instead of holding the whole file."""
    chunk_bytes: int
    """What one read should fetch."""
    file_bytes: int
    """What one data file should hold."""
    read_streams: int
    write_streams: int


@dataclasses.dataclass(frozen=True, order=True)
class Location(abc.ABC):
    """A file or folder, which need not exist. `path` is absolute and has forward slashes."""

    path: str
    capabilities: ClassVar[Capabilities]

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.path.rpartition("/")[0] or "/")

    # Reading

    @abc.abstractmethod
    def open(self) -> BinaryIO:
        """Opens the file for reading; the result can seek."""

    @abc.abstractmethod
    def read_bytes(self, most: int | None = None) -> bytes:
        """The whole file. A backend that knows the size for free stops one byte after `most`."""

    @abc.abstractmethod
    def read_range(self, offset: int, length: int) -> memoryview:
        """Fewer bytes, or a `DamageError`, if the file ends before."""

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> int:
        """Fills the buffers in turn, as far as the file goes, and returns how many bytes that was."""
        data, filled = self.read_range(offset, sum(map(len, buffers))), 0
        for buffer in buffers:
            part = data[filled : filled + len(buffer)]
            memoryview(buffer)[: len(part)] = part
            filled += len(part)
        return filled

    @abc.abstractmethod
    def kvstore_spec(self) -> dict[str, Any]:
        """This folder as a TensorStore key-value store, through which other writers' arrays are read."""

    # Looking

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def version(self) -> object:
        """Something that changes whenever the file does, as JSON. Caches are keyed by its `repr`."""

    def crc32c(self) -> int:
        """The checksum of the whole file. A backend that knows it reads nothing."""
        with self.open() as file:
            return functools.reduce(google_crc32c.extend, iter(lambda: file.read(_BLOCK_BYTES), b""), 0)

    @abc.abstractmethod
    def children(self) -> list[str]:
        """The names directly inside this folder, sorted; none if it is missing or a file."""

    def entries(self) -> list[str]:
        """As `children`, by one listing. In a bucket, a folder that was emptied may be among them."""
        return self.children()

    @abc.abstractmethod
    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def glob(self) -> list[Self]:
        """The files that this path matches as a pattern, sorted."""

    # Changing

    @abc.abstractmethod
    def write_bytes(self, data: bytes) -> None:
        """Replaces the file in one step, durably, creating its folders."""

    @abc.abstractmethod
    def create(self, parts: Iterable[Buffer]) -> None:
        """Writes a new file and its folders, or raises `FileExistsError`. `sync_folders` completes it."""

    def append(self, data: bytes) -> None:
        """Adds to a file in one step, durably. Where it can, a backend sends only the new bytes."""
        self.write_bytes(self.read_bytes() + data)

    @abc.abstractmethod
    def copy_to(self, target: Self) -> None:
        """Copies a file within the same storage, on the server if it can. `sync_folders` completes it."""

    @abc.abstractmethod
    def share_to(self, target: Self) -> None:
        """Gives the new file `target` this file's bytes at the least cost: by a hard link on a disk, and by
        a copy on the server in a bucket. Either can then be deleted alone, and the new one's modification
        time is now. `sync_folders` completes it.

        Raises:
            FileNotFoundError: this file is missing.
            FileExistsError: `target` exists. (A bucket may let it pass if it holds the same bytes.)
            OSError: the storage cannot do it, as across two disks or on a mount without links.
        """

    @abc.abstractmethod
    def remove(self) -> None:
        """Deletes the file, or the folder with all in it. It is no error if there is none."""

    @abc.abstractmethod
    def remove_file(self) -> None:
        """As `remove`, for what is known to be a file."""

    def remove_files(self, names: Iterable[str], progress: Progress | None = None) -> None:
        """Deletes these files below this folder, in no order and with as few requests as it can."""
        for_each(names, lambda name: (self / name).remove_file(), progress)

    @abc.abstractmethod
    def check_for_run(self) -> None:
        """Warns of what will cost a run here dearly. This is a free name, which may be used for trials.

        Raises:
            SetUpError: a run could not keep its promises on this storage.
        """

    # What only file systems have. The defaults are those of a bucket.

    @property
    def is_link(self) -> bool:
        return False

    @property
    def is_write_protected(self) -> bool:
        return False

    def file_id(self) -> object:
        """Equal for two names of one stored file, which take its space only once."""
        return self

    def free_bytes(self) -> int | None:
        """None if there is no limit."""
        return None

    def renames_folders(self) -> bool:
        """Whether a folder here is renamed in one step. This is a free name, which may be used to try it."""
        return False

    def rename(self, target: Self) -> None:
        """Moves a file or folder in one step, durably."""
        raise OSError(errno.ENOTSUP, f"{self} cannot be renamed")

    def make_folder(self, mode: int | None = None) -> None:  # noqa: B027
        """Creates this folder and those above it, durably. `mode` is for this one, as in `os.mkdir`."""

    def sync(self) -> None:  # noqa: B027
        """Makes a file that was written by other means durable, or a folder's list of names."""

    def sync_folders(self) -> None:  # noqa: B027
        """Makes the names of all files below this folder durable."""

    def forget_cached(self) -> None:  # noqa: B027
        """Makes the next read of this file go to the storage, and not to this machine's memory of it."""
