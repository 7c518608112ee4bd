"""Exact, fast checkpoints for any JAX trainer. Start with `CheckpointManager`.

This package and `runtime` beside it know nothing of the rest, and work when copied into another package.
"""

from ..runtime.distributed import initialize_distributed
from ..runtime.errors import (
    CheckpointError,
    DamageError,
    MismatchError,
    StallError,
    StorageError,
    SupersededError,
    UsageError,
)
from .checkpoint import Checkpoint
from .loading import describe, load, open_checkpoint
from .manager import CheckpointManager
from .maxtext_api import (
    create_orbax_checkpoint_manager,
    load_params_from_path,
    load_state_if_possible,
    save_checkpoint,
    save_params_to_path,
)
from .options import Options
from .pmap import from_pmap, to_pmap
from .restoring import Adaptation, Restored, config_changes
from .rewinding import rewind, undo_rewind
from .saver import Event
from .tree import Deferred, Leaf
from .validation import validate_sharding

__all__ = [
    "Adaptation",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DamageError",
    "Deferred",
    "Event",
    "Leaf",
    "MismatchError",
    "Options",
    "Restored",
    "StallError",
    "StorageError",
    "SupersededError",
    "UsageError",
    "config_changes",
    "create_orbax_checkpoint_manager",
    "describe",
    "from_pmap",
    "initialize_distributed",
    "load",
    "load_params_from_path",
    "load_state_if_possible",
    "open_checkpoint",
    "rewind",
    "save_checkpoint",
    "save_params_to_path",
    "to_pmap",
    "undo_rewind",
    "validate_sharding",
]
