"""From MaxText's config to our `Options`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax

from ..checkpointing import Options
from ..pyconfig import values
from ..runtime.errors import UsageError, listing

_PATHWAYS = "Under Pathways, Orbax's own handlers must move the arrays."
_REPLICATOR = (
    "That is GKE's replicator service. For saves to each host's own disk, use enable_emergency_checkpoint."
)
_REFUSED = {
    "enable_single_controller": _PATHWAYS,
    "colocated_python_checkpointing": _PATHWAYS,
    "colocated_python_data_input": _PATHWAYS,
    "elastic_enabled": _PATHWAYS,
    "enable_multi_tier_checkpointing": _REPLICATOR,
    "use_replicator_service": _REPLICATOR,
    "checkpoint_todelete_subdir": "MaxText itself has dropped it.",
}
_OFF = {"", "none", "false", "f", "no", "n", "off", "0"}
_CONTINUOUS_TIMEOUT_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class Own:
    """Our flags that are no `Options`. The first two allow what stock MaxText does unasked."""

    allow_fresh_data: bool = False
    allow_partial_restore: bool = False
    step_timeout_seconds: float | None = None
    max_rollbacks: int = 0
    rollback_skip_batches: int | None = None


_OWN = {field.name: field.type for field in dataclasses.fields(Own)}


def own(ours: Mapping[str, Any]) -> Own:
    given = {}
    for name in _OWN.keys() & ours.keys():
        try:
            given[name] = values.parse(str(ours[name]), _OWN[name])
        except ValueError as error:
            raise UsageError(f"{name}={ours[name]}: {error}") from None
        if (given[name] or 0) < 0:
            raise UsageError(f"{name} must be 0 or more, not {given[name]}.")
    return Own(**given)


def _for_options(ours: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in ours.items() if name not in _OWN}


def refuse_pathways_backend() -> None:
    """MaxText connects to it before it reads its config."""
    if "proxy" in (platforms := jax.config.values["jax_platforms"] or ""):
        raise UsageError(f"JAX_PLATFORMS={platforms} selects Pathways, which cannot be honoured. {_PATHWAYS}")


def split(keys: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divides a config, as it was typed, into MaxText's keys and the flags that only we have.

    Args:
        keys: what the files, the command line and the environment say together.
        known: the flags that MaxText has.

    Raises:
        UsageError: one of MaxText's flags cannot be honoured, or one of ours has a bad value.
    """
    if refused := [name for name in _REFUSED if str(keys.get(name)).lower() not in _OFF]:
        reasons = listing([f"{name}={keys[name]}: {_REFUSED[name]}" for name in refused])
        raise UsageError(f"These flags cannot be honoured:{reasons}\nLeave them out, or run stock MaxText.")
    names = {field.name for field in dataclasses.fields(Options)} - {"read_only", *known} | _OWN.keys()
    ours = {name: keys[name] for name in names & keys.keys()}
    ours |= dict.fromkeys(name for name in ours if str(ours[name]).lower() == "none")
    Options(**_for_options(ours))
    own(ours)
    return {name: value for name, value in keys.items() if name not in ours}, ours


def options(config: Any, ours: Mapping[str, Any]) -> Options:
    """The flags that both have take MaxText's values, and so its defaults.

    Raises:
        UsageError: for a bad value, or flags that contradict each other.
    """
    if config.enable_checkpointing and config.checkpoint_period <= 0:
        raise UsageError(f"MaxText needs a checkpoint_period above 0, not {config.checkpoint_period}.")
    shared = (field.name for field in dataclasses.fields(Options))
    chosen = {name: getattr(config, name) for name in shared if hasattr(config, name)}
    if config.enable_emergency_checkpoint:
        chosen["enable_checkpointing"] = True
    else:  # MaxText ignores them then
        chosen |= {"local_checkpoint_directory": "", "local_checkpoint_period": 0}
    if config.enable_continuous_checkpointing:
        chosen |= {"checkpoint_period": 0, "checkpoint_timeout_seconds": _CONTINUOUS_TIMEOUT_SECONDS}
    if config.async_checkpointing_timeout_secs:
        chosen["checkpoint_timeout_seconds"] = config.async_checkpointing_timeout_secs
    if ours.get("checkpoint_keep_best"):
        raise UsageError("checkpoint_keep_best cannot be honoured: MaxText gives its saves no metrics.")
    return Options(**chosen | _for_options(ours))
