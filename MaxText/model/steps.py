"""The jitted training and evaluation steps.

A batch holds int32 arrays [rows, length] under MaxText's names: inputs, targets, inputs_position,
inputs_segmentation and targets_segmentation. A target in segment 0 is padding, and has no weight.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ..pyconfig import Config
from .decoder import logits
from .frozen import with_frozen, without_frozen
from .optimizer import adamw, learning_rate_schedule
from .parameters import Params, abstract_params
from .sharding import batch_sharding, replicated, shardings_of
from .state import State, abstract_state

Batch = Mapping[str, jax.Array]
Metrics = dict[str, jax.Array]

METRICS = tuple(
    f"learning/{name}"
    for name in ("loss", "grad_norm", "param_norm", "current_learning_rate", "total_weights")
)


def abstract_batch(config: Config, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    rows = config.padded_batch(mesh.size, ways=mesh.size // mesh.shape["tensor"])
    tokens = jax.ShapeDtypeStruct((rows, config.max_target_length), jnp.int32, sharding=batch_sharding(mesh))
    names = ("inputs", "targets", "inputs_position", "inputs_segmentation", "targets_segmentation")
    return dict.fromkeys(names, tokens)


def compile_train_step(config: Config, mesh: Mesh) -> jax.stages.Compiled:
    """Needs no state and no batch, so it can run while they are being read."""
    return (
        make_train_step(config, mesh)
        .lower(abstract_state(config, mesh), abstract_batch(config, mesh))
        .compile()
    )


def make_train_step(config: Config, mesh: Mesh) -> jax.stages.Wrapped:
    """`(state, batch) -> (state, metrics)` for one global batch. The old state is donated."""
    shardings = shardings_of(abstract_state(config, mesh))

    def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
        loss, grads = _loss_and_grads(config, mesh, state["params"], batch)
        grad_norm = _norm(grads)
        if threshold := config.gradient_clipping_threshold:
            grads = optax.tree.scale(threshold / jnp.maximum(grad_norm, threshold), grads)
        # A frozen parameter passes through untouched: even to add zero would change a -0.0 or a denormal.
        trained = without_frozen(config, state["params"])
        updates, opt_state = adamw(config).update(grads, state["opt_state"], trained)
        params = with_frozen(config, optax.apply_updates(trained, updates), state["params"])
        # Float32 gradients have widened the moments of bfloat16 weights.
        opt_state = optax.tree.cast_like(opt_state, state["opt_state"])
        rate = learning_rate_schedule(config)(state["step"])
        metrics = dict(zip(METRICS, (loss, grad_norm, _norm(params), rate, _weight(batch)), strict=True))
        return {"step": state["step"] + 1, "params": params, "opt_state": opt_state}, metrics

    return jax.jit(
        train_step,
        in_shardings=(shardings, None),
        out_shardings=(shardings, replicated(mesh)),
        donate_argnums=0,
    )


def make_eval_step(config: Config, mesh: Mesh) -> jax.stages.Wrapped:
    """`(params, batch) -> (loss_sum, weight_sum)`: sums, so that batches of any weight add up."""

    def eval_step(params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        # In microbatches too: a global batch that needs them for training may not fit in one piece.
        losses = jax.lax.map(functools.partial(_loss_sum, config, mesh, params), _microbatches(config, batch))
        return losses.sum(), _weight(batch)

    shardings = shardings_of(abstract_params(config, mesh))
    return jax.jit(eval_step, in_shardings=(shardings, None), out_shardings=replicated(mesh))


def _loss_and_grads(config: Config, mesh: Mesh, params: Params, batch: Batch) -> tuple[jax.Array, Params]:
    """The mean loss over the batch's tokens and the trained parameters' gradient, summed in float32."""
    # Each microbatch is divided by the weight of the whole batch, so every token counts the same.
    weight = jnp.maximum(_weight(batch), 1)
    shardings = shardings_of(without_frozen(config, abstract_params(config, mesh)))
    trained = without_frozen(config, params)

    def share_of_loss(trained: Params, microbatch: Batch) -> jax.Array:
        return _loss_sum(config, mesh, with_frozen(config, trained, params), microbatch) / weight

    def accumulate(total: Params, microbatch: Batch) -> tuple[Params, jax.Array]:
        loss, grads = jax.value_and_grad(share_of_loss)(trained, microbatch)
        return jax.lax.with_sharding_constraint(optax.tree.add(total, grads), shardings), loss

    zeros = optax.tree.zeros_like(trained, jnp.float32)
    grads, losses = jax.lax.scan(accumulate, zeros, _microbatches(config, batch))
    return losses.sum(), grads


def _microbatches(config: Config, batch: Batch) -> Batch:
    """Deals the rows out like cards, so that each stays on the device that has it."""
    count = config.gradient_accumulation_steps
    return {name: rows.reshape(-1, count, rows.shape[1]).swapaxes(0, 1) for name, rows in batch.items()}


def _loss_sum(config: Config, mesh: Mesh, params: Params, batch: Batch) -> jax.Array:
    predicted = logits(
        config, params, batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"], mesh=mesh
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(predicted, batch["targets"])
    return jnp.sum(losses, where=batch["targets_segmentation"] != 0)


def _weight(batch: Batch) -> jax.Array:
    return jnp.count_nonzero(batch["targets_segmentation"])


def _norm(tree: Any) -> jax.Array:
    return optax.tree.norm(optax.tree.cast(tree, jnp.float32))
