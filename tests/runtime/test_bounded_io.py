"""The bounds on a stream of jobs, and how it ends."""

import concurrent.futures
import math
import threading
import time

import pytest

from MaxText.runtime.concurrency.bounded_io import BoundedIO
from MaxText.runtime.concurrency.progress import Progress

MIB = 2**20


class Storage:
    """Takes a moment for each item, and notes the most that it ever had in hand."""

    def __init__(self, broken=None):
        self.lock, self.broken = threading.Lock(), broken
        self.open, self.most, self.done = 0, 0, []

    def begin(self):
        with self.lock:
            self.open += 1
            self.most = max(self.most, self.open)

    def end(self, item):
        time.sleep(0.002)
        with self.lock:
            self.open -= 1
            self.done.append(item)
        if item == self.broken:
            raise OSError(f"item {item}")

    def blocking(self, batch):
        self.begin()
        self.end(*batch)


def items(count, nbytes=4 * MIB):
    return ((nbytes, number) for number in range(count))


@pytest.mark.parametrize(("memory", "most"), [(MIB, 1), (13 * MIB, 3)])
def test_every_item_is_done_once_within_the_memory(memory, most):
    storage, progress = Storage(), Progress()
    BoundedIO("test", memory, 8, math.inf, progress).run(items(50), storage.blocking)
    assert sorted(storage.done) == list(range(50))
    assert storage.most <= most
    assert progress.done_bytes == 200 * MIB


def test_all_threads_work_at_once():
    together = threading.Barrier(4, timeout=60)
    BoundedIO("test", 16 * MIB, 4, math.inf, Progress()).run(items(12), lambda _: together.wait() and None)
    assert not together.broken


def test_all_threads_start_before_the_storage_has_shown_its_speed():
    together, first = threading.Barrier(64, timeout=60), set()

    def work(batch):
        if (thread := threading.current_thread()) not in first:
            first.add(thread)
            together.wait()

    BoundedIO("test", 2**32, 64, 600, Progress(), 16 * MIB).run(items(512, 8 * MIB), work)
    assert len(first) == 64


def test_an_error_stops_the_stream_and_is_raised_when_nothing_runs():
    storage = Storage(broken=5)
    with pytest.raises(OSError, match="item 5"):
        BoundedIO("test", 16 * MIB, 4, math.inf, Progress()).run(items(10**9), storage.blocking)
    assert storage.open == 0


def test_an_error_in_the_items_or_a_cancelled_phase_ends_it_too():
    def failing():
        yield from items(9)
        raise KeyError("no more")

    storage, progress = Storage(), Progress()
    with pytest.raises(KeyError):
        BoundedIO("test", 8 * MIB, 4, math.inf, progress).run(failing(), storage.blocking)
    assert storage.open == 0
    with pytest.raises(concurrent.futures.CancelledError):
        BoundedIO("test", 8 * MIB, 4, math.inf, progress).run(
            items(10**9), lambda _: setattr(progress, "cancelled", True)
        )
