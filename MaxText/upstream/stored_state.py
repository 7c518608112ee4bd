"""Whether a stored state fits MaxText's model. MaxText asks only that the weights it needs are there."""

import sys
from typing import Any

import jax

from ..checkpointing import Checkpoint
from ..checkpointing.arrays.tree import Kind, keys_of
from ..convert.settings import SHAPELESS_FLAGS
from ..runtime.errors import MismatchError, listing

_WEIGHTS, _OTHER_VARIABLES = "params", "nnx_aux"
_THEIR_SCALING = {  # constants of MaxText's LLaMARotaryEmbedding
    "rope_scaling_factor": 8,
    "rope_low_frequency_factor": 1,
    "rope_high_frequency_factor": 4,
    "rope_original_max_position": 8192,
}


def require_same_leaves(source: Checkpoint, target: Any, weights_only: bool = False) -> None:
    """MaxText loads partially, so it would drop stored leaves, and start a missing optimizer afresh."""
    wanted = {"/".join(map(str, keys_of(path))) for path, _ in jax.tree.leaves_with_path(target)}
    stored = {leaf.path for leaf in source.leaves.values() if leaf.kind is not Kind.EMPTY}
    unread, absent = sorted(stored - wanted), sorted(wanted - stored)
    if weights_only:
        unread, absent = [x for x in unread if _top(x) in target.keys() - {_OTHER_VARIABLES}], []
    problems = [f"{path} is stored, and would be left out" for path in unread]
    problems += [f"{path} is not stored" for path in absent if _top(path) not in (_WEIGHTS, _OTHER_VARIABLES)]
    if problems:
        raise MismatchError(
            f"{source.location} does not fit this model:{listing(problems)}\n"
            "Give the flags that it was trained with. If the change is meant, set allow_partial_restore=true."
        )


def _top(path: str) -> str:
    return path.partition("/")[0]


def needs_interleaving(source: Checkpoint, config: Any) -> bool:
    """Whether the weights are in our trainer's order, and MaxText's RoPE pairs neighbouring features.

    Raises:
        MismatchError: their order is unknown, or MaxText would compute another model with them.
    """
    if source.has_orbax_layout:
        return False
    interleaves = config.model_name.startswith("llama3.1") or config.rope_type.lower().startswith("llama3.1")
    saved = (source.manifest and source.manifest.config) or {}
    if saved.keys() >= {*SHAPELESS_FLAGS}:
        _require_same_model(source, saved, config, interleaves and config.rope_use_scale)
    elif interleaves:
        raise MismatchError(
            f"{source.location} was saved without our trainer's config, so it may pair a head's features for "
            "llama3.1 as MaxText does or as Hugging Face does. Name the whole step if this is a part of one. "
            "If it is in MaxText's order, save it with stock Orbax."
        )
    return interleaves


def _require_same_model(source: Checkpoint, saved: dict[str, Any], config: Any, is_scaled: bool) -> None:
    other = [f"{flag}={saved[flag]}" for flag, theirs in _THEIR_SCALING.items() if saved[flag] != theirs]
    if other and saved["rope_type"] == "llama3.1":
        raise MismatchError(
            f"{source.location} was made for {', '.join(other)}, and MaxText has only Llama 3.1's scaling. "
            "Train it with python -m MaxText.train."
        )
    flags = ["normalization_layer_epsilon", "rope_max_timescale"]
    flags += ["normalize_embedding_logits"] * config.logits_via_embedding
    now = {flag: getattr(config, flag) for flag in flags} | {
        "rope_type": "llama3.1" if is_scaled else "default"
    }
    typed = {argument.partition("=")[0] for argument in sys.argv}
    if changes := [f"{x}={saved[x]} (now {now[x]})" for x in now if saved[x] != now[x] and x not in typed]:
        raise MismatchError(
            f"{source.location} was made for other settings:{listing(changes)}\n"
            "Set them. If you mean to change one, give its new value on the command line."
        )
