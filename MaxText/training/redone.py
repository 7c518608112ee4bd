"""Comparing the steps that are trained a second time with the first time, which checks the hardware for free.

Process 0 keeps a journal of the last steps beside the run's launches. A line has a step's batch digest and
loss, and three hashes: of what decides the batch, the loss, and the loss's last bits.
"""

import contextlib
import itertools
import json
import math
import os
import zlib
from typing import Any, NamedTuple

import jax

from .. import checkpointing, data, pyconfig
from ..checkpointing.directory.launches import lease
from ..runtime.log import logger
from .journal import Journal

_FILE = f"{lease.FOLDER}/steps.jsonl"
_MOST_EARLIER = 20_000
_TOLERANCE = 0.01
_STEPS_WITHIN_TOLERANCE = 10  # Rounding grows from step to step.
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_JAX_SETTINGS = ("jax_disable_most_optimizations", "jax_default_matmul_precision", "jax_enable_x64")


class _Line(NamedTuple):
    step: int
    digest: str
    loss: float
    data: int
    arithmetic: int
    rounding: int


class Redone:
    """Only process 0 of a run with checkpoints does anything. Trouble with the file costs a warning."""

    def __init__(
        self,
        config: pyconfig.Config,
        mesh: jax.sharding.Mesh,
        batches: data.Batches,
        manager: checkpointing.CheckpointManager,
    ) -> None:
        self._config, self._batches, self._manager = config, batches, manager
        device = jax.local_devices()[0]
        self._arithmetic = _hash([getattr(config, name) for name in pyconfig.ARITHMETIC])
        self._rounding = _hash(
            [
                dict(mesh.shape),
                jax.process_count(),
                device.device_kind,
                device.client.platform_version,
                jax.__version__,
            ],
            [os.environ.get(name) for name in _VARIABLES],
            [jax.config.values.get(name) for name in _JAX_SETTINGS],
        )
        self._repeats_exactly = device.platform != "gpu"
        self._journal: Journal | None = None
        self._expected: dict[int, _Line] = {}
        self._first = self._exact_until = self._close_until = 0

    def begin(self, first_step: int, restored: checkpointing.Restored | None) -> None:
        if jax.process_index() > 0 or not self._config.enable_checkpointing:
            return
        file, self._first = self._manager.directory / _FILE, first_step
        try:
            lines = _read(file.read_bytes()) if restored and file.is_file() else []
            earlier = [line for line in lines if line.step < first_step][-_MOST_EARLIER:]
            metrics = restored.manifest.metrics if restored and restored.manifest else None
            # The journal may be of another history: the steps may have been replaced, or a rewind undone.
            if not (
                earlier
                and metrics
                and (earlier[-1].step, earlier[-1].loss) == (first_step - 1, metrics.get("loss"))
            ):
                lines = earlier = []
            exact = self._expect([line for line in lines if line.step >= first_step])
            self._journal = Journal(file, b"".join(map(_encode, earlier + exact)))
        except OSError as error:
            logger.warning("Steps that are trained again will not be checked: %s", error)

    def _expect(self, later: list[_Line]) -> list[_Line]:
        """Returns the lines that must come again bit for bit. After one that cannot be compared, none can."""
        same_data = list(itertools.takewhile(lambda x: x.data == self._data(x.step), later))
        close = list(itertools.takewhile(lambda x: x.arithmetic == self._arithmetic, same_data))
        exact = list(
            itertools.takewhile(lambda x: self._repeats_exactly and x.rounding == self._rounding, close)
        )
        self._expected = {line.step: line for line in same_data}
        self._exact_until = self._first + len(exact)
        self._close_until = self._first + min(len(close), len(exact) + _STEPS_WITHIN_TOLERANCE)
        return exact

    def record(self, step: int, digest: str, loss: float) -> None:
        if not self._journal:
            return
        if was := self._expected.pop(step, None):
            self._compare(was, digest, loss)
        if step >= self._exact_until:
            self._journal.append(
                _encode(_Line(step, digest, loss, self._data(step), self._arithmetic, self._rounding))
            )

    def _compare(self, was: _Line, digest: str, loss: float) -> None:
        step = was.step
        is_close = math.isclose(loss, was.loss, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10)
        if digest != was.digest:
            problem = f"its batch has the digest {digest}, and had {was.digest}. Suspect the data"
        elif loss != was.loss and (step < self._exact_until or (step < self._close_until and not is_close)):
            problem = f"its loss is {loss!r}, and was {was.loss!r}. Suspect the hardware or the code"
        else:
            if not self._expected:
                logger.info(
                    "Steps %d to %d were trained again, and agree: %s.",
                    self._first,
                    step,
                    self._agreement(step),
                )
            return
        alarm = f"Step {step} was trained again, and differs from the first time: {problem}, then or now."
        logger.error("%s Training goes on.", alarm)
        self._manager.note(alarm)
        self._expected, self._exact_until = {}, min(self._exact_until, step)

    def _agreement(self, last: int) -> str:
        if last < self._exact_until:
            return "the same batches, and the same losses bit for bit"
        if self._close_until > self._first:
            return (
                f"the same batches, and up to step {self._close_until - 1} the same losses but for rounding"
            )
        return "the same batches (flags have changed, so the losses were not compared)"

    def _data(self, step: int) -> int:
        return _hash(self._batches.identity, self._manager.batch_of(step))

    def close(self) -> None:
        if self._journal:
            self._journal.close(self._config.checkpoint_timeout_seconds)


def _hash(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())


def _encode(line: _Line) -> bytes:
    return json.dumps([*line, _hash(*line)]).encode() + b"\n"


def _read(content: bytes) -> list[_Line]:
    """Steps in a row. A step that comes again replaces all from it on, and a damaged line is left out."""
    lines: list[_Line] = []
    for text in content.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            *fields, checksum = json.loads(text)
            if checksum == _hash(*(line := _Line(*fields))):
                while lines and lines[-1].step >= line.step:
                    lines.pop()
                if lines and lines[-1].step + 1 < line.step:
                    lines.clear()
                lines.append(line)
    return lines
