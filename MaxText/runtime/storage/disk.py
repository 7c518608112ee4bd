"""The backend for file systems: a disk, NFS, Lustre, or a mounted bucket."""

import contextlib
import errno
import glob
import io
import os
import pathlib
import re
import shutil
import stat
import urllib.request
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Self

from ..concurrency.bounded_io import for_each
from ..errors import UsageError
from ..log import logger
from .location import Buffer, Capabilities, Location

PARTIAL_SUFFIX = ".maxtext-partial"


def parse(text: str) -> "DiskLocation":
    if text.startswith("file://"):
        host, slash, path = text.removeprefix("file://").partition("/")
        if host not in ("", "localhost"):
            raise UsageError(f"{text} names the host {host!r}; write file:///ABSOLUTE/PATH.")
        text = urllib.request.url2pathname(slash + path)
    if os.name != "nt" and (re.match(r"[A-Za-z]:[\\/]", text) or "\\" in text):
        raise UsageError(
            f"{text} has a drive letter or a backslash, but this is not Windows. Use forward slashes "
            "(under WSL, C:\\runs is /mnt/c/runs)."
        )
    return DiskLocation(os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/"))


class DiskLocation(Location):
    capabilities = Capabilities(
        file_system=True,
        reads_in_place=True,
        writes_in_place=True,
        chunk_bytes=4 * 2**20,  # a larger one would leave the CPU's cache before it is checked
        file_bytes=32 * 2**20,
        read_streams=min(32, max(8, 2 * (os.cpu_count() or 1))),
        write_streams=8,  # most of them are waiting for fsync
    )

    def __str__(self) -> str:
        return self.path

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read_bytes(self, most: int | None = None) -> bytes:
        with self.open() as file:
            too_large = most is not None and os.fstat(file.fileno()).st_size > most
            return file.read(most + 1 if most is not None and too_large else -1)

    def read_range(self, offset: int, length: int) -> memoryview:
        with self.open() as file:
            file.seek(offset)
            return memoryview(file.read(length))

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> int:
        filled = 0
        with io.FileIO(self.path) as file:
            file.seek(offset)
            for buffer in buffers:
                view = memoryview(buffer)
                while view and (count := file.readinto(view)):
                    view, filled = view[count:], filled + count
        return filled

    def kvstore_spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self.path}/"}

    def exists(self) -> bool:
        return bool(self._mode())

    def _mode(self, follow_symlinks: bool = True) -> int:
        """0 if it is missing. Unlike `os.path`, this does not take a look that has failed for that."""
        try:
            return os.stat(self.path, follow_symlinks=follow_symlinks).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def size(self) -> int:
        return os.path.getsize(self.path)

    def version(self) -> object:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # `cp -p` and tar set the first time

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> dict[str, int]:
        """A link counts as a file, wherever it leads."""
        found = {}
        for folder, subfolders, names in self._walk():
            for name in names + [name for name in subfolders if os.path.islink(os.path.join(folder, name))]:
                path = os.path.join(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    size = (os.stat if os.path.isfile(path) else os.lstat)(path).st_size
                    found[os.path.relpath(path, self.path).replace(os.sep, "/")] = size
        return found

    def _walk(self) -> Iterator[tuple[str, list[str], list[str]]]:
        def unless_absent(error: OSError) -> None:
            """By itself, os.walk takes a folder that it cannot list for an empty one."""
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        return os.walk(self.path, onerror=unless_absent)

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def glob(self) -> list[Self]:
        # A folder that exists is meant literally, brackets and all: it may be the working folder.
        root = next(filter(os.path.isdir, pathlib.Path(self.path).parents), self.path)
        pattern = os.path.join(glob.escape(str(root)), os.path.relpath(self.path, root))
        paths = [self.path] if os.path.isfile(self.path) else glob.glob(pattern, recursive=True)
        return sorted(type(self)(path.replace(os.sep, "/")) for path in paths if os.path.isfile(path))

    def write_bytes(self, data: bytes) -> None:
        self.parent.make_folder()
        partial = DiskLocation(f"{self.path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        try:
            partial.create([data])
            partial.rename(self)
        except OSError:
            with contextlib.suppress(OSError):
                partial.remove()
            raise

    def create(self, parts: Iterable[Buffer]) -> None:
        os.makedirs(self.parent.path, exist_ok=True)
        with open(self.path, "xb", buffering=2**18) as file:  # which larger parts bypass
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())

    def copy_to(self, target: Self) -> None:
        os.makedirs(target.parent.path, exist_ok=True)
        shutil.copyfile(self.path, target.path, follow_symlinks=False)
        target.sync()

    def share_to(self, target: Self) -> None:
        os.makedirs(target.parent.path, exist_ok=True)
        os.utime(self.path)  # scratch disks are purged by the age of each file
        os.link(os.path.realpath(self.path), target.path)  # Linux would link a symbolic link itself

    def remove(self) -> None:
        if os.path.isdir(self.path) and not self.is_link:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path)
        else:
            self.remove_file()

    def remove_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path)

    def check_for_run(self) -> None:
        if self._mount_type() in ("fuse.gcsfuse", "fuse"):  # GKE's driver gives no subtype
            logger.warning(
                "The checkpoint folder seems to be on a gcsfuse mount; its gs:// address is the safer way "
                "there. Unless it is mounted with --implicit-dirs --metadata-cache-ttl-secs=0 (on GKE: "
                "implicit-dirs,metadata-cache:ttl-secs:0), and without a list cache, it can hide steps and "
                "newer launches."
            )

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self._mode(follow_symlinks=False))

    @property
    def is_write_protected(self) -> bool:
        """By the mode of any folder in it, which says what its owner wants even to a job that runs as
        root."""
        refusing = (type(self)(folder) for folder, _, _ in self._walk() if not _may_write(folder))
        return any(folder.exists() for folder in refusing)  # A running job may have just removed it.

    def file_id(self) -> object:
        status = os.lstat(self.path)
        return (status.st_dev, status.st_ino) if status.st_nlink > 1 else self

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def renames_folders(self) -> bool:
        # Trying proves nothing: gcsfuse may rename a small folder, but no large one.
        if self._mount_type().partition(".")[0] == "fuse":
            return False
        (self / "before" / "file").write_bytes(b"")
        try:
            (self / "before").rename(self / "after")
        except OSError:
            return False
        finally:
            self.remove()
        return True

    def _mount_type(self) -> str:
        table = pathlib.Path("/proc/self/mounts")
        if not table.exists():
            return ""
        path = pathlib.Path(self.path).resolve()
        mounts = [line.split()[1:3] for line in table.read_text(errors="replace").splitlines()]
        above = [(len(at), kind) for at, kind in mounts if path.is_relative_to(at.replace("\\040", " "))]
        return max(reversed(above), key=lambda mount: mount[0])[1] if above else ""

    def rename(self, target: Self) -> None:
        os.replace(self.path, target.path)
        for folder in {self.parent.path, target.parent.path}:
            _sync(folder)

    def make_folder(self, mode: int | None = None) -> None:
        if os.path.isdir(self.path):
            return
        if self.parent != self:
            self.parent.make_folder()
        os.makedirs(self.path, 0o777 if mode is None else mode, exist_ok=True)
        _sync(self.parent.path)

    def sync(self) -> None:
        if os.path.isdir(self.path):
            _sync(self.path)
        elif not self.is_link:
            with open(self.path, "rb+" if os.name == "nt" else "rb") as file:
                os.fsync(file.fileno())

    def sync_folders(self) -> None:
        for_each([folder for folder, _, _ in self._walk()], _sync)

    def forget_cached(self) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), self.open() as file:  # the read that follows will report it
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _may_write(folder: str) -> bool:
    return bool(DiskLocation(folder)._mode() & 0o222) and os.access(folder, os.W_OK)


def _sync(folder: str) -> None:
    """Makes a folder's list of names durable. Windows cannot open a folder, and journals it anyway."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts have nothing to sync
            raise
    finally:
        os.close(descriptor)
