"""Files and folders on a disk or in a bucket, behind one small interface.

Array bytes do not pass through here: see `Location.kvstore_spec()`, which TensorStore takes.
Failures are `OSError`s on both kinds of storage.
"""

import abc
import contextlib
import dataclasses
import errno
import functools
import glob
import os
import pathlib
import re
import shutil
import urllib.request
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO, Self

from ..errors import UsageError

PARTIAL_SUFFIX = ".maxtext-partial"


def is_lasting(error: OSError) -> bool:
    """Whether a failed write needs a person, rather than another try."""
    kinds = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
    numbers = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG, errno.ELOOP)
    return isinstance(error, kinds) or error.errno in numbers


def locate(where: "str | os.PathLike[str] | Location") -> "Location":
    """Parses a path as people write it: relative, with `~`, as `file://` or as `gs://`."""
    if isinstance(where, Location):
        return where
    text = os.fspath(where)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    if text.startswith("gs:/"):  # pathlib collapses the two slashes
        path = "/".join(part for part in text[3:].split("/") if part)
        if not path or {".", ".."} & set(path.split("/")):
            raise UsageError(f"{text} is not a place in a bucket; write gs://BUCKET/FOLDER.")
        return BucketLocation(path)
    if text.startswith("file://"):
        host, slash, path = text.removeprefix("file://").partition("/")
        if host not in ("", "localhost"):
            raise UsageError(f"{text} names the host {host!r}; write file:///ABSOLUTE/PATH.")
        text = urllib.request.url2pathname(slash + path)
    elif scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", text):
        raise UsageError(
            f"{text}: {scheme[1]}:// is not supported. Use gs://, or a folder on a file system that all "
            "hosts share (NFS, Lustre, FSx)."
        )
    if os.name != "nt" and (re.match(r"[A-Za-z]:[\\/]", text) or "\\" in text):
        raise UsageError(
            f"{text} has a drive letter or a backslash, but this is not Windows. Use forward slashes "
            "(under WSL, C:\\runs is /mnt/c/runs)."
        )
    return DiskLocation(os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))


@dataclasses.dataclass(frozen=True, order=True)
class Location(abc.ABC):
    """A file or folder, which need not exist. `path` is absolute and has forward slashes."""

    path: str

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.path.rpartition("/")[0] or "/")

    @property
    def is_bucket(self) -> bool:
        return isinstance(self, BucketLocation)

    @property
    def is_link(self) -> bool:
        return not self.is_bucket and os.path.islink(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abc.abstractmethod
    def open(self) -> BinaryIO:
        """Opens the file for reading; the result can seek."""

    @abc.abstractmethod
    def write_bytes(self, data: bytes) -> None:
        """Replaces the file in one step, durably, creating its folders."""

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def children(self) -> list[str]:
        """The names directly inside this folder; none if it is missing or a file."""

    @abc.abstractmethod
    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""

    @abc.abstractmethod
    def glob(self) -> list[Self]:
        """The files that this path matches as a pattern, sorted."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def remove(self) -> None:
        """Deletes the file, or the folder with all in it. It is no error if there is none."""

    @abc.abstractmethod
    def remove_file(self) -> None:
        """As `remove`, for what is known to be a file."""

    @abc.abstractmethod
    def copy_to(self, target: Self) -> None:
        """Copies a file within the same storage; a bucket does so on the server."""

    @abc.abstractmethod
    def kvstore_spec(self) -> dict[str, Any]:
        """This folder as a TensorStore key-value store."""


class DiskLocation(Location):
    """A place in the file system, mounted buckets included."""

    def __str__(self) -> str:
        return self.path

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def write_bytes(self, data: bytes) -> None:
        self.parent.make_folder()
        partial = DiskLocation(f"{self.path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        try:
            with open(partial.path, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self)
        except OSError:
            with contextlib.suppress(OSError):
                partial.remove()
            raise

    def exists(self) -> bool:
        # Unlike os.path.exists, this does not take "permission denied" for "missing".
        try:
            os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def size(self) -> int:
        return os.path.getsize(self.path)

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> dict[str, int]:
        found = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                path = os.path.join(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    found[os.path.relpath(path, self.path).replace(os.sep, "/")] = os.path.getsize(path)
        return found

    def glob(self) -> list[Self]:
        # A folder that exists is meant literally, brackets and all: it may be the working folder.
        root = next(filter(os.path.isdir, pathlib.Path(self.path).parents), self.path)
        pattern = os.path.join(glob.escape(str(root)), os.path.relpath(self.path, root))
        paths = [self.path] if os.path.isfile(self.path) else glob.glob(pattern, recursive=True)
        return sorted(type(self)(path.replace(os.sep, "/")) for path in paths if os.path.isfile(path))

    def make_folder(self) -> None:
        if os.path.isdir(self.path):
            return
        if self.parent != self:
            self.parent.make_folder()
        os.makedirs(self.path, exist_ok=True)
        self.parent.sync()

    def remove(self) -> None:
        if os.path.isdir(self.path) and not self.is_link:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path)
        else:
            self.remove_file()

    def remove_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path)

    def copy_to(self, target: Self) -> None:
        target.parent.make_folder()
        shutil.copyfile(self.path, target.path)

    def kvstore_spec(self) -> dict[str, Any]:
        # No two writers share a file name, so we can do without locks, which many cluster file systems lack.
        return {"driver": "file", "path": f"{self.path}/", "file_io_locking": {"mode": "none"}}

    def folders(self) -> list[Self]:
        """This folder and all below it."""
        return [type(self)(folder.replace(os.sep, "/")) for folder, _, _ in os.walk(self.path)]

    def rename(self, target: Self) -> None:
        """Moves a file or folder in one step, durably."""
        os.replace(self.path, target.path)
        for folder in {self.parent, target.parent}:
            folder.sync()

    def sync(self) -> None:
        """Makes this folder's list of names durable. Windows cannot open a folder, and journals it anyway."""
        if os.name == "nt":
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts have nothing to sync
                raise
        finally:
            os.close(descriptor)


@functools.cache
def _buckets() -> Any:
    try:
        import gcsfs
    except ImportError:
        raise UsageError("gs:// paths need gcsfs: install this package with its [gcs] extra.") from None
    anonymous = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
    # Other processes write here too, so no listing may be remembered.
    return gcsfs.GCSFileSystem(use_listings_cache=False, cache_timeout=0, **anonymous)


class BucketLocation(Location):
    """A place in Google Cloud Storage; `path` is BUCKET/NAME. gcsfs retries what is transient."""

    def __str__(self) -> str:
        return f"gs://{self.path}"

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        client = _buckets()
        try:
            yield client
        except Exception as error:
            # gcsfs reports 403 as a plain OSError, and 401 as an error of its own.
            if str(error).startswith("Forbidden") or getattr(error, "code", None) == 401:
                raise PermissionError(errno.EACCES, str(error)) from error
            if isinstance(error, OSError):
                raise
            raise OSError(f"{self}: {error}") from error

    def open(self) -> BinaryIO:
        with self._client() as client:
            return client.open(self.path, "rb")

    def read_bytes(self) -> bytes:
        with self._client() as client:
            return client.cat_file(self.path)

    def write_bytes(self, data: bytes) -> None:
        with self._client() as client:
            client.pipe_file(self.path, data)

    def exists(self) -> bool:
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        with self._client() as client:
            return int(client.info(self.path)["size"])

    def children(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            paths = {path.rstrip("/") for path in client.ls(self.path, detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path})
        return []

    def files(self) -> dict[str, int]:
        prefix = f"{self.path}/"
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return {
                path.removeprefix(prefix): int(info["size"])
                for path, info in client.find(self.path, detail=True).items()
                if path.startswith(prefix) and not path.endswith("/")
            }
        return {}

    def glob(self) -> list[Self]:
        with self._client() as client:
            found = client.glob(self.path, detail=True)
        return sorted(type(self)(path) for path, info in found.items() if info["type"] == "file")

    def make_folder(self) -> None:
        """Folders in a bucket exist through the objects in them."""

    def remove(self) -> None:
        # By exact name: gcsfs's recursive removal reads brackets as a pattern.
        for file in [self / name for name in self.files()] or [self]:
            file.remove_file()

    def remove_file(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            client.rm_file(self.path)

    def copy_to(self, target: Self) -> None:
        with self._client() as client:
            client.cp_file(self.path, target.path)

    def kvstore_spec(self) -> dict[str, Any]:
        bucket, _, prefix = self.path.partition("/")
        return {"driver": "gcs", "bucket": bucket, "path": f"{prefix}/" if prefix else ""}
