"""Orbax's classes on our manager. They take Orbax's options, policies and args, and return its types.

    MaxText.checkpointing.orbax.install()  # for all of Orbax's own classes, wherever they are imported
    from MaxText.checkpointing.orbax import CheckpointManager  # or just for ocp.CheckpointManager
    from MaxText.checkpointing.orbax import Checkpointer  # or for ocp.v1.training.Checkpointer

They are a translation, and hold no state of the run. This package may import `manager` and all below it.
`v0` and `v1` have the two managers' calls, and `translation` what they share. `bare/` has the calls that take
a path, and `items/` turns Orbax's arguments into our items.
"""

from . import supervision
from .bare.v1_functions import load, load_checkpointables
from .installing import install
from .v0 import CheckpointManager
from .v1 import Checkpointer

__all__ = ["CheckpointManager", "Checkpointer", "install", "load", "load_checkpointables", "supervision"]
