"""What the stand-ins need of Orbax that has only private names."""

from typing import Any

from orbax.checkpoint import PyTreeCheckpointHandler, checkpoint_manager
from orbax.checkpoint._src.asyncio_utils import run_sync
from orbax.checkpoint._src.checkpoint_managers.preservation_policy import PreserveAll
from orbax.checkpoint._src.handlers.checkpoint_handler import default_typestr
from orbax.checkpoint._src.handlers.composite_checkpoint_handler import get_legacy_handler_wrapper
from orbax.checkpoint._src.metadata.tree import TreeMetadata
from orbax.checkpoint.experimental.v1._src.context.context import get_context
from orbax.checkpoint.experimental.v1._src.handlers.registration import (
    resolve_handler_for_load,
    resolve_handler_for_save,
)
from orbax.checkpoint.experimental.v1._src.handlers.stateful_checkpointable_handler import (
    StatefulCheckpointableHandler,
)
from orbax.checkpoint.experimental.v1._src.training import checkpointer

__all__ = [
    "PreserveAll",
    "StatefulCheckpointableHandler",
    "TreeMetadata",
    "default_typestr",
    "get_context",
    "get_legacy_handler_wrapper",
    "resolve_handler_for_load",
    "resolve_handler_for_save",
    "run_sync",
]

v0_save_policy = checkpoint_manager._get_default_save_decision_policy
v0_keep_policy = checkpoint_manager._get_default_preservation_policy
v1_keep_policy = checkpointer._get_default_preservation_policy


def json_file(handler: Any) -> str:
    return handler._filename


def knows_type(handler: Any, leaf_type: type) -> bool:
    """For a v0 handler of trees."""
    return isinstance(handler, PyTreeCheckpointHandler) and handler._type_handler_registry.has(leaf_type)


def array_name(handler: Any) -> str:
    return handler._checkpoint_name
