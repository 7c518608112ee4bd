"""What runs inside Ray: each worker has one child, and obeys the launcher. `ray_driver` has the protocol.

A worker never imports JAX, so the accelerators are its child's.
"""

import contextlib
import dataclasses
import functools
import os
import queue
import signal
import socket
import sys
import threading
import time
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.jax import JaxConfig
from ray.util import tpu

from ..runtime.errors import EXIT_PREEMPTED
from .child import Child

Seat = tuple[str, int]
"""A group of workers, by the address of its coordinator, and a rank in it."""
Message = dict[str, Any]

_TICK_SECONDS = 0.2
_ANSWER_SECONDS = 15.0

_is_dismissed, _is_resizing, _is_done = threading.Event(), threading.Event(), threading.Event()


class LaunchEndedError(Exception):
    """Makes Ray form the next group of workers."""


class Hub:
    """An actor beside the launcher. It holds the messages that either side has not fetched yet."""

    def __init__(self) -> None:
        self._news: list[tuple[Seat | None, Message]] = []
        self._orders: dict[Seat, list[Message]] = {}

    def for_worker(self, seat: Seat | None, news: list[Message]) -> list[Message]:
        self._news += [(seat, each) for each in news]
        return self._orders.pop(seat, []) if seat else []

    def for_launcher(self, orders: list[tuple[Seat, Message]]) -> list[tuple[Seat | None, Message]]:
        for seat, order in orders:
            self._orders.setdefault(seat, []).append(order)
        news, self._news = self._news, []
        return news


def serve(config: dict[str, Any]) -> None:
    """A worker's life."""
    try:
        _Worker(config["hub"], config["workers_per_slice"]).serve()
    finally:
        _is_done.set()


class _Worker:
    def __init__(self, hub: Any, workers_per_slice: int | None) -> None:
        context, host = ray.train.get_context(), ray.util.get_node_ip_address()
        rank, size = context.get_world_rank(), context.get_world_size()
        with socket.create_server((host, 0)) as probe:
            coordinator = broadcast_from_rank_zero(f"{host}:{probe.getsockname()[1]}")
        self._hub, self._seat = hub, (coordinator, rank)
        self._child: Child | None = None
        self._news: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._news.put({"ready": size})
        self._variables = {
            "JAX_COORDINATOR_ADDRESS": coordinator,
            "JAX_NUM_PROCESSES": str(size),
            "JAX_PROCESS_ID": str(rank),
        }
        if workers_per_slice and size > workers_per_slice:
            slices = (size // workers_per_slice, rank // workers_per_slice)
            self._variables |= tpu.get_tpu_coordinator_env_vars(coordinator.rpartition(":")[0], *slices)

    def serve(self) -> None:
        was_resizing = False
        while self._child or not _is_dismissed.is_set():
            if _is_resizing.is_set() and self._child and not was_resizing:
                was_resizing = True
                self._news.put({"resizing": True})
                self._child.send_signal(signal.SIGTERM)
            for order in self._exchange():
                if "leave" in order:
                    if order["leave"] == "for the next":
                        raise LaunchEndedError
                    return
                self._obey(order)
            time.sleep(_TICK_SECONDS)
        self._news.put({"resizing": _is_resizing.is_set(), "status": EXIT_PREEMPTED, "closed": True})
        self._exchange()

    def _exchange(self) -> list[Message]:
        news = [self._news.get() for _ in range(self._news.qsize())]
        return ray.get(self._hub.for_worker.remote(self._seat, news))

    def _obey(self, order: Message) -> None:
        if "start" in order:
            self._start(order["start"], order["variables"], order["folder"])
        if child := self._child:
            if "signal" in order:
                child.send_signal(order["signal"])
            if "failure" in order:
                child.tell_of_failure()
        if "close" in order:
            if self._child:
                self._child.close()
            self._child = None
            self._news.put({"closed": True})

    def _start(self, command: list[str], variables: dict[str, str], folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # Ray's own working folder then has the job's files.
            os.chdir(folder)
        if not os.path.exists(command[0]):
            command = [sys.executable, *command[1:]]

        def pass_on(stream: str, line: bytes) -> None:
            self._news.put({"output": (stream, line)})

        child = Child(command, variables | self._variables, pass_on, lambda _, news: self._news.put(news))
        self._child = child
        self._news.put({"pid": child.process.pid})
        child.call({})


def _dismiss(is_resizing: bool) -> None:
    """Runs on a worker, beside `serve`, which it waits for."""
    if is_resizing:
        _is_resizing.set()
    _is_dismissed.set()
    _is_done.wait()


@dataclasses.dataclass
class Config(JaxConfig):
    hub: Any = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    """Unlike Ray's for JAX, it joins no job. Ray kills a group's workers as soon as `on_shutdown` returns."""

    def on_shutdown(self, worker_group: Any, backend_config: Config) -> None:
        ranks = range(len(worker_group))
        answers = [worker_group.execute_single_async(rank, os.getpid) for rank in ranks]
        ready, _ = ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS)
        lost = [rank for rank in ranks if answers[rank] not in ready or not _has_answered(answers[rank])]
        ray.get(backend_config.hub.for_worker.remote(None, [{"lost": lost}]))
        dismiss = functools.partial(worker_group.execute_single_async, fn=_dismiss, is_resizing=not lost)
        for leaving in [dismiss(rank) for rank in ranks if rank not in lost]:
            _has_answered(leaving)


def _has_answered(call: Any) -> bool:
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(call)
        return True
    return False


class Failures(ray.train.UserCallback):
    """Ray would try for ever with a worker that cannot even begin."""

    def __init__(self, hub: Any) -> None:
        self._hub = hub

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(error, ImportError | FileNotFoundError | PermissionError):
                self._hub.for_worker.remote(None, [{"broken": f"{type(error).__name__}: {error}"}])
