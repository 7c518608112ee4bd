"""One process's life around the loop: reading the config, joining the job, and leaving it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import checkpointing, data, model, pyconfig
from ..checkpointing.run import unjoined
from ..pyconfig.resolve import resolve
from ..runtime.errors import CheckpointError, UsageError
from ..runtime.job import launcher, preemption
from ..runtime.job.agreement import Channel
from ..runtime.job.distributed import compile_alike
from ..runtime.job.mesh import create_mesh, name_axes
from ..runtime.log import logger
from ..runtime.storage import locate
from . import compilation_cache, evaluation
from .metrics import Metrics
from .start import OtherBasis, Start, expected_basis


@dataclasses.dataclass
class Job:
    """What the loop works with."""

    config: pyconfig.Config
    start: Start
    mesh: jax.sharding.Mesh
    abstract_state: Any
    batches: data.Batches
    watchdog: checkpointing.Watchdog
    channel: Channel
    always_closed: contextlib.ExitStack
    """What is closed even after a failure: a running save, and the metrics."""
    manager: checkpointing.CheckpointManager = dataclasses.field(init=False)
    metrics: Metrics = dataclasses.field(init=False)

    def open(self) -> None:
        """Begins a launch."""
        config, enter = self.config, self.always_closed.enter_context
        self.metrics = enter(contextlib.closing(Metrics(config)))
        self.manager = checkpointing.CheckpointManager(
            config.checkpoint_dir or ".",
            checkpointing.Options.from_flags(config),
            config=config.to_dict(),
            on_event=self.metrics.record_event,
        )
        enter(self.manager)


def run_job(arguments: Sequence[str], train: Callable[[Job], int]) -> int:
    """Returns `train`'s exit status. Any process's error is printed by all, and ends all with its own."""
    preemption.save_on_sigusr1()
    with contextlib.ExitStack() as outer:
        try:
            if text := pyconfig.printout(arguments):
                print(text)
                return 0
            settings = pyconfig.read_settings(arguments)
            config = resolve(settings)
            with launcher.joining():
                _join(config)  # a signal ends this wait at once: there is nothing to save yet
            if config.enable_checkpointing and config.enable_autocheckpoint and not config.eval_only:
                outer.enter_context(preemption.listening(ctrl_c=True))
        except CheckpointError as error:
            logger.error("%s", error)
            return error.exit_status
        watch, always_closed = checkpointing.Watchdog(config.step_timeout_seconds), contextlib.ExitStack()
        watch.clean_up = always_closed.close
        try:
            channel = Channel(config.checkpoint_timeout_seconds)
            compilation_cache.set_up(config.jax_cache_dir, jax.default_backend(), channel)
            if config.eval_only:
                status = evaluation.evaluate_checkpoint(settings, mesh_of, watch, channel)
            else:
                status = set_up_and_train(settings, train, watch, channel, always_closed, outer)
            watch.begin("the end of the job", seconds=4 * config.checkpoint_timeout_seconds)
            always_closed.close()
            channel.run("finishing", lambda _: None)
            watch.dismiss()
        except (Exception, KeyboardInterrupt) as error:
            watch.fail(error)
        return status


def _join(config: pyconfig.Config) -> None:
    timeouts = config.jax_distributed_initialization_timeout, config.jax_heartbeat_timeout_seconds
    try:
        checkpointing.initialize_distributed(config.hardware, *timeouts)
    except CheckpointError as error:
        if config.enable_checkpointing and not (config.eval_only or isinstance(error, UsageError)):
            unjoined.record(locate(config.checkpoint_dir), error)
        raise
    if jax.process_index() > 0:
        logger.setLevel(max(logger.level, logging.WARNING))
    compile_alike()


def mesh_of(config: pyconfig.Config, devices: Sequence[Any] | None = None) -> jax.sharding.Mesh:
    return create_mesh(*parallelism(config), config.num_slices, devices, config.base_emb_dim)


def parallelism(config: pyconfig.Config) -> tuple[tuple[int | None, int, int], tuple[int, int, int]]:
    """The mesh's sizes inside a slice, and across slices."""
    ici = (config.ici_data_parallelism, config.ici_fsdp_parallelism, config.ici_tensor_parallelism)
    dcn = (config.dcn_data_parallelism, config.dcn_fsdp_parallelism, config.dcn_tensor_parallelism)
    return ici, dcn


def set_up_and_train(
    settings: pyconfig.Settings,
    train: Callable[[Job], int],
    watchdog: checkpointing.Watchdog,
    channel: Channel,
    always_closed: contextlib.ExitStack,
    others: contextlib.ExitStack,
) -> int:
    """Whatever can refuse the config comes first, so that a doomed launch never takes over the folder."""
    given = resolve(settings)
    evaluation.check_ranking(given)
    start = Start(settings, expected_basis(given, channel), mesh_of)
    while True:
        mesh = start.mesh
        job = Job(
            start.config, start, mesh, *_prepare(start.config, mesh, others), watchdog, channel, always_closed
        )
        job.open()
        try:
            return train(job)
        except checkpointing.SupersededError:
            job.metrics.abandon()
            raise
        except OtherBasis as other:
            start = Start(settings, other.basis, mesh_of, is_final=True)
        job.manager.close("set up again, with its checkpoint's config")
        always_closed.close()
        job.batches.close()
        channel.run("ending the launch", lambda _: None)


def _prepare(
    config: pyconfig.Config, mesh: jax.sharding.Mesh, others: contextlib.ExitStack
) -> tuple[Any, data.Batches]:
    """The state's outline, and the training data."""
    abstract, options = model.abstract_state(config, mesh), checkpointing.Options.from_flags(config)
    checkpointing.validate_sharding(
        abstract, options, abstract["params"], ways=mesh.size // mesh.shape["data"]
    )
    rows, sharding = config.global_batch(mesh.size), model.batch_sharding(mesh)
    batches = others.enter_context(data.train_batches(config, sharding))
    if config.eval_interval > 0:
        data.eval_batches(config, sharding).close()

    logger.info(
        "Devices: %d %s in %d process(es); mesh %s.",
        mesh.size,
        jax.default_backend(),
        jax.process_count(),
        name_axes(mesh),
    )
    count, trained = (
        sum(leaf.size for leaf in jax.tree.leaves(params))
        for params in (abstract["params"], model.without_frozen(config, abstract["params"]))
    )
    size = f"{count:,} parameters" + f", of which {trained:,} are trained" * (trained < count)
    logger.info("Model: %s; batches of %d x %d tokens.", size, rows, config.max_target_length)
    if padding := len(model.abstract_batch(config, mesh)["inputs"]) - rows:
        logger.info("To split evenly over this mesh, each batch gets %d more row(s) without weight.", padding)
    logger.info("Checkpoints: %s.", locate(config.checkpoint_dir) if config.enable_checkpointing else "off")

    if config.steps > config.learning_rate_schedule_steps and jax.process_index() == 0:
        logger.warning(
            "The learning rate is 0 from step %d on (learning_rate_schedule_steps), but steps=%d.",
            config.learning_rate_schedule_steps,
            config.steps,
        )
    return abstract, batches
