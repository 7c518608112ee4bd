"""One host of the benchmark. The driver starts it with a file of orders, and one for the report."""

import dataclasses
import functools
import importlib.metadata
import itertools
import json
import os
import pathlib
import platform
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from ... import checkpointing
from ...runtime.errors import CheckpointError
from ...runtime.job.agreement import Channel
from ...runtime.job.failure import FailureWatch
from ...runtime.job.mesh import create_mesh
from ...runtime.log import log_to_console, logger
from ...runtime.storage import Location, locate
from . import meter, workloads
from .contenders import Contender, Orbax, Ours
from .floor import PlainFiles
from .results.report import FLOOR, ORBAX, OURS, TORCH, Cost, Operation, Report, Sample
from .settings import Settings
from .turns import Turn, modes_by_contender

_PATIENCE_SECONDS = 3600.0  # for a host that is still making or checking its values


class Benchmark:
    """All hosts go through the same operations in the same order, and start each together."""

    def __init__(self, settings: Settings, scratch: str) -> None:
        self._settings, self._channel = settings, Channel(_PATIENCE_SECONDS)
        # On many machines each driver has thought of a name. Process 0's counts.
        self._scratch = locate(self._channel.lead("choosing a folder", lambda _: scratch))
        self._counters = (
            meter.SystemCalls() if self._scratch.capabilities.file_system else meter.BucketRequests()
        )
        mesh = create_mesh((1, -1, 1), (-1, 1, 1), settings.slices)
        self._templates = {False: workloads.abstract_state(settings, mesh)}
        if settings.other_mesh:
            data, fsdp, tensor = settings.other_mesh
            other = create_mesh((data, fsdp, tensor), (1, 1, 1), num_slices=1)
            self._templates[True] = workloads.abstract_state(settings, other)
        self._samples: list[Sample] = []

    def run(self, turns: list[Turn]) -> Report:
        """The samples are on process 0."""
        for round_, some in itertools.groupby(turns, lambda turn: turn.round):
            if self._channel.is_leader:
                print(self._title(round_, turns), file=sys.stderr)
            for turn in some:
                self._take(turn)
        leaves = jax.tree.leaves(self._templates[False])
        nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        directory, source = str(self._scratch.parent), self._counters.source
        return Report(self._settings, directory, nbytes, len(leaves), source, _machine(), self._samples)

    def _title(self, round_: int, turns: list[Turn]) -> str:
        if len(turns) == 1:
            return (
                f"Fresh round {round_} of {self._settings.fresh}: {turns[0].contender}, {turns[0].operation}"
            )
        return f"Round {round_} of {self._settings.repeats}" if round_ else "Warming up"

    def _contender(self, name: str) -> Contender:
        settings = self._settings
        modes = modes_by_contender(settings, self._scratch.capabilities.file_system)[name]
        if name == OURS:
            options = dataclasses.replace(
                checkpointing.Options.from_flags(settings.config()),
                num_slices=settings.slices,
                enable_autocheckpoint=False,  # SIGTERM is to end the benchmark
            )
            return Ours(options, modes)
        if name == TORCH:
            from .pytorch import Torch

            return Torch(modes)
        return PlainFiles(self._line_up, modes) if name == FLOOR else Orbax(name == ORBAX, modes)

    def _take(self, turn: Turn) -> None:
        round_, name, operation, is_last = turn
        folder, values = self._scratch / f"{round_}-{name}", workloads.Values(self._settings.values, round_)
        record = functools.partial(self._record, name, round_, operation)
        contender, template = self._contender(name), self._templates[operation.other_mesh]
        if operation.kind == "save":
            self._channel.lead(f"creating {folder}", lambda _: folder.make_folder())
            with contender.saving(folder) as saving:
                record(functools.partial(saving.start, values.fill(template)), lambda _: saving.wait())
        else:
            with contender.restoring(folder, template, operation.mode) as restore:
                if operation.cache == "cold":
                    meter.evict(folder)
                state = record(restore, jax.block_until_ready)
            values.check(state, template, f"{name} ({operation})")
            del state
        self._line_up()
        if is_last:
            self._channel.lead(f"removing {folder}", lambda _: _remove(folder))

    def _record(
        self,
        name: str,
        round_: int,
        operation: Operation,
        start: Callable[[], Any],
        finish: Callable[[Any], object],
    ) -> Any:
        result, cost = meter.measure(self._counters, operation.kind == "save", self._line_up, start, finish)
        started = time.time() - cost.seconds

        def collect(costs: list[dict[str, float]]) -> None:
            self._samples.append(Sample(name, operation, round_, started, [Cost(**cost) for cost in costs]))

        self._channel.run("collecting the costs", lambda _: dataclasses.asdict(cost), collect)
        return result

    def _line_up(self) -> None:
        self._channel.run("waiting for all hosts", lambda _: None)


def _remove(folder: Location) -> None:
    folder.remove()
    folder.parent.sync()  # or the next contender's first fsync would pay for the removal


def _machine() -> dict[str, Any]:
    libraries = ("jax", "orbax-checkpoint", "tensorstore")
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "collectives": jax.config.values["jax_cpu_collectives_implementation"],
        **{name: importlib.metadata.version(name) for name in libraries},
    }


def main(orders_file: str, report_file: str) -> int:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Gloo's chatter would land in the table
    log_to_console(quiet=True)
    given, scratch, orders = json.loads(pathlib.Path(orders_file).read_text())
    settings = Settings(**given)
    turns = [Turn(round_, name, Operation(**operation), last) for round_, name, operation, last in orders]
    jax.config.update("jax_cpu_collectives_implementation", "gloo" if settings.needs_collectives else None)
    try:
        checkpointing.initialize_distributed("cpu")
    except CheckpointError as error:
        logger.error("%s", error)
        return error.exit_status
    watch = FailureWatch()
    try:
        report = Benchmark(settings, scratch).run(turns)
        if jax.process_index() == 0:
            pathlib.Path(report_file).write_text(json.dumps(dataclasses.asdict(report)))
        watch.dismiss()
    except (Exception, KeyboardInterrupt) as error:
        watch.fail(error)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
