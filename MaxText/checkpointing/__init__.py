"""Exact, fast checkpoints for any JAX trainer. Start with `CheckpointManager`.

This package and `runtime` beside it know nothing of the rest, and work when copied into another package.
"""

from ..runtime.errors import (
    CheckpointError,
    DamageError,
    MismatchError,
    StallError,
    StorageError,
    SupersededError,
    UsageError,
)
from ..runtime.job.distributed import initialize_distributed
from ..runtime.job.failure import FailureWatch
from ..runtime.job.watchdog import Watchdog
from .arrays.sharding_checks import validate_sharding
from .arrays.tree import Deferred, Leaf
from .forks.maxtext import (
    create_orbax_checkpoint_manager,
    load_params_from_path,
    load_state_if_possible,
    save_checkpoint,
    save_params_to_path,
)
from .forks.pmap import from_pmap, to_pmap
from .format.checkpoint import Checkpoint, Files
from .guard import Guard, Trouble
from .manager import CheckpointManager, Event, follow
from .options import Options
from .restoring.loading import describe, load, open_checkpoint
from .restoring.matching import Surgery
from .restoring.step_reader import Adaptation, Restored, config_changes
from .run import rewind, undo_rewind
from .saving.standalone import save

__all__ = [
    "Adaptation",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DamageError",
    "Deferred",
    "Event",
    "FailureWatch",
    "Files",
    "Guard",
    "Leaf",
    "MismatchError",
    "Options",
    "Restored",
    "StallError",
    "StorageError",
    "SupersededError",
    "Surgery",
    "Trouble",
    "UsageError",
    "Watchdog",
    "config_changes",
    "create_orbax_checkpoint_manager",
    "describe",
    "follow",
    "from_pmap",
    "initialize_distributed",
    "load",
    "load_params_from_path",
    "load_state_if_possible",
    "open_checkpoint",
    "rewind",
    "save",
    "save_checkpoint",
    "save_params_to_path",
    "to_pmap",
    "undo_rewind",
    "validate_sharding",
]
