"""A job on the hosts of a Ray cluster. Ray Train decides who is in it, and the launcher does all the rest.

1. Ray forms a group of as many workers as it has hosts for, and each tells the launcher through the `Hub`.
2. The launcher has each start a child. Signals, output and statuses travel through the hub.
3. Before Ray ends a group, to grow it, the children get SIGTERM and save. If a host is lost, its child counts
   as killed.
4. When the launch has ended, the workers leave: with an error if there is to be another, on which Ray goes
   back to 1.
"""

import contextlib
import logging
import os
import queue
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
import ray.train
from ray.train.v2.jax import JaxTrainer
from ray.util import tpu
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..runtime.concurrency import clock, threads
from ..runtime.errors import CheckpointError, UsageError
from ..runtime.job import cluster, launcher
from ..runtime.log import logger
from . import ray_workers
from .child import show
from .processes import Process, Supervisor
from .ray_workers import Message, Seat

_TICK_SECONDS = 0.05
_REPORT_SECONDS = 30.0
_LEAVING_SECONDS = 15.0
_PASSED_ON = ("JAX_", "XLA_", "LIBTPU_", "M_", "PYTHONPATH")
_SETTINGS = {
    # After a host is lost, Ray first tries the old size, and by default waits a minute for it.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "5",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_GROWING_CHECK_SECONDS = 10.0


class _Remote:
    """A worker, and its child."""

    def __init__(self, seat: Seat, size: int, orders: queue.SimpleQueue[tuple[Seat, Message]]) -> None:
        self.seat, self.size, self._orders = seat, size, orders
        self.is_closed = threading.Event()

    def order(self, **order: Any) -> None:
        self._orders.put((self.seat, order))

    def send_signal(self, number: int) -> None:
        self.order(signal=int(number))

    def tell_of_failure(self) -> None:
        self.order(failure=True)


class RayCluster(Supervisor):
    def __init__(self, grace_seconds: float, hosts: tuple[int, int], devices: int | None) -> None:
        _connect()
        super().__init__(grace_seconds)  # Ray has taken SIGTERM, and this takes it back.
        self._least, self._devices = hosts[0], devices
        self._orders: queue.SimpleQueue[tuple[Seat, Message]] = queue.SimpleQueue()
        self._group: dict[int, _Remote] = {}
        """The newest, by rank."""
        self._used: dict[int, _Remote] = {}
        self._broken, self._closing = "", threading.Event()
        self._storage = tempfile.TemporaryDirectory()
        beside_us = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._hub = hub = (
            ray.remote(ray_workers.Hub).options(num_cpus=0, scheduling_strategy=beside_us).remote()
        )
        scaling, workers_per_slice = _scaling(hosts)
        trainer = JaxTrainer(
            ray_workers.serve,
            train_loop_config={"hub": hub, "workers_per_slice": workers_per_slice},
            jax_config=ray_workers.Config(hub=hub),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(
                storage_path=self._storage.name,
                failure_config=ray.train.FailureConfig(max_failures=-1),
                callbacks=[ray_workers.Failures(hub)],
            ),
        )
        self._fit = threads.start("running Ray Train", trainer.fit)
        self._relay = threads.start("relaying Ray's news", self._exchange)

    def _exchange(self) -> None:
        try:
            while not self._closing.wait(_TICK_SECONDS):
                orders = [self._orders.get() for _ in range(self._orders.qsize())]
                for seat, news in ray.get(self._hub.for_launcher.remote(orders)):
                    self._take(seat, news)
        except ray.exceptions.RayError:  # The workers have lost the hub too, and their children are gone.
            self._take(None, {"lost": list(self._group)})
            raise

    def _take(self, seat: Seat | None, news: Message) -> None:
        self._broken = news.get("broken", self._broken)
        for lost in filter(None, map(self._group.get, news.get("lost", ()))):
            logger.warning("The host of process %d is lost.", lost.seat[1])
            self._take(lost.seat, {"status": 128 + signal.SIGKILL, "closed": True})
        if seat is None:
            return
        if "ready" in news:
            peers = {rank: x for rank, x in self._group.items() if x.seat[0] == seat[0]}
            self._group = peers | {seat[1]: _Remote(seat, news["ready"], self._orders)}
        if not (remote := self._group.get(seat[1])) or remote.seat != seat:
            return
        if "output" in news:
            show(f"[{seat[1]}] ", *news["output"])
        elif "pid" in news:
            logger.info("process %d: pid %d", seat[1], news["pid"], extra={"timestamp": False})
        else:
            self.is_resized |= news.get("resizing", False) and not remote.is_closed.is_set()
            self._hear(remote, news)
        if "closed" in news:
            remote.is_closed.set()

    def _start(self, command: Sequence[str], cleanup: contextlib.ExitStack) -> dict[int, Process]:
        for remote in self._used.values():
            remote.order(leave="for the next")
        self._used = group = self._await_group()
        variables = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        variables |= {launcher.JOINS: "1"} | (
            {"JAX_NUM_CPU_DEVICES": str(self._devices)} if self._devices else {}
        )
        for remote in group.values():
            remote.order(start=list(command), variables=variables, folder=os.getcwd())
        cleanup.callback(self._close_all)
        self.is_resized = False
        return dict(sorted(group.items()))

    def _await_group(self) -> dict[int, _Remote]:
        reported = clock.now()
        while not self.signals:
            group = self._group
            is_whole = all(x.size == len(group) and not x.is_closed.is_set() for x in group.values())
            if group and is_whole and group is not self._used:
                logger.info("Ray has given the job %d host(s).", len(group))
                return group
            if self._broken:
                raise UsageError(
                    f"A host cannot run the program ({self._broken}). Install the same on every host."
                )
            if ended := next((x for x in (self._fit, self._relay) if x.done()), None):
                raise CheckpointError(f"Ray has ended the job: {ended.exception()}")
            if clock.now() - reported > _REPORT_SECONDS:
                logger.warning("Waiting until Ray has at least %d host(s) for the job.", self._least)
                reported = clock.now()
            time.sleep(_TICK_SECONDS)
        return {}

    def _close_all(self) -> None:
        deadline = clock.now() + _LEAVING_SECONDS
        for remote in self._used.values():
            remote.order(close=True)
        for remote in self._used.values():
            remote.is_closed.wait(max(0, deadline - clock.now()))

    def outwait_coordinator(self) -> None:
        """Each launch has another port."""

    def close(self) -> None:
        for remote in self._group.values():
            remote.order(leave="for good")
        if self._used:
            clock.finishes(self._fit, _LEAVING_SECONDS)
        self._closing.set()
        clock.finishes(self._relay, _LEAVING_SECONDS)
        self._storage.cleanup()  # Ray ends whatever is left of the job when this process does.


def _connect() -> None:
    """Ray itself would try for minutes."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    advice = "Set RAY_ADDRESS to its head's HOST:PORT, and run this on one of its nodes."
    if "://" in address:
        raise UsageError(f"A job cannot be run through RAY_ADDRESS={address}. {advice}")
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        if address != "auto":
            socket.create_connection(cluster.split_address(address), timeout=5).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except OSError as error:
        raise UsageError(f"There is no Ray cluster at {address} ({error}). {advice}") from None


def _scaling(hosts: tuple[int, int]) -> tuple[ray.train.ScalingConfig, int | None]:
    """By the nodes that are up. Also returns how many hosts a TPU slice has."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    kind: dict[str, Any] = {"resources_per_worker": {"CPU": 1}}
    per_slice = None
    try:
        if labels := next((node["Labels"] for node in nodes if node["Resources"].get("TPU")), None):
            chips = (labels["ray.io/tpu-topology"], labels["ray.io/accelerator-type"])
            per_slice, resources = tpu.get_tpu_worker_resources(*chips)
            kind = {
                "use_tpu": True,
                "topology": chips[0],
                "accelerator_type": chips[1],
                "resources_per_worker": resources,
            }
        elif gpus := [node["Resources"]["GPU"] for node in nodes if node["Resources"].get("GPU")]:
            kind = {"use_gpu": True, "resources_per_worker": {"GPU": int(max(gpus))}}
        interval = _GROWING_CHECK_SECONDS
        return ray.train.ScalingConfig(
            num_workers=hosts, elastic_resize_monitor_interval_s=interval, **kind
        ), per_slice
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"--ray {hosts[0]}:{hosts[1]} does not fit the cluster's TPU slices: {error}"
        ) from None
