"""When a step was saved, and its metrics: those that were saved with it, and those that came later."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ...runtime.errors import DamageError
from ...runtime.storage import Location
from ..arrays.checksums import checksum
from ..format import manifest
from ..format.native import read_manifest
from ..format.orbax_metadata import STEP_METADATA
from ..format.range_reader import read_small_file
from . import finding, listing

LATER_METRICS = "_LATER_METRICS"
"""Begins the names of files in the step, which the manifest does not cover. Format 2 has only one."""
_ORBAX_METRICS = "metrics/metrics"


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What is known of a step without opening its trees.

    Attributes:
        time: when it was saved, in seconds since the epoch.
        metrics: a dict, unless an Orbax program saved something else. None if there are none.
        ours: whether this package wrote it.
        author: tells it from any other step of its number. None if it is too damaged to say.
    """

    time: float | None = None
    metrics: Any = None
    ours: bool = False
    author: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, stored: manifest.Manifest, ours: bool = True) -> "StepInfo":
        return cls(stored.time, stored.metrics, ours, f"{stored.run_id}.{stored.branch or stored.launch_id}")

    def with_metrics(self, later: Mapping[str, Any]) -> "StepInfo":
        return dataclasses.replace(self, metrics={**(self.metrics or {}), **later}) if later else self


def read_info(step: Location, names: list[str] | None = None) -> StepInfo:
    """Raises `DamageError` for a step of ours whose manifest is not sound."""
    names = step.entries() if names is None else names
    if manifest.FILE in names:
        info = StepInfo.of(read_manifest(step), ours=not step.is_link)
    elif finding.was_ours(step, names):
        raise DamageError(f"{manifest.FILE} is missing")
    else:
        metadata = _json(step, STEP_METADATA) if STEP_METADATA in names else {}
        metrics = _json(step, _ORBAX_METRICS) if "metrics" in names else metadata.get("metrics")
        nanoseconds = metadata.get("init_timestamp_nsecs")
        time = nanoseconds / 1e9 if isinstance(nanoseconds, int) else None
        author = listing.identity(listing.number_in(step.name) or 0, step)
        info = StepInfo(time, metrics or None, author=author)
    for name in _later_metrics(names):
        info = info.with_metrics(_json(step, name))
    return info


def add_metrics(step: Location, metrics: Mapping[str, Any]) -> Location:
    """In a file of their own, which it returns, since several evaluators may do so at once."""
    data, earlier = json.dumps(metrics).encode(), _later_metrics(step.entries())
    ending = f"{checksum(data):08x}.json"
    if earlier and earlier[-1].endswith(ending):  # from another process of this evaluator
        return step / earlier[-1]
    (file := step / f"{LATER_METRICS}_{len(earlier):06d}_{ending}").write_bytes(data)
    return file


def _later_metrics(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(LATER_METRICS) and name.endswith(".json"))


def _json(step: Location, path: str) -> Any:
    """These files have no checksums, and no restore needs them. One that makes no sense counts as empty."""
    with contextlib.suppress(DamageError, ValueError, RecursionError):
        content = read_small_file(step, path, json.loads)
        return content if isinstance(content, dict) or path == _ORBAX_METRICS else {}
    return {}
