"""One host of the benchmark. The driver starts it with the settings, a folder and a file for the report."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import pathlib
import platform
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ... import checkpointing
from ...runtime.agreement import Channel
from ...runtime.errors import CheckpointError
from ...runtime.failure import FailureWatch
from ...runtime.log import log_to_console, logger
from ...runtime.mesh import create_mesh
from ...runtime.storage import Location, locate
from . import meter, workloads
from .contenders import Contender, Orbax, Ours
from .floor import PlainFiles
from .report import FLOOR, ORBAX, ORBAX_UNCOMPRESSED, OURS, Cost, Operation, Report, Sample
from .settings import Settings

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

    def run(self) -> Report:
        """The samples are on process 0."""
        contenders, repeats = list(self._contenders()), self._settings.repeats
        for round_ in range(repeats + 1):
            if self._channel.is_leader:
                print(f"Round {round_} of {repeats}" if round_ else "Warming up", file=sys.stderr)
            first = round_ % len(contenders)  # so that nobody always follows the same neighbour's writes
            for name, contender in contenders[first:] + contenders[:first]:
                self._take_turn(name, contender, round_)
        leaves = jax.tree.leaves(self._templates[False])
        nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        directory, source = str(self._scratch.parent), self._counters.source
        return Report(self._settings, directory, nbytes, len(leaves), source, _machine(), self._samples)

    def _contenders(self) -> Iterator[tuple[str, Contender]]:
        settings = self._settings
        options = dataclasses.replace(
            checkpointing.Options.from_flags(settings.config()),
            num_slices=settings.slices,
            enable_autocheckpoint=False,  # SIGTERM is to end the benchmark
        )
        yield OURS, Ours(options, settings.modes)
        if settings.compare:
            direct = [mode for mode in settings.modes if mode == "direct"]
            has_replicas = settings.hosts > 1 and settings.slices > 1
            broadcast = [mode for mode in settings.modes if mode == "single_slice" and has_replicas]
            yield ORBAX, Orbax(True, direct + broadcast)
            yield ORBAX_UNCOMPRESSED, Orbax(False, direct + broadcast)
            if self._scratch.capabilities.file_system:
                yield FLOOR, PlainFiles(self._line_up, direct)

    def _take_turn(self, name: str, contender: Contender, round_: int) -> None:
        folder, values = self._scratch / f"{round_}-{name}", workloads.Values(self._settings.values, round_)
        record = functools.partial(self._record, name, round_)
        self._channel.lead(f"creating {folder}", lambda _: folder.make_folder())
        with contender.saving(folder) as saving:
            state = values.fill(self._templates[False])
            record(Operation("save"), functools.partial(saving.start, state), lambda _: saving.wait())
            del state
        for operation in self._restores(contender):
            template = self._templates[operation.other_mesh]
            self._line_up()
            with contender.restoring(folder, template, operation.mode) as restore:
                if operation.cache == "cold":
                    meter.evict(folder)
                state = record(operation, restore, jax.block_until_ready)
            values.check(state, template, f"{name} ({operation})")
            del state
        self._line_up()
        self._channel.lead(f"removing {folder}", lambda _: _remove(folder))

    def _restores(self, contender: Contender) -> Iterator[Operation]:
        """A warm restore follows its cold one. The other mesh may have no replicas, so it reads directly."""
        ways = [(mode, False) for mode in contender.modes]
        if self._settings.other_mesh:
            ways.append(("direct", True))
        for mode, other_mesh in ways:
            if not self._scratch.capabilities.file_system:
                yield Operation("restore", mode, other_mesh)
            else:
                yield Operation("restore", mode, other_mesh, "cold")
                yield Operation("restore", mode, other_mesh, "warm")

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


def main(settings_json: str, scratch: str, report_file: str) -> int:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Gloo's chatter would land in the table
    log_to_console(quiet=True)
    settings = Settings(**json.loads(settings_json))
    jax.config.update("jax_cpu_collectives_implementation", "gloo" if settings.needs_collectives else None)
    try:
        checkpointing.initialize_distributed("cpu")
    except CheckpointError as error:
        logger.error("%s", error)
        return error.exit_status
    watch = FailureWatch()
    try:
        report = Benchmark(settings, scratch).run()
        if jax.process_index() == 0:
            pathlib.Path(report_file).write_text(json.dumps(dataclasses.asdict(report)))
        watch.dismiss()
    except (Exception, KeyboardInterrupt) as error:
        watch.fail(error)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
