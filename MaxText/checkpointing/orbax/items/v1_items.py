"""Orbax's v1 checkpointables: which handler has each, and what that and the context mean to our manager."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import orbax.checkpoint as ocp

from ...format import iterator_state
from ...format.checkpoint import Checkpoint
from ...format.manifest import Item, ItemKind
from ...options import Options
from ...saving.items import Declared
from .. import internals
from ..errors import refuse
from ..translation import METRICS, metrics_item
from . import handlers, trees
from .handlers import Checked, Checkpointable
from .trees import Reading

_PYTREE, _JSON = ocp.v1.handlers.PyTreeHandler, ocp.v1.handlers.JsonHandler


def check(context: Any, reads_safetensors: bool = False) -> None:
    """What is not named here or in `run` cannot change a value, such as the sizes of files."""
    refuse(
        checkpointing_impl=getattr(context.pathways.checkpointing_impl, "name", None)
        not in (None, "NO_DISPATCHER"),
        checkpoint_layout=context.checkpoint_layout is ocp.v1.options.CheckpointLayout.SAFETENSORS
        and not reads_safetensors,
        support_rich_types=context.pytree.saving.pytree_metadata_options.support_rich_types,
    )


def reading_as(context: Any, flags: Options) -> Options:
    one_replica = context.array.loading.use_load_and_broadcast and flags.checkpoint_restore_mode == "direct"
    return dataclasses.replace(flags, checkpoint_restore_mode="single_slice") if one_replica else flags


def to_save(checkpointables: Mapping[str, Any], metrics: Any, context: Any) -> dict[str, Declared]:
    registry = context.checkpointables.registry
    with ocp.v1.Context(context):  # a handler takes the context in which it is made
        items = {name: _declared(name, value, context) for name, value in checkpointables.items()}
    if not metrics:
        return items
    return items | metrics_item(metrics, handlers.name_of(registry.get(METRICS)()))


def _declared(name: str, value: Any, context: Any) -> Declared:
    if _is_position(value):  # whose files a `StatefulCheckpointable` around Grain reads
        return Declared(
            Item(ItemKind.ITERATOR, handlers.name_of(internals.StatefulCheckpointableHandler())), value
        )
    handler = internals.resolve_handler_for_save(context.checkpointables.registry, value, name=name)
    if type(handler) is _JSON:
        return Declared(Item(ItemKind.JSON, handlers.name_of(handler)), value, internals.json_file(handler))
    if type(handler) is not _PYTREE or trees.other_types(value):
        return Checkpointable(handler, value, context).declared()
    saving = context.array.saving
    usual, scoped = saving.storage_options.dtype, saving.scoped_storage_options_creator

    def dtype_at(path: Any, leaf: Any) -> Any:
        own = scoped and scoped(path, leaf)
        return usual if getattr(own, "dtype", None) is None else own.dtype

    value = value if usual is None and scoped is None else trees.cast(value, dtype_at)
    return Declared(Item(ItemKind.TREE, handlers.name_of(handler)), value)


def to_load(abstract: Any, source: Checkpoint, context: Any) -> dict[str, Any]:
    """What our manager takes for each item. `abstract` is a dict, None, or a function of `source` to one."""
    abstract = abstract(source) if callable(abstract) else trees.plain(abstract)
    wanted = abstract or dict.fromkeys(name for name in source.items if name != METRICS)
    if missing := [name for name in wanted if name not in source.items]:
        raise KeyError(
            f"{source.location} has no checkpointable {missing[0]}; it has {', '.join(source.items)}."
        )
    with ocp.v1.Context(context):
        return {name: _receiver(name, value, source, context) for name, value in wanted.items()}


def _receiver(name: str, value: Any, source: Checkpoint, context: Any) -> Any:
    stored = source.items[name]
    is_stateful = isinstance(value, ocp.v1.StatefulCheckpointable)
    if iterator_state.is_iterator(value) and not is_stateful:
        return value
    if stored.kind is ItemKind.ITERATOR and _is_position(value):
        return value
    if not is_stateful and trees.is_readable(source, name):
        strict = not context.array.loading.enable_padding_and_truncation
        reading = Reading(value, partial=context.pytree.loading.partial_load, strict=strict)
        if not reading.resizes(source, name):
            return reading.of(source, name)
    if stored.kind is ItemKind.JSON and value is None:
        return None
    registry = context.checkpointables.registry
    handler = internals.resolve_handler_for_load(registry, value, name=name, handler_typestr=stored.handler)
    return Checked(Checkpointable(handler, value, context), source, name)


def _is_position(value: Any) -> bool:
    """Grain's iterators, and those that Orbax would refuse, are data positions. Those can be local too."""
    saves_itself = isinstance(value, ocp.v1.StatefulCheckpointable) and not handlers.is_grains_position(value)
    return iterator_state.is_iterator(value) and not saves_itself
