"""Reading a stored state whose layout is not quite the trainer's."""

from typing import Any

from ..checkpointing import Adaptation, Checkpoint
from ..pyconfig import Config


def adapt_state(config: Config, stored: Checkpoint, template: Any) -> Adaptation:
    """For a whole state."""
    return Adaptation(template, ignore=("nnx_aux",))


def adapt_params(config: Config, stored: Checkpoint, template: Any) -> Adaptation:
    """For `{"params": ...}` alone."""
    return Adaptation(template, ignore=("nnx_aux", "step", "opt_state"))
