"""What we count on in Google's MaxText, and the check that the installed one has it."""

import importlib
import importlib.util
import inspect
import types
from typing import Any

from ..runtime.errors import UsageError, listing
from ..runtime.log import logger

VERSION = "0.2.7"

FUNCTIONS = {
    "trainers.pre_train.train": {
        "main": "argv",
        "run": "config recorder elastic_retry_cache",
        "training_loop_iteration": "jax_device_state python_vars immutable_data elastic_retry_cache",
    },
    "configs.pyconfig": {"_prepare_for_pydantic": "raw_keys config_class"},
    "utils.train_utils": {
        "create_checkpoint_manager": "config mesh init_state_fn",
        "create_rampup_manager": "config checkpoint_manager",
    },
    "common.checkpointing": {
        "load_state_if_possible": (
            "checkpoint_manager data_iterator load_parameters_from_path load_full_state_from_path "
            "checkpoint_storage_concurrent_gb abstract_unboxed_pre_state "
            "enable_single_replica_ckpt_restoring dataset_type step use_ocdbt use_zarr3 enable_orbax_v1 "
            "checkpoint_conversion_fn source_checkpoint_layout expansion_factor_real_data maxtext_config "
            "snapshotter"
        ),
        "save_checkpoint": "checkpoint_manager step state config data_iterator force backup",
        "reached_preemption": "checkpoint_manager step",
        "setup_checkpoint_logger": "config",
        "_should_save_checkpoint_at_step": "checkpoint_manager step config force",
    },
    "common.data_loader": {"loader_exception_guard": "config"},
    "common.grain_utility": {
        "for_restore": "checkpoint_manager step data_iterator expansion_factor_real_data",
        "for_save": "data_iterator expansion_factor_real_data",
    },
    "trainers.diloco.utils.spmd_diloco_checkpointing": {},
}
"""By module, the functions that we call or replace, with their parameters."""

OTHER_NAMES = {
    "trainers.pre_train.train": "app",
    "common.checkpointing": "ocp",
    "trainers.diloco.utils.spmd_diloco_checkpointing": "ocp",
}


def import_maxtext() -> types.SimpleNamespace:
    """The modules of `FUNCTIONS`, each by the last part of its name.

    Raises:
        UsageError: Google's MaxText is missing, cannot be imported, or has other functions.
    """
    if not (spec := importlib.util.find_spec("maxtext")) or not spec.origin:
        raise UsageError(
            f"Google's MaxText is not installed for this Python. Install maxtext=={VERSION}, which needs "
            "Python 3.12 or newer, as docs/from_maxtext.md shows. Our own trainer, python -m MaxText.train, "
            "does not need it."
        )
    version = getattr(_import("maxtext"), "__version__", "of an unknown version")
    modules, changes = {}, []
    for name in FUNCTIONS:
        if module := _import(f"maxtext.{name}"):
            modules[name.rpartition(".")[2]] = module
        changes += _changes(name, module)
    if changes:
        raise UsageError(
            f"The installed MaxText {version} differs from {VERSION}, for which this was written:"
            f"{listing(changes)}\nInstall maxtext=={VERSION}. A fork can instead use "
            "MaxText.checkpointing.orbax.Checkpointer in its own code; see docs/from_orbax.md."
        )
    if version != VERSION:
        logger.warning(
            "MaxText %s has the functions of %s, but only that release has been tested.", version, VERSION
        )
    return types.SimpleNamespace(**modules)


def _import(name: str) -> types.ModuleType | None:
    """None if MaxText has no such module."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise UsageError(
            f"Google's MaxText is installed, but {name} cannot be imported: {type(error).__name__}: {error}\n"
            "Its own trainer would fail in the same way. docs/from_maxtext.md names a set of packages that "
            "works."
        ) from error


def _changes(name: str, module: Any) -> list[str]:
    if module is None:
        return [f"there is no module maxtext.{name}"]
    expected = FUNCTIONS[name]
    names = [*expected, *OTHER_NAMES.get(name, "").split()]
    changes = [f"maxtext.{name} has no {each}" for each in names if not hasattr(module, each)]
    for function in (each for each in expected if hasattr(module, each)):
        found, wanted = list(inspect.signature(getattr(module, function)).parameters), expected[function]
        if found != wanted.split():
            changes.append(
                f"maxtext.{name}.{function} takes ({', '.join(found)}), not ({wanted.replace(' ', ', ')})"
            )
    return changes
