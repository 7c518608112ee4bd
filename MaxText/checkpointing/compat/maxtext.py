"""The functions that MaxText forks already call, with their names and parameters."""

import dataclasses
from typing import Any

from ...runtime.storage import PathLike
from ..manager.manager import CheckpointManager
from ..options import Options
from ..restoring.loading import load
from ..restoring.step_reader import Adaptation


def create_orbax_checkpoint_manager(
    checkpoint_dir: PathLike,
    enable_checkpointing: bool,
    use_async: bool,
    save_interval_steps: int,
    dataset_type: str = "tfds",
    orbax_logger: Any = None,
) -> CheckpointManager | None:
    """`orbax_logger`, if given, gets a `log_entry(dict)` for each save and restore.

    `dataset_type` matters only where an iterator is passed, so it is not needed here.
    """
    if not enable_checkpointing:
        return None

    def log(event: Any) -> None:
        if orbax_logger:
            orbax_logger.log_entry(dataclasses.asdict(event))

    options = Options(async_checkpointing=use_async, checkpoint_period=save_interval_steps)
    return CheckpointManager(checkpoint_dir, options, on_event=log)


def load_state_if_possible(
    checkpoint_manager: CheckpointManager | None,
    data_iterator: Any,
    load_parameters_from_path: PathLike | None,
    load_full_state_from_path: PathLike | None,
    abstract_unboxed_pre_state: Any,
    enable_single_replica_ckpt_restoring: bool | None = False,
    dataset_type: str | None = "tfds",
) -> tuple[dict[str, Any] | None, Any]:
    """Returns `({"items": state}, None)`, `(None, params)` or `(None, None)`. The run's own step wins."""
    template, iterator = abstract_unboxed_pre_state, _resumable(data_iterator, dataset_type)
    options = checkpoint_manager.options if checkpoint_manager else Options()
    if enable_single_replica_ckpt_restoring:
        options = dataclasses.replace(options, enable_single_replica_ckpt_restoring=True)
    if checkpoint_manager:
        checkpoint_manager.options = options
        if restored := checkpoint_manager.restore(template, iterator):
            return {"items": restored.state, **({} if iterator is None else {"iter": iterator})}, None
    if load_parameters_from_path:
        params = template["params"] if isinstance(template, dict) else template.params
        return None, _load_params(load_parameters_from_path, params, options)
    if load_full_state_from_path:
        return {"items": load(load_full_state_from_path, template, options, data_iterator=iterator)}, None
    return None, None


def save_checkpoint(
    checkpoint_manager: CheckpointManager | None,
    step: int,
    state: Any,
    dataset_type: str = "c4",
    data_iterator: Any = None,
    config: Any = None,
) -> bool:
    """Saves if a save is due, or if `step` is the last of `config.steps`."""
    if checkpoint_manager is None:
        return False
    is_last = step + 1 == getattr(config, "steps", None)
    save = checkpoint_manager.save_last if is_last else checkpoint_manager.save
    return save(step, state, _resumable(data_iterator, dataset_type))


def load_params_from_path(path: PathLike, abstract_unboxed_params: Any) -> Any:
    """Reads the parameters of any checkpoint, and none of its optimizer's bytes."""
    return _load_params(path, abstract_unboxed_params, Options())


def save_params_to_path(checkpoint_dir: PathLike, params: Any) -> None:
    """Writes `checkpoint_dir/0/items`, or the next free number. `load_params_from_path` takes either path."""
    with CheckpointManager(checkpoint_dir, Options(enable_autocheckpoint=False)) as manager:
        manager.save(max(manager.all_steps(), default=-1) + 1, {"params": params}, force=True)


def _load_params(path: PathLike, abstract_params: Any, options: Options) -> Any:
    def only_params(stored: Any, template: Any) -> Adaptation:
        return Adaptation(
            template, ignore=tuple({leaf.keys[0] for leaf in stored.leaves.values()} - {"params"})
        )

    return load(path, {"params": abstract_params}, options, adapt=only_params)["params"]


def _resumable(data_iterator: Any, dataset_type: str | None) -> Any:
    """As in MaxText, only Grain's position is saved, and it lies inside the multi-host wrapper."""
    return getattr(data_iterator, "local_iterator", data_iterator) if dataset_type == "grain" else None
