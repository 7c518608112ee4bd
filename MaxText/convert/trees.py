"""Which of a step's trees a command works on, and which of its leaves are the parameters."""

from ..checkpointing import Checkpoint, Leaf, open_checkpoint
from ..checkpointing.arrays.tree import STATE_NAMES
from ..checkpointing.directory.finding import naming_damage
from ..checkpointing.format.checkpoint import state_among
from ..checkpointing.format.safetensors import SafetensorsCheckpoint
from ..runtime.errors import UsageError

PARAMS = "params"
_NAMES_OF_PARAMETERS = (PARAMS, "model_params")  # the second is Tunix's


def open_tree(path: str, item: str | None) -> Checkpoint:
    """The checkpoint with `item` as its state.

    With none, that is its own state if it has `params`, and else a tree that is named as parameters.
    """
    stored = open_checkpoint(path)
    state = state_among(stored.trees)
    named = next((name for name in _NAMES_OF_PARAMETERS if name in stored.trees), state)
    chosen = item or (state if state and _branch(stored, state) else named)
    if not stored.trees:
        raise UsageError(f"{stored.location} holds no tree; it has {', '.join(stored.items)}.")
    if not chosen or chosen not in stored.trees:
        problem = f"has no tree {item}" if item else "holds several trees"
        raise UsageError(f"{stored.location} {problem}. Name one with --item: {', '.join(stored.trees)}.")
    stored.state_item = chosen
    with naming_damage(stored.location):
        stored.tree(chosen)
    return stored


def parameters(stored: Checkpoint, is_named: bool = False) -> list[Leaf]:
    """All of a state that is the parameters, or else its branch `params`, which may be empty.

    `is_named` says that the user has chosen the tree, as one that holds parameters.
    """
    item, leaves = stored.state_item or "", list(stored.leaves.values())
    if is_all_parameters(stored, item):
        return leaves
    return _branch(stored, item) or (leaves if is_named and item not in STATE_NAMES else [])


def is_all_parameters(stored: Checkpoint, item: str) -> bool:
    # Stock Orbax's tree has no name but its folder's, when it is opened alone.
    may_be = isinstance(stored, SafetensorsCheckpoint) or stored.folder(item).name in _NAMES_OF_PARAMETERS
    return item in _NAMES_OF_PARAMETERS or (may_be and not _branch(stored, item))


def _branch(stored: Checkpoint, item: str) -> list[Leaf]:
    return [leaf for leaf in stored.tree(item).values() if leaf.is_below(PARAMS)]
