"""What a run reports: a line a step on the console, `metrics_file`, and TensorBoard's summaries."""

import functools
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from .. import checkpointing, data
from ..pyconfig import Config
from ..runtime.errors import StorageError, UsageError, is_lasting
from ..runtime.journal import Journal
from ..runtime.log import logger
from ..runtime.storage import Location, locate
from . import tensorboard

_STARTS = (b'{"step": ', b'{"checkpoint/step": ')
_PENDING = "pending_metrics"
_RUN = "run_id"


class Metrics:
    """Process 0 writes; on the others this does nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._run_id = config, ""
        self._lines: Journal | None = None
        self._summaries: Journal | None = None
        self._early: list[checkpointing.Event] | None = []

    def begin(self, first_step: int, restored: checkpointing.Restored | None, run_id: str) -> None:
        """Forgets the steps that are about to be trained again.

        `restored` is the run's own step, if it has one.
        """
        config, early, self._early, self._run_id = self._config, self._early or [], None, run_id
        if jax.process_index() > 0:
            return
        if config.metrics_file:
            file = _regular_file(locate(config.metrics_file))
            is_fork = bool(config.load_full_state_path or config.load_parameters_path)
            kept = functools.partial(_kept_lines, file, first_step, restored, run_id, is_fork)
            self._lines = _open("metrics_file", file, kept)
        if config.enable_tensorboard:
            file = locate(config.tensorboard_dir) / tensorboard.file_name()
            self._summaries = _open("tensorboard_dir", file, lambda: tensorboard.opening(first_step))
        for event in early:
            self.record_event(event)

    def record_step(self, step: int, values: Mapping[str, float], batch: data.Batch, seconds: float) -> None:
        speed = batch.tokens / seconds
        evaluation = f"  eval loss {values['eval/avg_loss']:.4f}" if "eval/avg_loss" in values else ""
        logger.info(
            "step %d  loss %.4f  %s tokens/s%s", step, values["learning/loss"], f"{speed:,.0f}", evaluation
        )
        timing = {"perf/step_time_seconds": seconds, "perf/tokens_per_second": speed}
        self._write("step", step, {**values, "data/batch_digest": batch.digest, **timing})

    def record_event(self, event: checkpointing.Event) -> None:
        if self._early is not None:  # a restore comes before we know where the files continue
            self._early.append(event)
            return
        figures = {"bytes": event.nbytes, "pause_seconds": event.pause_seconds, "seconds": event.seconds}
        self._write(
            "checkpoint/step",
            event.step,
            {f"checkpoint/{event.kind}_{name}": x for name, x in figures.items()},
        )

    def pending(self) -> dict[str, Any]:
        """The lines that are not durable yet. A checkpoint carries them, so a resume leaves no gap."""
        if not self._lines:
            return {}
        return {_PENDING: {str(self._lines.location): [line.decode() for line in self._lines.pending()]}}

    def finish(self) -> None:
        """For a run at its end, whose lines no later launch would add by itself."""
        self.close()
        if self._lines and (lost := self._lines.pending()):
            raise StorageError(
                f"metrics_file: the last {len(lost)} line(s) could not be written to {self._lines.location}. "
                "Launch again to add those that the newest checkpoint carries."
            )

    def close(self) -> None:
        """After a rollback, `begin` follows again."""
        self._early = []
        for journal in filter(None, (self._lines, self._summaries)):
            journal.close(self._config.checkpoint_timeout_seconds)

    def abandon(self) -> None:
        """A newer job writes `metrics_file` now; a last upload would replace its lines with ours."""
        if self._lines:
            self._lines.abandon()

    def _write(self, step_key: str, step: int, values: Mapping[str, Any]) -> None:
        if self._lines:
            self._lines.append(json.dumps({step_key: step, **values, _RUN: self._run_id}).encode() + b"\n")
        if self._summaries:
            self._summaries.append(tensorboard.scalars(step, values))


def _open(flag: str, file: Location, contents: Callable[[], bytes]) -> Journal:
    try:
        return Journal(file, contents())
    except OSError as error:
        kind = UsageError if is_lasting(error) else StorageError
        raise kind(f"{flag}: could not write {file}: {error}") from error


def _regular_file(file: Location) -> Location:
    """A resume replaces the file, which must not happen to a link or a device."""
    if not file.capabilities.file_system:
        return file
    if os.path.exists(file.path) and not os.path.isfile(file.path):
        raise UsageError(f"metrics_file: {file} is not a regular file.")
    return locate(os.path.realpath(file.path))


def _kept_lines(
    file: Location, first_step: int, restored: checkpointing.Restored | None, run_id: str, is_fork: bool
) -> bytes:
    """The file's whole lines about earlier steps, then those of the checkpoint that never reached it."""
    try:
        *lines, torn = file.read_bytes().split(b"\n")
    except FileNotFoundError:
        return b""
    is_ours = (
        _step_of(lines[0]) is not None
        if lines
        else any(start.startswith(torn[: len(start)]) for start in _STARTS)
    )
    if not is_ours:
        raise UsageError(f"metrics_file: {file} exists and holds something else. Choose another name.")
    later = [line for line in lines if (_step_of(line) or 0) >= first_step]
    # Lines of format 1 name no run. They are taken for this run's if it has resumed.
    owners = {
        json.loads(line).get(_RUN, run_id if restored else None)
        for line in later
        if _step_of(line) is not None
    }
    if owners - {run_id}:
        _spare_other_runs_lines(file, is_fork and not restored)
    metadata = restored.metadata if restored else None
    carried = metadata.get(_PENDING, {}).get(str(file), []) if isinstance(metadata, dict) else []
    unique = dict.fromkeys([*lines, *(line.encode().rstrip(b"\n") for line in carried)])
    return b"".join(
        line + b"\n" for line in unique if (step := _step_of(line)) is not None and step < first_step
    )


def _spare_other_runs_lines(file: Location, is_fork: bool) -> None:
    if is_fork:  # whose parent may go on, and still need its file
        raise UsageError(
            f"metrics_file: {file} holds the metrics of another run, which this one would cut. Choose "
            "another name."
        )
    copy = file.parent / f"{file.name}.replaced.{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}"
    copy.write_bytes(file.read_bytes())
    logger.warning("%s held the metrics of another run, which are now in %s.", file, copy)


def _step_of(line: bytes) -> int | None:
    try:
        entry = json.loads(line)
        return int(entry["step"] if "step" in entry else entry["checkpoint/step"])
    except (ValueError, KeyError, TypeError):
        return None
