"""Our save and restore beside stock Orbax's, the disk and a bare copy, each in fresh processes."""

import concurrent.futures
import contextlib
import functools
import os
import shutil
import time

from .workers import Record, Setting, require, work

_STREAMS, _BLOCK_BYTES = 8, 2**22
_DISK_BYTES = {"small": 2**25, "full": 4 * 2**30, "large": 20 * 2**30}


def contend(name: str, setting: Setting, record: Record) -> None:
    digests = []

    def take(figures: dict) -> None:
        digests.extend([figures.pop("digest")] if "digest" in figures else [])
        record(figures)

    try:
        work("timing", setting, take, "save", name)
        if name in ("ours", "orbax"):
            work("timing", setting, take, "restore", name)
            require(digests[-1] == digests[-2], f"{name} restored another state.")
    finally:
        shutil.rmtree(setting.folder / "timed", ignore_errors=True)


def disk(setting: Setting, record: Record) -> None:
    nbytes, block = _DISK_BYTES[setting.size], os.urandom(_BLOCK_BYTES)
    files = [setting.folder / f"plain-{number}" for number in range(_STREAMS)]

    def write(path: os.PathLike) -> None:
        with open(path, "wb") as file:
            for _ in range(nbytes // _STREAMS // _BLOCK_BYTES):
                require(time.monotonic() < setting.deadline, "The time is up.")
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read(path: os.PathLike) -> None:
        buffer = bytearray(_BLOCK_BYTES)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                require(time.monotonic() < setting.deadline, "The time is up.")

    for move in (write, read):
        started = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(_STREAMS) as pool:
            list(pool.map(move, files))
        record({f"{move.__name__}_bytes_per_second": nbytes / (time.perf_counter() - started)})
    for path in files:
        path.unlink()


PARTS = {
    "snapshot": functools.partial(contend, "snapshot"),
    "orbax": functools.partial(contend, "orbax"),
    "disk": disk,
    "ours": functools.partial(contend, "ours"),
    "copy": functools.partial(contend, "copy"),
}


def aims(parts: dict[str, dict]) -> dict[str, dict]:
    """Those for which there are figures."""

    def pause(part: str, save: str) -> float:
        return parts[part][f"{save}_save"]["pause_seconds"]

    def restore_over_floor() -> float:
        reading = parts["ours"]["state_bytes"] / parts["disk"]["read_bytes_per_second"]
        return parts["ours"]["restore"]["seconds"] / (reading + parts["copy"]["to_device_seconds"])

    wanted = {
        "seconds of pause with the snapshot": (
            0.05,
            lambda: max(pause("snapshot", x) for x in ("first", "second")),
        ),
        "the first pause over the second": (1.5, lambda: pause("ours", "first") / pause("ours", "second")),
        "the second pause over a bare copy": (1.2, lambda: pause("ours", "second") / pause("copy", "second")),
        "the restore over a plain read and a bare copy": (1.3, restore_over_floor),
    }
    found = {}
    for name, (most, figure) in wanted.items():
        with contextlib.suppress(KeyError):
            found[name] = {"value": figure(), "at_most": most, "met": figure() <= most}
    return found
