"""The checkpoint flags, as the module's one set of options."""

import dataclasses
import math
import os
import typing
from typing import Any, Literal

from ..runtime.errors import UsageError

RestoreMode = Literal["direct", "single_slice", "striped"]
Validation = Literal["skip", "fast", "full"]

_MAY_BE_ZERO = {"checkpoint_period", "local_checkpoint_period", "sharding_tolerance"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """When to save, what to keep and how to restore.

        Options(checkpoint_period=100, max_num_checkpoints_to_keep=3)

    Each field but `read_only` is a flag of configs/base.yml, which explains it, and has the same default.

    Raises:
        UsageError: for a value of the wrong type or range, or flags that contradict each other.
    """

    enable_checkpointing: bool = True
    async_checkpointing: bool = True
    checkpoint_period: int = 10_000
    checkpoint_period_seconds: float | None = None
    enable_continuous_checkpointing: bool = False
    checkpoint_put_off_when_busy: bool = False
    save_checkpoint_on_start: bool = True
    save_checkpoint_on_completion: bool = True
    enable_autocheckpoint: bool = True

    max_num_checkpoints_to_keep: int | None = None
    checkpoint_keep_period: int | None = None
    checkpoint_keep_best: int | None = None
    checkpoint_best_metric: str = "loss"
    checkpoint_best_mode: Literal["min", "max"] = "min"

    checkpoint_restore_mode: RestoreMode = "direct"
    enable_single_replica_ckpt_restoring: bool = False
    checkpoint_fallback: bool = True

    checkpoint_sharding_validation: Validation = "fast"
    sharding_tolerance: float = 0.02

    checkpoint_storage_concurrent_gb: float = 4.0
    checkpoint_storage_device_host_concurrent_gb: float | None = 8.0
    checkpoint_storage_use_ocdbt: bool = True
    checkpoint_compression: bool | Literal["auto"] = "auto"
    checkpoint_reuse_unchanged: bool = False
    checkpoint_timeout_seconds: float = 600.0
    checkpoint_device_snapshot: bool = False

    enable_emergency_checkpoint: bool = False
    local_checkpoint_directory: str = ""
    local_checkpoint_period: int = 0
    local_checkpoint_copies: int = 1

    num_slices: int | None = None
    read_only: bool = False
    """Restore only: claim nothing, write nothing, and leave damaged steps where they are."""

    def __post_init__(self) -> None:
        if isinstance(self.local_checkpoint_directory, os.PathLike):
            object.__setattr__(self, "local_checkpoint_directory", os.fspath(self.local_checkpoint_directory))
        for field in dataclasses.fields(self):
            if wanted := _requirement(field, getattr(self, field.name)):
                raise UsageError(f"{field.name} must be {wanted}, not {getattr(self, field.name)!r}.")
        if self.enable_single_replica_ckpt_restoring:
            if self.checkpoint_restore_mode == "striped":
                raise UsageError("enable_single_replica_ckpt_restoring means single_slice, not striped.")
            object.__setattr__(self, "checkpoint_restore_mode", "single_slice")
        tier = (
            self.enable_emergency_checkpoint,
            self.local_checkpoint_directory,
            self.local_checkpoint_period,
        )
        if any(tier) and not all(tier):
            raise UsageError(
                "enable_emergency_checkpoint, local_checkpoint_directory and local_checkpoint_period go "
                "together: set all three, or none."
            )

    @classmethod
    def from_flags(cls, flags: Any) -> "Options":
        """Picks the options out of any object that has them as attributes, such as a config."""
        names = [field.name for field in dataclasses.fields(cls) if hasattr(flags, field.name)]
        return cls(**{name: getattr(flags, name) for name in names})

    @property
    def memory_cap(self) -> int:
        """The bytes that a save or restore may have in transit."""
        return max(1, int(self.checkpoint_storage_concurrent_gb * 2**30))

    @property
    def device_to_host_cap(self) -> float:
        """The bytes that may be on their way off the devices at once."""
        return (self.checkpoint_storage_device_host_concurrent_gb or math.inf) * 2**30


def _requirement(field: dataclasses.Field[Any], value: Any) -> str | None:
    """What `value` should have been, or None if it is fine."""
    kinds = typing.get_args(field.type) or (field.type,)
    if typing.get_origin(field.type) is Literal:
        return None if value in kinds else "one of " + ", ".join(kinds)
    if kinds == (bool, Literal["auto"]):
        return None if isinstance(value, bool) or value == "auto" else 'True, False or "auto"'
    if kinds[0] is bool:
        return None if isinstance(value, bool) else "True or False"
    if kinds[0] is str or (value is None and len(kinds) > 1):
        return None
    fits = isinstance(value, kinds[0] | int) and not isinstance(value, bool) and math.isfinite(value)
    noun = "a whole number" if kinds[0] is int else "a number"
    if field.name in _MAY_BE_ZERO:
        return None if fits and value >= 0 else f"{noun}, 0 or more"
    return None if fits and value > 0 else f"{noun} above 0"
