"""The programs that a job runs, as the trainer and the checkpointing module build them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from .. import model
from ..checkpointing.restoring import exchange, exchange_plan
from ..pyconfig import Config
from ..runtime.errors import UsageError
from ..runtime.job.mesh import AXES, axis_sizes
from ..training.job import mesh_of, parallelism
from .targets import Target

TRAINING = "train step"


class Program(NamedTuple):
    name: str
    function: jax.stages.Wrapped
    arguments: tuple[Any, ...]
    held: Any
    """The large arrays that it takes or makes."""
    beside: Any = ()
    """What else is on the devices while it runs."""


class Meshes(NamedTuple):
    training: Any
    exchange: Any

    @staticmethod
    def to_compile(config: Config, target: Target) -> "Meshes":
        devices = target.devices()  # of which GPUs do not say which node they are on
        config = dataclasses.replace(config, num_slices=config.num_slices or target.slices)
        return Meshes(mesh_of(config, devices), exchange.exchange_mesh(devices))

    @staticmethod
    def to_lower(config: Config, target: Target) -> "Meshes":
        """Meshes with sizes and a kind of chip, and no devices."""
        if jax.__version_info__ < (0, 10, 1):
            raise UsageError(
                "Lowering for absent hardware needs jax 0.10.1. `make compile-check` has its own."
            )
        count, slices = target.slices * target.chips, config.num_slices or target.slices
        ici, dcn = axis_sizes(*parallelism(config), count // slices, slices, config.base_emb_dim)
        chip = AbstractDevice(target.chip.kind, target.chip.cores, target.chip.platform)

        def mesh(sizes: tuple[int, ...], axes: tuple[str, ...]) -> AbstractMesh:
            return AbstractMesh(sizes, axes, (AxisType.Auto,) * len(axes), abstract_device=chip)

        lanes = target.devices_a_process
        return Meshes(
            mesh(tuple(map(math.prod, zip(ici, dcn, strict=True))), AXES),
            mesh((count // lanes, lanes), exchange.AXES),
        )


def programs(config: Config, meshes: Meshes) -> Iterator[Program]:
    mesh = meshes.training
    state, batch = model.abstract_state(config, mesh), model.abstract_batch(config, mesh)
    params, moments = state["params"], state["opt_state"]
    yield Program("initial parameters", model.make_initial_params(config, mesh), (), params)
    yield Program(
        "initial optimizer state", model.make_optimizer_start(config, mesh), (params,), moments, params
    )
    yield Program(TRAINING, model.make_train_step(config, mesh), (state, batch), state)
    yield Program("eval step", model.make_eval_step(config, mesh), (params, batch), params, moments)
    processes, lanes = meshes.exchange.axis_sizes
    if processes > 1:
        widest = exchange_plan.slot_width(2**62, processes, unit=4 * lanes)
        slot = exchange.slot_type(meshes.exchange, widest)
        yield Program("exchange", exchange.all_to_all(meshes.exchange), (slot,), [slot, slot], state)


def device_bytes(arrays: Any) -> int:
    """What one device holds of them."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))
