"""`Guard`: judges each step of a loop before it may be saved."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from ...runtime.job.agreement import Channel
from ..manager import CheckpointManager
from ..restoring.step_reader import Restored
from . import redone, rollback, spikes
from .results import hash_of
from .rollback import Trained, Trouble

_LOSSES, _WEIGHTS, _SETTING = "recent_losses", "recent_weights", "recent_losses_setting"
_LAST_LOSS = "last_loss"


class Guard:
    """Finds spikes, steps that are not finite, and redone steps that differ. It lasts until a rollback.

        with CheckpointManager(folder, options) as manager:
            while True:
                restored = manager.restore(state, batches)
                state, start = (restored.state, restored.step + 1) if restored else (state, 0)
                with Guard(manager, restored, max_rollbacks=3) as guard:
                    try:
                        for step in range(start, steps):
                            state, loss = train_step(state, next(batches))
                            guard.check(step, loss)
                            manager.save(step, state, batches, metadata=guard.metadata())
                        break
                    except Trouble as trouble:
                        guard.roll_back(trouble)

    All processes make the same calls, with the same numbers.

    Args:
        manager: the run's, once it has restored.
        restored: what that gave.
        max_rollbacks: for how many troubles the whole run may go back. With 0, a spike gets a warning
            and pins the step before it.
        skip_batches: for a trouble that recurs. None: from the checkpoint to the trouble, but at most 200.
        data: what decides the batches, such as their files and size. Its `repr` is compared between launches.
        arithmetic: likewise, the settings of the model and the optimizer.
        mesh: the sizes of the mesh's axes, on which the last bits of a loss depend.
        repeats: whether a resumed run gets the same results again. If not, redone steps are not compared.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        restored: Restored | None,
        *,
        max_rollbacks: int = 0,
        skip_batches: int | None = None,
        data: Any = None,
        arithmetic: Sequence[Any] = (),
        mesh: Mapping[str, int] = {},
        repeats: bool = True,
    ) -> None:
        self._manager, self._max_rollbacks = manager, max_rollbacks
        self._channel = Channel(manager.options.checkpoint_timeout_seconds)
        self._trained = collections.deque[Trained](maxlen=rollback.BATCHES_IN_EVIDENCE)

        stored = restored.metadata if restored and isinstance(restored.metadata, dict) else {}
        scores = (restored and restored.manifest and restored.manifest.metrics) or {}
        self._last_loss = stored.get(_LAST_LOSS, scores.get("loss"))  # Format 2 has only the score.
        # With other data or another model, a loss may rightly jump.
        self._setting = repr([data, *arithmetic])
        stored = stored if stored.get(_SETTING) == self._setting else {}
        self._spikes = spikes.Spikes(stored.get(_LOSSES, ()), stored.get(_WEIGHTS, ()))
        self._last_spike = -math.inf

        hosts: list[Sequence[str]] = []
        self._channel.run("naming the hosts", lambda _: redone.describe_host(), hosts.extend)
        names = list(dict.fromkeys(name for name, _ in hosts))
        attempt = rollback.Attempt(manager.launch_id, names, hash_of(self._setting))
        self._rollbacks = rollback.Rollbacks(manager, self._channel, attempt, max_rollbacks, skip_batches)
        self._redone: redone.Redone | None = None
        if repeats and self._channel.is_leader and manager.launch_id:
            self._redone = redone.Redone(manager, data, arithmetic, mesh, hosts)
            self._redone.begin(restored.step + 1 if restored else 0, self._last_loss)

    def check(
        self,
        step: int,
        loss: float,
        *,
        weight: float = 1.0,
        metrics: Mapping[str, float] = {},
        digest: str = "",
        documents: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        """Call it for every step in order, and before that step is saved.

        Args:
            step: its number.
            loss: its mean loss.
            weight: how many targets that is the mean of, if batches are not all equally full.
            metrics: numbers that must be finite and must repeat, such as the norm of the gradient.
            digest: a hash of its batch.
            documents: names what is in this host's rows, for the evidence of a rollback.

        Raises:
            Trouble: on all processes; pass it to `roll_back`.
            CheckpointError: on process 0, if the step was trained before with another result.
        """
        loss, values = float(loss), {name: float(value) for name, value in metrics.items()}
        if self._redone:
            self._redone.record(int(step), digest, loss, values)
        self._trained.append(Trained(int(step), digest, {"loss": loss} | values, documents))
        earlier = list(self._spikes.losses)
        if bad := _not_finite(values) or _not_finite({"its loss": loss}):
            raise Trouble(f"Step {step} is not finite: {bad}", self._trained, earlier)
        self._last_loss = loss
        if not (problem := self._spikes.judge(loss, float(weight))):
            self._rollbacks.passed(int(step))
            return
        spike = f"Step {step} is a spike: {problem}"
        if self._max_rollbacks:
            raise Trouble(spike, self._trained, earlier)
        if step - self._last_spike > spikes.WINDOW:  # or it is the same trouble
            rollback.keep_way_back(self._manager, self._channel, spike, step)
        self._last_spike = step

    def metadata(self) -> dict[str, Any]:
        """For `save`, so that a resumed run is judged as this one would be. Keys of your own may be added."""
        return {
            _LOSSES: list(self._spikes.losses),
            _WEIGHTS: list(self._spikes.weights),
            _SETTING: self._setting,
            _LAST_LOSS: self._last_loss,
        }

    def roll_back(self, trouble: Trouble) -> None:
        """Takes the run back to a step before the trouble. Restore next, and make another guard.

        The first time, the same batches are trained again. If the trouble recurs, they are skipped.

        Raises:
            UsageError: no rollback is left, or there is no step to go back to.
        """
        plan = self._rollbacks.plan(trouble)
        if self._redone:  # A loss shows what the update before it did, so that step is in doubt too.
            self._redone.forget_from(max(trouble.step - 1, plan.step + 1))
        self.close()
        self._rollbacks.carry_out(plan)

    def close(self) -> None:
        if self._redone:
            self._redone.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _not_finite(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} is {value}" for name, value in values.items() if not math.isfinite(value))
