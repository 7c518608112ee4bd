"""What an operation costs this process: time, bytes, requests and memory, all seen from outside it."""

import contextlib
import ctypes
import gc
import os
import pathlib
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import tensorstore as ts

from ...runtime.concurrency import threads
from ...runtime.storage import Location
from .results.report import Cost

T = TypeVar("T")

_SAMPLE_SECONDS = 0.02
_NEARLY_ALL = 0.99


class Traffic(NamedTuple):
    nbytes: int
    requests: int


class Counters(Protocol):
    source: str

    def total(self, writing: bool) -> Traffic:
        """This process's traffic so far, in one direction."""


class SystemCalls:
    """For a file system. The kernel counts for every library alike, whatever the page cache holds."""

    source = "/proc/self/io: read and write system calls"

    def __init__(self) -> None:
        self._file = os.open("/proc/self/io", os.O_RDONLY)
        self._own = Traffic(0, 0)

    def total(self, writing: bool) -> Traffic:
        text, own = os.pread(self._file, 4096, 0), self._own
        self._own = Traffic(own.nbytes + len(text), own.requests + 1)  # looking is a read too
        counts = {name: int(value) for name, value in re.findall(rb"(\w+): (\d+)", text)}
        if writing:
            return Traffic(counts[b"wchar"], counts[b"syscw"])
        return Traffic(counts[b"rchar"] - own.nbytes, counts[b"syscr"] - own.requests)


class BucketRequests:
    source = "TensorStore's metrics, which leave out the listings and small files that go through gcsfs"

    def total(self, writing: bool) -> Traffic:
        nbytes = _metric("/tensorstore/kvstore/gcs/" + ("bytes_written" if writing else "bytes_read"))
        return Traffic(nbytes, _metric("/tensorstore/http/request_started"))


def _metric(name: str) -> int:
    return sum(
        entry["value"]
        for metric in ts.experimental_collect_matching_metrics(name)
        for entry in metric["values"]
    )


def measure(
    counters: Counters,
    writing: bool,
    line_up: Callable[[], None],
    start: Callable[[], T],
    finish: Callable[[T], object],
) -> tuple[T, Cost]:
    """Runs `start`, which is the pause, then `finish` on its result. `line_up` waits for all hosts."""
    resident = _reset_peak_memory()
    line_up()
    before, done = counters.total(writing), threading.Event()
    began = time.perf_counter()

    def watch() -> list[tuple[float, int]]:
        seen = []
        while not done.wait(_SAMPLE_SECONDS):
            seen.append((time.perf_counter() - began, counters.total(writing).nbytes - before.nbytes))
        return seen

    watcher = threads.start("sampling traffic", watch)
    try:
        result = start()
        pause = time.perf_counter() - began
        finish(result)
        seconds = time.perf_counter() - began
    finally:
        done.set()
    seen, after = watcher.result(), counters.total(writing)
    moved = after.nbytes - before.nbytes
    transfer = min([seconds, *(when for when, nbytes in seen if nbytes >= _NEARLY_ALL * moved)])
    peak = max(0, _memory("VmHWM") - resident)
    return result, Cost(seconds, pause, transfer, moved, after.requests - before.requests, peak)


def _reset_peak_memory() -> int:
    """Returns what is resident. Freed heap goes back first, or the next contender would use it unseen."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def _memory(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def evict(folder: Location) -> None:
    """Drops a folder's files from this machine's page cache, and nothing else."""
    for name in folder.files():
        with open((folder / name).path, "rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
