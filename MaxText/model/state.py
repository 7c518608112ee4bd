"""The training state, a plain dict with the key paths of MaxText's: step, params and opt_state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ..pyconfig import Config
from .optimizer import adamw
from .parameters import Params, abstract_params, initial_params
from .sharding import replicated, shardings_of

State = dict[str, Any]


def abstract_state(config: Config, mesh: Mesh) -> State:
    """The state as shapes with shardings: the template for a restore. Allocates nothing."""
    params, optimizer = abstract_params(config, mesh), adamw(config)
    counter = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(mesh))
    opt_state = optax.tree_utils.tree_map_params(
        optimizer,
        lambda _moment, parameter: parameter,
        jax.eval_shape(optimizer.init, params),
        params,
        transform_non_params=lambda _count: counter,
    )
    return {"step": counter, "params": params, "opt_state": opt_state}


def create_state(config: Config, mesh: Mesh, params: Params | None = None) -> State:
    """The state before the first step, born sharded.

    Given `params`, in the form of `abstract_params(config, mesh)`, it takes them over without a copy.
    """
    shardings = shardings_of(abstract_state(config, mesh))
    if params is None:
        params = initial_params(config, mesh)
    step, opt_state = jax.jit(
        lambda params: (jnp.zeros((), jnp.int32), adamw(config).init(params)),
        out_shardings=(shardings["step"], shardings["opt_state"]),
    )(params)
    return {"step": step, "params": params, "opt_state": opt_state}
