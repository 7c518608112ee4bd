"""What the stand-ins need of Orbax that has only private names."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from orbax.checkpoint import PyTreeCheckpointHandler, checkpoint_manager
from orbax.checkpoint._src.asyncio_utils import run_sync
from orbax.checkpoint._src.checkpoint_managers.preservation_policy import PreserveAll
from orbax.checkpoint._src.checkpointers.checkpointer import construct_checkpoint_args
from orbax.checkpoint._src.handlers.checkpoint_handler import default_typestr
from orbax.checkpoint._src.handlers.composite_checkpoint_handler import get_legacy_handler_wrapper
from orbax.checkpoint._src.metadata.checkpoint_info import CheckpointInfos
from orbax.checkpoint._src.metadata.tree import TreeMetadata
from orbax.checkpoint._src.threading import OptionalRef
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.registration import (
    resolve_handler_for_load,
    resolve_handler_for_save,
)
from orbax.checkpoint.experimental.v1._src.handlers.stateful_checkpointable_handler import (
    StatefulCheckpointableHandler,
)
from orbax.checkpoint.experimental.v1._src.saving.validation import (
    validate_save_checkpointables,
    validate_state,
)
from orbax.checkpoint.experimental.v1._src.training import checkpointer

__all__ = [
    "CheckpointInfos",
    "OptionalRef",
    "PreserveAll",
    "StatefulCheckpointableHandler",
    "TreeMetadata",
    "construct_checkpoint_args",
    "default_typestr",
    "get_context",
    "get_legacy_handler_wrapper",
    "resolve_handler_for_load",
    "resolve_handler_for_save",
    "run_sync",
    "validate_save_checkpointables",
    "validate_state",
]

v0_save_policy = checkpoint_manager._get_default_save_decision_policy
v0_keep_policy = checkpoint_manager._get_default_preservation_policy
v1_keep_policy = checkpointer._get_default_preservation_policy


def check_form(items: Any, args: Any, is_single: bool) -> None:
    """Raises Orbax's `ValueError` unless a call fits a manager with one unnamed item, or with named ones."""
    manager: Any = types.SimpleNamespace(_default_item=OptionalRef(is_single))
    checkpoint_manager.CheckpointManager._validate_args(manager, items, args)


def json_file(handler: Any) -> str:
    return handler._filename


def knows_type(handler: Any, leaf_type: type) -> bool:
    """For a v0 handler of trees."""
    return isinstance(handler, PyTreeCheckpointHandler) and handler._type_handler_registry.has(leaf_type)


def array_name(handler: Any) -> str:
    return handler._checkpoint_name


def handler_in(composite: Any, item: str, args: Any) -> Any:
    """The handler of one of a `CompositeCheckpointHandler`'s items. It raises what Orbax would."""
    return composite._get_or_set_handler(item, args)


class CheckpointerOptions(NamedTuple):
    processes: Any
    temporary_path_class: Any
    folder_mode: int | None
    timeout: float
    on_commit: Callable[[], None] | None


def options_of_checkpointer(theirs: Any) -> CheckpointerOptions:
    background = getattr(theirs, "_async_manager", None)
    return CheckpointerOptions(
        theirs._multiprocessing_options,
        theirs._temporary_path_class,
        theirs._file_options.path_permission_mode,
        background._timeout_secs if background else checkpoint_manager.AsyncOptions().timeout_secs,
        getattr(theirs, "_post_finalization_callback", None),
    )
