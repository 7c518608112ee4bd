"""JAX's real coordination service in a process of its own, and a job of threads that are its clients."""

import concurrent.futures
import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import psutil
from jax._src.lib import _jax

from MaxText.runtime.job import agreement
from MaxText.runtime.job.agreement import Channel, Seat
from MaxText.runtime.job.board import ServiceBoard
from MaxText.runtime.job.cluster import loopback_address

_VOTES = 10
_POLL_MS = 250


class Cost(NamedTuple):
    seconds: float
    requests: int
    cpu_seconds: float
    memory_bytes: int


class _Counting:
    def __init__(self, client: Any) -> None:
        self._client, self.requests = client, 0

    def __getattr__(self, method: str) -> Any:
        self.requests += 1
        return getattr(self._client, method)


def _serve(address: str, hosts: int, pipe: Any) -> None:
    service = _jax.get_distributed_runtime_service(address, hosts)
    pipe.send("ready")
    pipe.recv()
    service.shutdown()


def measure(hosts: int, seconds: float) -> dict[str, Cost]:
    """What the service spends on each thing that the hosts do. Heartbeats are no requests of ours."""
    # Thousands of threads share one interpreter here. They would do nothing but look at their clocks and ask
    # for Python's lock, neither of which the service sees.
    agreement._TICK_SECONDS = 5.0
    sys.setswitchinterval(1.0)
    address, (pipe, other_end) = loopback_address(), multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(address, hosts, other_end))
    server.start()
    pipe.recv()
    service, members = psutil.Process(server.pid), tuple(range(hosts))
    clients = [_Counting(_jax.get_distributed_runtime_client(address, host)) for host in members]
    channels = [Channel(600, Seat(host, members, ServiceBoard(clients[host]))) for host in members]

    def reading() -> tuple[float, int, float, int]:
        requests = sum(client.requests for client in clients)
        return time.monotonic(), requests, sum(service.cpu_times()[:2]), service.memory_info().rss

    def cost(action: Callable[[int], object]) -> Cost:
        before = reading()
        list(pool.map(action, members))
        return Cost(*(now - then for now, then in zip(reading(), before, strict=True)))

    def straggle(progress: Any) -> None:
        time.sleep(seconds)

    def poll(host: int) -> None:
        for _ in range(8):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                clients[host].blocking_key_value_get("absent", _POLL_MS)

    def vote(host: int) -> None:
        for _ in range(_VOTES):
            channels[host].run("voting", lambda _: host, sum)

    with concurrent.futures.ThreadPoolExecutor(hosts) as pool:
        cost(lambda host: clients[host].connect())
        cost(vote)  # The service starts its threads.
        costs = {
            "nothing but heartbeats": cost(lambda host: time.sleep(seconds)),
            "waiting for one slow host": cost(lambda host: channels[host].lead("waiting", straggle)),
            f"{_VOTES} votes": cost(vote),
            "for comparison, 8 polls each": cost(poll),
        }
        cost(lambda host: clients[host].shutdown())
    pipe.send("stop")
    server.join()
    return costs
