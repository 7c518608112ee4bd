"""Comparing the steps that are trained a second time with the first time, which checks the hardware for free.

Process 0 keeps the `results` of the last steps beside the run's launches. For a step that it finds there:

1. A result that equals the stored one stands.
2. So does one that equals a disputed result. The stored results from that step on are then dropped.
3. Any other is stored as disputed, and ends the launch before the step can be saved.
"""

import collections
import itertools
import math
import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.errors import CheckpointError
from ...runtime.journal import Journal
from ...runtime.log import logger
from ..manager import CheckpointManager
from ..run import lease
from .results import Result, Results, hash_of, line, name_launch

_FILE = f"{lease.FOLDER}/steps.jsonl"
_MOST_EARLIER = 20_000
_TOLERANCE = 0.01
_STEPS_WITHIN_TOLERANCE = 10  # Rounding grows from step to step.
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_JAX_SETTINGS = (
    *("jax_default_matmul_precision", "jax_enable_x64", "jax_disable_jit", "jax_use_shardy_partitioner"),
    *("jax_disable_most_optimizations", "jax_optimization_level", "jax_memory_fitting_level"),
)


def describe_host() -> tuple[str, str]:
    """Its name and, if the CPU computes, what the last bits of a sum depend on."""
    simd = np.show_config(mode="dicts").get("SIMD Extensions")
    cpu = repr([platform.machine(), simd, os.cpu_count()]) if jax.default_backend() == "cpu" else ""
    return platform.node(), cpu


class Redone:
    """For process 0 of a run with checkpoints. `hosts` has the `describe_host` of each process."""

    def __init__(
        self,
        manager: CheckpointManager,
        data: Any,
        arithmetic: Sequence[Any],
        mesh: Mapping[str, int],
        hosts: Sequence[Sequence[str]],
    ) -> None:
        self._manager, self._data, self._file = manager, data, manager.directory / _FILE
        device = jax.local_devices()[0]
        self._arithmetic = hash_of(list(arithmetic))
        self._rounding = hash_of(
            [dict(mesh), device.device_kind, device.client.platform_version, jax.__version__],
            [cpu for _, cpu in hosts],
            [os.environ.get(name) for name in _VARIABLES],
            [jax.config.values.get(name) for name in _JAX_SETTINGS],
        )
        self._repeats_exactly = device.platform != "gpu"
        self._hosts = {manager.launch_id: list(dict.fromkeys(name for name, _ in hosts))}
        self._journal: Journal | None = None
        self._done = collections.deque[Result](maxlen=_MOST_EARLIER)
        self._expected: dict[int, Result] = {}
        self._disputed: list[Result] = []
        self._first = self._exact_until = self._close_until = 0

    def begin(self, first: int, loss_before: float | None) -> None:
        """`loss_before` is that of the restored step, if it is known."""
        self._first = first
        if loss_before is not None and self._file.is_file():
            self._expect(Results.decode(self._file.read_bytes()), loss_before)
        self._rewrite()

    def _expect(self, stored: Results, loss_before: float) -> None:
        """After a step that cannot be compared in some way, no later one can."""
        first = self._first
        earlier = [x for x in stored.steps if x.step < first]
        # The file may be of another history: the steps may have been replaced, or a rewind undone.
        if not earlier or (earlier[-1].step, earlier[-1].loss) != (first - 1, loss_before):
            return
        later = stored.steps[len(earlier) :]
        same_data = list(itertools.takewhile(lambda x: x.data == self._data_of(x.step), later))
        close = list(itertools.takewhile(lambda x: x.arithmetic == self._arithmetic, same_data))
        exact = list(itertools.takewhile(self._rounds_alike, close))
        self._done.extend(earlier)
        self._expected = {x.step: x for x in same_data}
        self._exact_until = first + len(exact)
        self._close_until = first + min(len(close), len(exact) + _STEPS_WITHIN_TOLERANCE)
        self._disputed = [x for x in stored.disputed if x.step in self._expected]
        self._hosts |= stored.hosts

    def record(self, step: int, digest: str, loss: float, metrics: Mapping[str, float]) -> None:
        """Raises `CheckpointError` if the step must not be built on."""
        hashes = (self._data_of(step), self._arithmetic, self._rounding, hash_of(sorted(metrics.items())))
        now = Result(step, digest, loss, *hashes, self._manager.launch_id)
        rivals = [x for x in self._disputed if x.step == step]
        if was := self._expected.get(step):
            self._compare(was, rivals, now)
        is_stored = was is not None and step < self._exact_until
        self._done.append(was if was and is_stored else now)
        if rivals:
            self._rewrite()
        elif self._journal and not is_stored:
            self._journal.append(line(*now))

    def forget_from(self, step: int) -> None:
        """For results that are in doubt already, so that the next try need not repeat them."""
        while self._done and self._done[-1].step >= step:
            self._done.pop()
        self._expected, self._disputed = {}, []
        self._rewrite()

    def _compare(self, was: Result, rivals: list[Result], now: Result) -> None:
        step, difference = now.step, self._difference(was, now)
        # A disputed result of other data or other flags is no witness.
        rivals = [x for x in rivals if (x.data, x.arithmetic) == (now.data, now.arithmetic)]
        wrong = [x for x in (was, *rivals) if self._difference(x, now)]
        right = [x for x in (was, *rivals) if x not in wrong]
        if not right:
            self._disputed.append(now)
            self._rewrite()
            alarm = (
                f"Step {step} was trained again, and differs from the first time: {difference}. "
                f"Then it was computed by {self._name(was)}, and now by {self._name(now)}."
            )
            self._manager.note(alarm)
            raise CheckpointError(
                f"{alarm} It is not saved. Launch again: a result that is seen twice stands. For a program "
                f"that does not repeat its results, remove {self._file} first."
            )
        if wrong:
            verdict = (
                f"Step {step} is decided: {self._name(now)} got the result of {self._name(right[0])}, which "
                f"stands. Suspect {' and '.join(map(self._name, wrong))}, which disagreed."
            )
            logger.warning("%s", verdict)
            self._manager.note(verdict)
        del self._expected[step]
        if difference:
            self._expected, self._exact_until = {}, min(self._exact_until, step)
        elif not self._expected:
            logger.info(
                "Steps %d to %d were trained again, and agree: %s.", self._first, step, self._agreement(step)
            )
        self._disputed = [x for x in self._disputed if x.step in self._expected]

    def _difference(self, was: Result, now: Result) -> str | None:
        if now.digest != was.digest:
            return f"its batch has the digest {now.digest}, and had {was.digest}. Suspect the data"
        is_exact = now.step < self._exact_until and self._rounds_alike(was)
        is_close = math.isclose(now.loss, was.loss, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10)
        is_same = repr(now.loss) == repr(was.loss)  # NaN too
        if not is_same and (is_exact or (now.step < self._close_until and not is_close)):
            return f"its loss is {now.loss!r}, and was {was.loss!r}. Suspect the hardware or the code"
        # A wrong update would show in the loss only a step later, when this step may have been saved.
        if is_exact and was.metrics not in (None, now.metrics):
            return "its loss is the same, but another of its metrics is not. Suspect the hardware or the code"
        return None

    def _rounds_alike(self, result: Result) -> bool:
        return self._repeats_exactly and result.rounding == self._rounding

    def _name(self, result: Result) -> str:
        hosts = self._hosts.get(result.launch)
        return name_launch(result.launch, hosts) if hosts else "an earlier launch"

    def _agreement(self, last: int) -> str:
        if last < self._exact_until:
            return "the same batches, and the same losses bit for bit"
        if self._close_until > self._first:
            return (
                f"the same batches, and up to step {self._close_until - 1} the same losses but for rounding"
            )
        return "the same batches (flags have changed, so the losses were not compared)"

    def _data_of(self, step: int) -> int:
        return hash_of(self._data, self._manager.batch_of(step))

    def _rewrite(self) -> None:
        """Stores all that is known, and waits for that."""
        self.close()
        steps = [*self._done, *self._expected.values()]
        launches = {self._manager.launch_id, *(x.launch for x in (*steps, *self._disputed))}
        hosts = {launch: names for launch, names in self._hosts.items() if launch in launches}
        self._journal = Journal(self._file, Results(steps, self._disputed, hosts).encode())

    def close(self) -> None:
        if journal := self._journal:
            self._journal = None
            journal.close(self._manager.options.checkpoint_timeout_seconds)
