"""The functions that MaxText forks already call, with the names and parameters of September 2024."""

import dataclasses
from typing import Any

from ...runtime.errors import MismatchError
from ...runtime.storage import PathLike
from ..manager import CheckpointManager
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
    """Opens a run's folder with our manager. All processes must call it.

        manager = create_orbax_checkpoint_manager("runs/demo/checkpoints", True, True, 100)

    Args:
        checkpoint_dir: the run's folder, on a disk or in a bucket.
        enable_checkpointing: whether to make a manager at all.
        use_async: whether saves are written in the background.
        save_interval_steps: the period of saves.
        dataset_type: is not needed here; it matters only where an iterator is passed.
        orbax_logger: if given, gets a `log_entry(dict)` for each save and restore, with an `Event`'s fields.

    Returns:
        The manager, or None if checkpointing is off. The other functions take either.

    Raises:
        UsageError: an argument has a bad value, or the folder cannot be used.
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
    """Loads the first of these that there is: the run's newest good step, the parameters, the full state.

        restored, params = load_state_if_possible(manager, batches, "", "", abstract_state, False, "grain")
        state = restored["items"] if restored else create_state(params)

    Args:
        checkpoint_manager: the run's manager, or None.
        data_iterator: Grain's iterator, or MaxText's wrapper around it. It is set to the stored position.
        load_parameters_from_path: a checkpoint whose `params` start a new run; empty for none.
        load_full_state_from_path: a checkpoint whose whole state does; empty for none.
        abstract_unboxed_pre_state: the state's template.
        enable_single_replica_ckpt_restoring: whether only the first slice reads.
        dataset_type: the iterator counts only if this is "grain".

    Returns:
        `({"items": state}, None)`, `(None, params)`, or `(None, None)` if there is nothing to load. For the
        run's own step the dict also has the iterator, as "iter".

    Raises:
        UsageError: there is no checkpoint at the path.
        MismatchError: the checkpoint does not fit the template.
        DamageError: it is damaged, and no earlier step of the run is good.
    """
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
        state = load(
            load_full_state_from_path, template, options, data_iterator=iterator, adapt=_in_their_order
        )
        return {"items": state}, None
    return None, None


def save_checkpoint(
    checkpoint_manager: CheckpointManager | None,
    step: int,
    state: Any,
    dataset_type: str = "c4",
    data_iterator: Any = None,
    config: Any = None,
) -> bool:
    """Saves if a save is due, or if `step` is the last. All processes call it at every step.

        save_checkpoint(manager, step, state, "grain", batches, config)

    Args:
        checkpoint_manager: the run's manager, or None.
        step: the step that has just been trained.
        state: the state after it.
        dataset_type: the iterator's position is saved only if this is "grain".
        data_iterator: Grain's iterator, or MaxText's wrapper around it.
        config: its `steps` says which step is the last.

    Returns:
        Whether a save has begun.

    Raises:
        UsageError: the state cannot be stored, or the run has a later step.
        StorageError: this save or the one before it has failed.
    """
    if checkpoint_manager is None:
        return False
    is_last = step + 1 == getattr(config, "steps", None)
    save = checkpoint_manager.save_last if is_last else checkpoint_manager.save
    return save(step, state, _resumable(data_iterator, dataset_type))


def load_params_from_path(path: PathLike, abstract_unboxed_params: Any) -> Any:
    """Reads the parameters of any checkpoint, and none of its optimizer's bytes.

        params = load_params_from_path("runs/demo/checkpoints/400/items", abstract_state.params)

    Args:
        path: a step, its `items`, or a run's folder, which means its newest step.
        abstract_unboxed_params: the template of what is stored under `params`.

    Returns:
        The parameters.

    Raises:
        UsageError: there is no checkpoint at `path`.
        MismatchError: its parameters do not fit the template.
        DamageError: they are damaged.
    """
    return _load_params(path, abstract_unboxed_params, Options())


def save_params_to_path(checkpoint_dir: PathLike, params: Any) -> None:
    """Writes a checkpoint of the parameters alone, and returns when it is committed.

        save_params_to_path("runs/weights", state.params)

    Args:
        checkpoint_dir: gets the step `0`, or the next free number. `load_params_from_path` takes this path.
        params: the tree to store under `params`.

    Raises:
        UsageError: the tree cannot be stored.
        StorageError: writing has failed.
    """
    with CheckpointManager(checkpoint_dir, Options(enable_autocheckpoint=False)) as manager:
        manager.save(max(manager.all_steps(), default=-1) + 1, {"params": params}, force=True)


def _load_params(path: PathLike, abstract_params: Any, options: Options) -> Any:
    def only_params(stored: Any, template: Any) -> Adaptation:
        beside = {leaf.keys[0] for leaf in stored.leaves.values() if not leaf.is_below("params")}
        return dataclasses.replace(_in_their_order(stored, template), ignore=tuple(beside))

    return load(path, {"params": abstract_params}, options, adapt=only_params)["params"]


def _in_their_order(stored: Any, template: Any) -> Adaptation:
    config = (stored.manifest and stored.manifest.config) or {}
    if (
        config.get("rope_type") == "llama3.1"
        and "rope_scaling_factor" in config
        and not stored.has_orbax_layout
    ):
        raise MismatchError(
            f"{stored.location} pairs the features of a llama3.1 head as Hugging Face does, and MaxText "
            "pairs them otherwise. python -m MaxText.upstream reorders them; checkpointing.load reads them "
            "as stored."
        )
    return Adaptation(template)


def _resumable(data_iterator: Any, dataset_type: str | None) -> Any:
    """As in MaxText, only Grain's position is saved, and it lies inside the multi-host wrapper."""
    return getattr(data_iterator, "local_iterator", data_iterator) if dataset_type == "grain" else None
