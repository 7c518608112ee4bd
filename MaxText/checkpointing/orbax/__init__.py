"""Stand-ins for Orbax's two managers. They take Orbax's options, policies and args, and return its types.

    from MaxText.checkpointing.orbax import CheckpointManager  # for ocp.CheckpointManager
    from MaxText.checkpointing.orbax import Checkpointer  # for ocp.v1.training.Checkpointer

They are a translation, and the work is done by the one `manager`, which this package may import with all
below it. `v0` and `v1` have the two sets of calls, and `translation` what they share. `trees` and `handlers`
turn Orbax's arguments into our items.
"""

from .v0 import CheckpointManager
from .v1 import Checkpointer
from .v1_functions import load, load_checkpointables

__all__ = ["CheckpointManager", "Checkpointer", "load", "load_checkpointables"]
