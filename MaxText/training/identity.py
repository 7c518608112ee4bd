"""What a launch takes over from the checkpoint that it starts from, and what it may not change. No I/O.

The model, the data and the compiled step are built from the config before anything is restored. So the config
is settled against the checkpoint that is expected, and `start` checks that against the one that is read.
"""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any, Literal, Self

from .. import checkpointing
from ..convert import bundle
from ..convert.settings import MODEL_FLAGS, SHAPELESS_FLAGS, TOKENIZER_FLAGS, flags_in_use
from ..pyconfig import Config, Setting, Settings
from ..pyconfig.presets import preset_file
from ..pyconfig.resolve import resolve
from ..pyconfig.review import value_of

Use = Literal["resume", "load_full_state_path", "load_parameters_path"]

_SCHEDULE, _BATCH, _SEED = "learning_rate_schedule_steps", "global_batch_size", "init_weights_seed"
_BATCH_FACTORS = ("per_device_batch_size", "gradient_accumulation_steps")
_OF_PARAMETERS = (*MODEL_FLAGS, "dtype")
_OF_A_STATE = (
    *_OF_PARAMETERS,
    *("weight_dtype", "scan_layers", "trainable_parameters_mask", *_BATCH_FACTORS),
    *("learning_rate", _SCHEDULE, "warmup_steps_fraction", "learning_rate_final_fraction"),
    *("adam_b1", "adam_b2", "adam_eps", "adam_eps_root", "adam_weight_decay", "gradient_clipping_threshold"),
)
_INHERITED: dict[Use, tuple[str, ...]] = {
    "load_parameters_path": _OF_PARAMETERS,
    "load_full_state_path": _OF_A_STATE,
    "resume": (*_OF_A_STATE, _SEED),
}


@dataclasses.dataclass(frozen=True)
class Basis:
    """What a checkpoint says of the launch that saved it, and how this launch uses it. It is JSON."""

    use: Use
    name: str
    flags: dict[str, Any]

    @classmethod
    def of(cls, stored: checkpointing.Checkpoint, use: Use) -> Self:
        flags, mesh = dict(bundle.saved_flags(stored)), stored.manifest and stored.manifest.mesh
        devices = math.prod(mesh.values()) if mesh else None
        # Formats 1 and 2 stored the global batch only if the user had set it.
        if devices and not flags.get(_BATCH) and flags.keys() >= {_BATCH, *_BATCH_FACTORS}:
            flags[_BATCH] = round(_rows(flags, devices))
        return cls(use, str(stored.location), flags)


@dataclasses.dataclass(frozen=True)
class Settled:
    config: Config
    taken: list[str]
    """As `key=value`, what differs from what the user's flags alone would give."""
    problems: list[str]
    """Why this launch may not start from that checkpoint."""


def settle(settings: Settings, basis: Basis | None, devices: int) -> Settled:
    """The config of a launch on `devices` devices."""
    own = resolve(settings)
    inherited = _inherited(settings, basis) if basis else {}
    config = resolve(settings | inherited)
    taken = [f"{key}={inherited[key].text}" for key in inherited if getattr(own, key) != getattr(config, key)]
    problems = list(_conflicts(config, basis)) if basis and basis.use == "resume" else []
    if _SCHEDULE in inherited and config.steps > config.learning_rate_schedule_steps:
        length = config.learning_rate_schedule_steps
        problems.append(
            f"Its learning-rate schedule ends after {length} steps, but steps={config.steps}. To stretch the "
            f"schedule, which makes the rate jump, set {_SCHEDULE}={config.steps}. Or start a new run from "
            "these weights with load_parameters_path."
        )
    if not (rows := _kept_batch(config, basis, devices)):
        rows = config.global_batch(devices)
    elif basis and not math.isclose(rows, _rows(config.to_dict(), devices)):
        taken.append(f"{_BATCH}={rows}")
        problems += _batch_problems(config, basis, devices)
    return Settled(dataclasses.replace(config, global_batch_size=rows), taken, problems)


def _inherited(settings: Settings, basis: Basis) -> Settings:
    """The checkpoint's setting of each flag that the user has left open."""
    # A run that changed a value of its preset keeps the change, as long as the preset is the same.
    preset = preset_file(settings["model_name"].text)
    same_preset = preset and preset == preset_file(str(basis.flags.get("model_name")))

    def is_open(key: str) -> bool:
        setting = settings[key]
        from_preset = bool(same_preset) and setting.origin.startswith(f"{preset}:")
        return setting.is_default or from_preset or (key == _SCHEDULE and value_of(setting) == -1)

    def stored(key: str) -> Setting:
        value = basis.flags[key]
        return Setting(key, json.dumps(value) if isinstance(value, list) else str(value), basis.name)

    keys = [*filter(is_open, _INHERITED[basis.use])]
    keys += TOKENIZER_FLAGS if all(map(is_open, TOKENIZER_FLAGS)) else ()
    return {key: stored(key) for key in keys if key in basis.flags}


def _conflicts(config: Config, basis: Basis) -> Iterator[str]:
    """A flag that changes a shape is left to the restore, which also lists the arrays that differ."""
    fixed = {key: value for key, value in flags_in_use(config).items() if key in SHAPELESS_FLAGS}
    for key, (was, now) in checkpointing.config_changes(basis.flags, fixed).items():
        yield (
            f"{key}={was} then, {now} now, which is another model. Leave the flag out, or fine-tune in a new "
            "run with load_parameters_path."
        )
    if (seed := basis.flags.get(_SEED, config.init_weights_seed)) != config.init_weights_seed:
        yield (
            f"{_SEED}={seed} then, {config.init_weights_seed} now, which is another run. Give it its own "
            "run_name or checkpoint_dir, or leave the flag out to continue this one."
        )


def _kept_batch(config: Config, basis: Basis | None, devices: int) -> int | None:
    """The stored global batch, unless the user has asked for another."""
    if config.global_batch_size or not basis or basis.use == "load_parameters_path":
        return None
    if not ((rows := basis.flags.get(_BATCH)) and basis.flags.keys() >= {*_BATCH_FACTORS}):
        return None
    # On devices for which the old factors gave the old batch, new factors can only mean a new batch.
    is_resized = _has_new_factors(config, basis) and math.isclose(rows, _rows(basis.flags, devices))
    return None if is_resized else rows


def _batch_problems(config: Config, basis: Basis, devices: int) -> Iterator[str]:
    """For a stored batch that is not what the flags make on these devices."""
    rows = basis.flags[_BATCH]
    if _has_new_factors(config, basis):
        factors = " and ".join(f"{key}={getattr(config, key):g}" for key in _BATCH_FACTORS)
        yield (
            f"Its global batch is {rows} rows, but on {devices} device(s) {factors} make "
            f"{_rows(config.to_dict(), devices):g}. Set {_BATCH} to the size that you mean."
        )


def _has_new_factors(config: Config, basis: Basis) -> bool:
    return any(getattr(config, key) != basis.flags[key] for key in _BATCH_FACTORS)


def _rows(flags: dict[str, Any], devices: int) -> float:
    return devices * math.prod(flags[key] for key in _BATCH_FACTORS)
