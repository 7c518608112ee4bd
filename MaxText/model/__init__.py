"""A Llama-style decoder in plain JAX, with MaxText's parameter names, its AdamW state and its steps."""

from .decoder import logits
from .frozen import without_frozen
from .parameters import abstract_params, make_initial_params
from .sharding import batch_sharding
from .state import abstract_state, create_state, make_optimizer_start
from .steps import METRICS, abstract_batch, compile_train_step, make_eval_step, make_train_step

__all__ = [
    "METRICS",
    "abstract_batch",
    "abstract_params",
    "abstract_state",
    "batch_sharding",
    "compile_train_step",
    "create_state",
    "logits",
    "make_eval_step",
    "make_initial_params",
    "make_optimizer_start",
    "make_train_step",
    "without_frozen",
]
