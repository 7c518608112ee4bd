"""The training state, a plain dict with the key paths of MaxText's: step, params and opt_state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ..pyconfig import Config
from .frozen import without_frozen
from .optimizer import adamw
from .parameters import Params, abstract_params, make_initial_params
from .sharding import replicated, shardings_of

State = dict[str, Any]


def abstract_state(config: Config, mesh: Mesh) -> State:
    """The state as shapes with shardings: the template for a restore. Allocates nothing."""
    params, optimizer = abstract_params(config, mesh), adamw(config)
    counter = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(mesh))
    opt_state = jax.tree.map(
        lambda node: without_frozen(config, params) if _is_moment(node) else counter,
        jax.eval_shape(optimizer.init, params),
        is_leaf=_is_moment,
    )
    return {"step": counter, "params": params, "opt_state": opt_state}


def _is_moment(node: Any) -> bool:
    return isinstance(node, dict) and "params" in node


def create_state(config: Config, mesh: Mesh, params: Params | None = None) -> State:
    """The state before the first step, born sharded.

    Given `params`, in the form of `abstract_params(config, mesh)`, it takes them over without a copy.
    """
    if params is None:
        params = make_initial_params(config, mesh)()
    step, opt_state = make_optimizer_start(config, mesh)(params)
    return {"step": step, "params": params, "opt_state": opt_state}


def make_optimizer_start(config: Config, mesh: Mesh) -> jax.stages.Wrapped:
    """`params -> (step, opt_state)`, before the first step."""
    shardings = shardings_of(abstract_state(config, mesh))
    return jax.jit(
        lambda params: (jnp.zeros((), jnp.int32), adamw(config).init(params)),
        out_shardings=(shardings["step"], shardings["opt_state"]),
    )
