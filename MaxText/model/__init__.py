"""A Llama-style decoder in plain JAX, with MaxText's parameter names, its AdamW state and its steps."""

from .decoder import logits
from .parameters import abstract_params
from .sharding import batch_sharding
from .state import abstract_state, create_state
from .steps import make_eval_step, make_train_step

__all__ = [
    "abstract_params",
    "abstract_state",
    "batch_sharding",
    "create_state",
    "logits",
    "make_eval_step",
    "make_train_step",
]
