"""The loss on the evaluation data: during a run, for ranking its checkpoints, and of a checkpoint alone."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from .. import checkpointing, convert, data, model, pyconfig
from ..checkpointing.format.manifest import Manifest
from ..pyconfig import Config
from ..pyconfig.resolve import resolve
from ..runtime.errors import UsageError
from ..runtime.job.agreement import Channel
from ..runtime.log import logger
from .identity import Basis
from .start import Start

LOSS = "eval/avg_loss"
_RESULTS = "evaluations.jsonl"
_A_YEAR = 365 * 24 * 3600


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
    if ranks_checkpoints(config) and config.eval_interval <= 0 and not config.eval_follow:
        raise UsageError(
            f"checkpoint_best_metric={name} needs evaluations. Set eval_interval or eval_follow."
        )


def scores(config: Config, values: Mapping[str, float]) -> dict[str, float | None]:
    """What a checkpoint records of its step's `values`. With None, a step is not among the best."""
    found: dict[str, float | None] = {"loss": values["learning/loss"]}
    for name in (config.checkpoint_best_metric, LOSS):
        if name in values or (name == LOSS and ranks_checkpoints(config) and not config.eval_follow):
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
    if given.eval_follow:  # The load paths only say where the run began. Its config comes with a step.
        if not (first := next(_follow(given, watchdog, items=()), None)):
            raise UsageError(f"The run in {given.checkpoint_dir} has finished with no step to evaluate.")
        path = str(first.location)
    basis = channel.lead(
        f"looking for {path}",
        lambda _: vars(Basis.of(checkpointing.open_checkpoint(path), "load_parameters_path")),
    )
    start = Start(settings, Basis(**basis), mesh_of)
    config, mesh = start.config, start.mesh
    template, options = (
        {"params": model.abstract_params(config, mesh)},
        checkpointing.Options.from_flags(config),
    )
    adapt, evaluator = functools.partial(convert.adapt_params, config), Evaluator(config, mesh, watchdog)

    def loss_of(state: Any) -> float:
        if not (values := evaluator.run(state["params"])):
            raise UsageError(f"grain_eval_files={config.grain_eval_files} holds no token to predict.")
        return values[LOSS]

    if not config.eval_follow:
        state = checkpointing.load(path, template, options, adapt=adapt, config=config.to_dict())
        logger.info("eval loss %.6f", loss_of(state))
        return 0
    options = dataclasses.replace(options, read_only=True)
    with checkpointing.CheckpointManager(config.checkpoint_dir, options) as reader:
        for restored in _follow(config, watchdog, template=template, adapt=adapt, every=True, lacking=LOSS):
            loss, step, manifest = loss_of(restored.state), restored.step, restored.manifest
            del restored  # or the devices would hold two sets of parameters
            logger.info("step %d  eval loss %.6f", step, loss)
            channel.lead(f"scoring step {step}", functools.partial(_score, reader, step, manifest, loss))
    return 0


def _follow(config: Config, watchdog: checkpointing.Watchdog, **how: Any) -> Iterator[checkpointing.Restored]:
    options, timeout = checkpointing.Options.from_flags(config), config.eval_follow_timeout_seconds or None
    steps = checkpointing.follow(config.checkpoint_dir, options=options, timeout_seconds=timeout, **how)

    def wait() -> checkpointing.Restored | None:
        watchdog.begin("waiting for the run's next step", seconds=_A_YEAR, start_up=True)
        return next(steps, None)

    return iter(wait, None)


def _score(
    reader: checkpointing.CheckpointManager, step: int, manifest: Manifest | None, loss: float, _: object
) -> None:
    """The line comes first: after a kill, a step with no score is evaluated again."""
    result = {LOSS: loss if math.isfinite(loss) else None}
    origin = {"run_id": manifest.run_id, "launch_id": manifest.launch_id} if manifest else {}
    file, line = reader.directory / _RESULTS, json.dumps({"step": step, **result, **origin}).encode() + b"\n"
    file.append(line) if file.exists() else file.write_bytes(line)
    now = reader.infos().get(step)
    if now and (not manifest or now.time == manifest.time):  # or a rewind has put another in its place
        with contextlib.suppress(UsageError):  # retention has just deleted it
            reader.add_metrics(step, result)
