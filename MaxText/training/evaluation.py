"""The loss on the evaluation data: during a run, for ranking its checkpoints, and of a checkpoint alone."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from .. import checkpointing, convert, data, model, pyconfig
from ..pyconfig import Config
from ..pyconfig.resolve import resolve
from ..runtime.errors import UsageError
from ..runtime.job.agreement import Channel
from ..runtime.log import logger
from .identity import Basis
from .start import Start

LOSS = "eval/avg_loss"


class Evaluator:
    """`like` is the run's training data, whose BOS and EOS the evaluation data must share."""

    def __init__(
        self,
        config: Config,
        mesh: jax.sharding.Mesh,
        watchdog: checkpointing.Watchdog,
        like: data.Batches | None = None,
    ) -> None:
        self._watchdog = watchdog
        sharding = model.batch_sharding(mesh)
        self._batches = functools.partial(data.eval_batches, config, sharding, like)
        self._most = config.eval_steps if config.eval_steps > 0 else None
        self._step = model.make_eval_step(config, mesh)

    def run(self, params: Any, gives_up: Callable[[int], bool] = lambda number: False) -> dict[str, float]:
        """The metrics; none if no token has weight, or if `gives_up` says so before one of the batches."""
        sums = []
        self._watchdog.begin("opening the evaluation data", start_up=True)
        with self._batches() as batches:
            for number, batch in enumerate(itertools.islice(batches, self._most)):
                self._watchdog.begin(f"batch {number} of the evaluation")
                if gives_up(number):
                    return {}
                sums.append(self._step(params, batch.arrays))
                jax.block_until_ready(sums[-2:-1])  # The devices stay one batch ahead, and no more.
        total, weight = (sum(float(pair[part]) for pair in sums) for part in range(2))
        return {LOSS: total / weight} if weight else {}


def ranks_checkpoints(config: Config) -> bool:
    return bool(config.enable_checkpointing and config.checkpoint_keep_best) and (
        config.checkpoint_best_metric == LOSS
    )


def is_due(config: Config, step: int) -> bool:
    """After every `eval_interval` steps. To rank checkpoints, it moves to the steps that periods save at."""
    if config.eval_interval <= 0:
        return False
    if ranks_checkpoints(config):
        return (step > 0 and step % config.eval_interval == 0) or step + 1 == config.steps
    return (step + 1) % config.eval_interval == 0


def check_ranking(config: Config) -> None:
    """Refuses a `checkpoint_best_metric` that no step would ever have."""
    known, name = ["loss", *model.METRICS, LOSS], config.checkpoint_best_metric
    if config.checkpoint_keep_best and name not in known:
        raise UsageError(f"checkpoint_best_metric={name} is not one of {', '.join(known)}.")
    if ranks_checkpoints(config) and config.eval_interval <= 0:
        raise UsageError(f"checkpoint_best_metric={name} needs evaluations. Set eval_interval.")


def scores(config: Config, values: Mapping[str, float]) -> dict[str, float | None]:
    """What a checkpoint records of its step's `values`. With None, a step is not among the best."""
    found: dict[str, float | None] = {"loss": values["learning/loss"]}
    for name in (config.checkpoint_best_metric, LOSS):
        if name in values or (name == LOSS and ranks_checkpoints(config)):
            found[name] = values[name] if math.isfinite(values.get(name, math.nan)) else None
    return found


def evaluate_checkpoint(
    settings: pyconfig.Settings,
    mesh_of: Callable[[Config], jax.sharding.Mesh],
    watchdog: checkpointing.Watchdog,
    channel: Channel,
) -> int:
    """What `eval_only` does. It reads the parameters alone, and never claims the run's folder."""
    given = resolve(settings)
    path = given.load_parameters_path or given.load_full_state_path or given.checkpoint_dir
    basis = channel.lead(
        f"looking for {path}",
        lambda _: vars(Basis.of(checkpointing.open_checkpoint(path), "load_parameters_path")),
    )
    start = Start(settings, Basis(**basis), mesh_of)
    config, mesh = start.config, start.mesh
    params = checkpointing.load(
        path,
        {"params": model.abstract_params(config, mesh)},
        checkpointing.Options.from_flags(config),
        adapt=functools.partial(convert.adapt_params, config),
        config=config.to_dict(),
    )["params"]
    if not (values := Evaluator(config, mesh, watchdog).run(params)):
        raise UsageError(f"grain_eval_files={config.grain_eval_files} holds no token to predict.")
    logger.info("eval loss %.6f", values[LOSS])
    return 0
