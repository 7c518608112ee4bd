"""The samples of a benchmark, and their medians. No devices, no I/O."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, Literal, Self

from ....runtime.log import format_bytes
from ...output import count
from ..settings import Settings

OURS, ORBAX, ORBAX_UNCOMPRESSED, FLOOR = "ours", "orbax", "orbax-uncompressed", "plain-files"
TORCH = "pytorch"


@dataclasses.dataclass(frozen=True)
class Operation:
    kind: Literal["save", "restore"]
    mode: str = ""
    other_mesh: bool = False
    cache: Literal["cold", "warm", ""] = ""
    """Empty where there is no page cache to speak of: for a save, and in a bucket."""

    def __str__(self) -> str:
        words = (self.kind, self.mode, "other mesh" * self.other_mesh, self.cache)
        return ", ".join(filter(None, words))


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one operation cost one host."""

    seconds: float
    pause_seconds: float
    transfer_seconds: float
    """Until it had moved its bytes. `seconds` includes the wait for the others, and so hides who is slow."""
    bytes_moved: float
    """Written by a save, or read by a restore."""
    requests: float
    peak_memory_bytes: float
    """Beyond what the process held at the start."""


@dataclasses.dataclass(frozen=True)
class Sample:
    contender: str
    operation: Operation
    round: int
    """0 is the warm-up."""
    started: float
    """By process 0's wall clock, for matching with a storage's own logs."""
    hosts: list[Cost]

    @property
    def job(self) -> Cost:
        """Times and memory are those of the worst host; bytes and requests are those of all."""
        return Cost(
            **{
                name: (sum if name in ("bytes_moved", "requests") else max)(values)
                for name, values in _columns(self.hosts).items()
            }
        )


@dataclasses.dataclass(frozen=True)
class Result:
    """Medians over the rounds after the warm-up."""

    contender: str
    operation: Operation
    job: Cost
    hosts: list[Cost]
    slowest_host: int
    least_seconds: float
    most_seconds: float


@dataclasses.dataclass(frozen=True)
class Report:
    settings: Settings
    directory: str
    state_bytes: int
    state_arrays: int
    counted_by: str
    """Where bytes and requests come from."""
    machine: dict[str, Any]
    samples: list[Sample]
    """Of one long-lived process a host."""
    fresh_samples: list[Sample] = dataclasses.field(default_factory=list)
    """Each of them is the first save or restore of its processes."""

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        def sample(contender: str, operation: Any, round: int, started: float, hosts: Any) -> Sample:
            return Sample(contender, Operation(**operation), round, started, [Cost(**cost) for cost in hosts])

        parsed: dict[str, Any] = {
            "settings": Settings(**content["settings"]),
            "samples": [sample(**entry) for entry in content["samples"]],
            "fresh_samples": [sample(**entry) for entry in content.get("fresh_samples", ())],
        }
        return cls(**content | parsed)

    @property
    def title(self) -> str:
        s = self.settings
        name = s.workload + " (unscanned)" * s.unscanned + f" x {s.scale:g}" * (s.scale != 1)
        state = f"{format_bytes(self.state_bytes)} in {count(self.state_arrays, 'array')}"
        cluster = f"{count(s.hosts, 'host')} x {count(s.devices, 'device')} in {count(s.slices, 'slice')}"
        return f"{name}: {state}; {cluster}"

    @property
    def fresh(self) -> Self:
        """The report of the fresh processes alone."""
        settings = dataclasses.replace(self.settings, repeats=self.settings.fresh)
        return dataclasses.replace(self, settings=settings, samples=self.fresh_samples)

    def results(self) -> list[Result]:
        """By operation, then by contender, in the order of the first round."""
        series: dict[Operation, dict[str, list[Sample]]] = {}
        for sample in self.samples:
            timed = series.setdefault(sample.operation, {}).setdefault(sample.contender, [])
            if sample.round > 0:
                timed.append(sample)
        return [_summarise(samples) for contenders in series.values() for samples in contenders.values()]

    def result(self, contender: str, operation: Operation) -> Result:
        return next(r for r in self.results() if (r.contender, r.operation) == (contender, operation))


def _summarise(samples: list[Sample]) -> Result:
    jobs = [sample.job for sample in samples]
    hosts = [_median(costs) for costs in zip(*(sample.hosts for sample in samples), strict=True)]
    slowest = max(range(len(hosts)), key=lambda host: hosts[host].transfer_seconds)
    seconds = [job.seconds for job in jobs]
    first = samples[0]
    return Result(first.contender, first.operation, _median(jobs), hosts, slowest, min(seconds), max(seconds))


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(**{name: statistics.median(values) for name, values in _columns(costs).items()})


def _columns(costs: Sequence[Cost]) -> dict[str, list[float]]:
    return {field.name: [getattr(cost, field.name) for cost in costs] for field in dataclasses.fields(Cost)}
