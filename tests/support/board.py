"""A job whose processes are threads, which meet on a board in memory."""

import collections
import concurrent.futures
import json
import threading

from MaxText.runtime.concurrency import threads
from MaxText.runtime.job.agreement import Channel, Seat
from MaxText.runtime.job.board import Board


class MemoryBoard(Board):
    """`calls` counts the requests of each kind."""

    def __init__(self):
        self.entries, self.calls = {}, collections.Counter()
        self._changed = threading.Condition()

    def post(self, key, value, replace=False):
        with self._changed:
            self.calls["post"] += 1
            if replace or key not in self.entries:
                self.entries[key] = json.dumps(value)
                self._changed.notify_all()

    def peek(self, key):
        with self._changed:
            self.calls["peek"] += 1
            return json.loads(self.entries.get(key, "null"))

    def wait(self, key):
        with self._changed:
            self.calls["wait"] += 1
            return json.loads(self._changed.wait_for(lambda: self.entries.get(key)))

    def by_process(self, folder):
        with self._changed:
            self.calls["by_process"] += 1
            return {int(key.rpartition("/")[2]): json.loads(self.entries[key]) for key in self._below(folder)}

    def clear(self, key):
        with self._changed:
            self.calls["clear"] += 1
            for below in [key, *self._below(key)]:
                self.entries.pop(below, None)

    def _below(self, folder):
        return [key for key in self.entries if key.startswith(f"{folder}/")]


def on_threads(count, function, timeout=120, board=None):
    """What `function(channel)` returns or raises on each of `count` processes."""
    board, members = board or MemoryBoard(), tuple(range(count))
    tasks = [threads.start("a process", function, Channel(timeout, Seat(x, members, board))) for x in members]
    assert not concurrent.futures.wait(tasks, 300).not_done, "The job hangs."
    return [task.exception() or task.result() for task in tasks]
