"""Starts the measuring processes, and outlives them, so that their files go however they end."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator

from ...launching.machine import Machine
from ...launching.processes import Supervisor
from ...runtime.errors import EXIT_USAGE, CheckpointError, UsageError
from ...runtime.job import cluster
from ...runtime.storage import Location, locate
from .results.report import Report
from .settings import Settings
from .turns import Turn, turns

_GRACE_SECONDS = 5


def measure(directory: str | os.PathLike[str], settings: Settings) -> Report | None:
    """Runs the benchmark. In a job of many machines, only that of process 0 gets the report."""
    settings.check()
    if not os.path.exists("/proc/self/io"):
        raise UsageError("The benchmark needs Linux: it reads bytes and memory from /proc/self.")
    place = locate(directory)
    on_disk = place.capabilities.file_system
    if settings.torch and not on_disk:
        raise UsageError("--torch measures a file system.")
    with _supervisor(settings) as supervisor, _scratch(place) as scratch:
        launch = functools.partial(_launch, supervisor, settings, scratch)
        steady = launch(list(turns(settings, on_disk, range(settings.repeats + 1))))
        fresh = [launch([turn]) for turn in turns(settings, on_disk, range(1, settings.fresh + 1))]
    samples = [sample for report in fresh if report for sample in report.samples]
    return steady and dataclasses.replace(steady, fresh_samples=samples)


def _launch(supervisor: Supervisor, settings: Settings, scratch: Location, some: list[Turn]) -> Report | None:
    with tempfile.TemporaryDirectory() as mailbox:
        orders, report = pathlib.Path(mailbox, "orders.json"), pathlib.Path(mailbox, "report.json")
        orders.write_text(json.dumps([settings, str(scratch), some], default=dataclasses.asdict))
        command = [sys.executable, "-m", f"{__package__}.worker", str(orders), str(report)]
        status = 0 if supervisor.signals else supervisor.run(command)
        if supervisor.signals:
            raise KeyboardInterrupt
        if status:
            kind = UsageError if status == EXIT_USAGE else CheckpointError
            raise kind(f"The benchmark ended with status {status}. What it wrote has been removed.")
        return Report.from_json(json.loads(report.read_text())) if report.exists() else None


@contextlib.contextmanager
def _supervisor(settings: Settings) -> Iterator[Supervisor]:
    """It takes the signals until the clean-up is over, and then gives them back."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield Machine(_GRACE_SECONDS, lambda: _environments(settings), label=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _scratch(directory: Location) -> Iterator[Location]:
    """A name that nothing else has. Afterwards that folder goes, with the parents that were made for it."""
    scratch = directory / f"maxtext-bench-{uuid.uuid4().hex[:12]}"
    parents = pathlib.Path(scratch.path).parents if directory.capabilities.file_system else []
    missing = [parent for parent in parents if not os.path.exists(parent)]
    try:
        yield scratch
    finally:
        if not scratch.capabilities.file_system or os.path.exists(scratch.path):
            scratch.remove()
        for parent in missing:
            with contextlib.suppress(OSError):  # somebody else has put something there
                parent.rmdir()


def _environments(settings: Settings) -> dict[int, dict[str, str]]:
    on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(settings.devices)}
    if settings.hosts == 1 or cluster.detect(os.environ):
        return {0: on_cpu}
    coordinator = cluster.loopback_address()
    return {
        host: cluster.process_environment(coordinator, settings.hosts, host, host, settings.devices) | on_cpu
        for host in range(settings.hosts)
    }
