"""The items of Orbax's v0 manager: which handler has each, and what its args mean to our manager."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from ...format.checkpoint import Checkpoint
from ...format.manifest import Item, ItemKind
from ...format.orbax_metadata import ONLY_LEAF
from ...saving.items import Declared
from .. import internals
from ..errors import UsageError
from ..translation import METRICS
from . import handlers, trees
from .handlers import Checked, Handled
from .trees import Reading

DEFAULT = "default"
"""The name of a step's only item, if the program has given it none."""

_TREE_HANDLERS = (ocp.StandardCheckpointHandler, ocp.PyTreeCheckpointHandler)
_NO_HANDLER = "does not match with any registered handler"
"""Orbax's words, by which a program can tell this `ValueError` from others."""


class Handlers:
    """The handlers that the program has named, in any of Orbax's three ways, and those that it has used."""

    def __init__(self, named: Mapping[str, Any], registry: Any) -> None:
        """If any item is `named`, with its handler or with None, there can be no other."""
        self._allowed = set(named)
        self._named = {item: _taking_args(handler) for item, handler in named.items() if handler is not None}
        self._registry = registry
        for (item, _), handler in registry.get_all_entries().items() if registry else ():
            if item is not None:
                self._named.setdefault(item, handler)

    def for_args(self, item: str, args: Any) -> Any:
        """As in Orbax, an item keeps the handler that it was first used with."""
        if item == METRICS and isinstance(args, ocp.args.JsonSave | ocp.args.JsonRestore):
            return self.for_stored(METRICS)
        if self._allowed and item not in self._allowed:
            raise UsageError(
                f"The item {item} {_NO_HANDLER}: this manager has {', '.join(sorted(self._allowed))}."
            )
        for key in (item, None) if self._registry else ():
            if self._registry.has(key, args):
                self._named[item] = self._registry.get(key, args)
                return self._named[item]
        if item not in self._named:
            self._named[item] = ocp.args.get_registered_handler_cls(args)()
        if not isinstance(args, ocp.args.get_registered_args_cls(handler := self._named[item])):
            raise UsageError(
                f"{type(args).__name__} {_NO_HANDLER}: the item {item} has a {type(handler).__name__}."
            )
        return handler

    def for_stored(self, item: str, stored: Item | None = None) -> Any:
        """For a call that has no args for this item. None if nothing says which it is."""
        if item == METRICS:
            return ocp.JsonCheckpointHandler(METRICS)
        if item in self._named or stored is None:
            return self._named.get(item)
        with contextlib.suppress(KeyError):
            return ocp.checkpoint_args.handler_type_registry.get_handler_type(stored.handler)()
        usual = {ItemKind.TREE: ocp.PyTreeCheckpointHandler, ItemKind.JSON: ocp.JsonCheckpointHandler}
        return usual[stored.kind]() if stored.kind in usual else None

    def args_classes(self, item: str, stored: Item | None = None) -> tuple[Any, Any]:
        """Those for saving and for restoring."""
        if (handler := self.for_stored(item, stored)) is None:
            raise UsageError(f"Nothing says which handler the item {item} has. Give it args, or a handler.")
        return ocp.args.get_registered_args_cls(handler)

    def close(self) -> None:
        for handler in self._named.values():
            handler.close()


def _taking_args(handler: Any) -> Any:
    """Older handlers have no class of args, and take the item itself."""
    has_args = ocp.checkpoint_args.has_registered_args(handler)
    return handler if has_args else internals.get_legacy_handler_wrapper(handler)


def _is_grains(handler: Any, args: Any) -> bool:
    return type(handler).__module__.startswith("grain.") and handlers.is_grains_position(args.item)


def kind_of(handler: Any) -> ItemKind:
    """A subclass may do anything, so only Orbax's own classes are translated."""
    if type(handler) in _TREE_HANDLERS:
        return ItemKind.TREE
    if type(handler) is ocp.ArrayCheckpointHandler and internals.array_name(handler) == ONLY_LEAF:
        return ItemKind.ARRAY
    return ItemKind.JSON if type(handler) is ocp.JsonCheckpointHandler else ItemKind.FILES


def to_save(handler: Any, args: Any) -> Declared:
    item = Item(kind_of(handler), handlers.name_of(handler))
    if _is_grains(handler, args):
        return Declared(Item(ItemKind.ITERATOR, item.handler), args.item)
    if item.kind is ItemKind.FILES or (
        item.kind is ItemKind.TREE
        and any(internals.knows_type(handler, kind) for kind in trees.other_types(args.item))
    ):
        return Handled(handler, args).declared()
    if item.kind is ItemKind.JSON:
        return Declared(item, args.item, internals.json_file(handler))
    value, dtypes = args.item, {name: how.dtype for name, how in trees.by_name(args.save_args).items()}
    if any(dtype is not None for dtype in dtypes.values()):
        value = trees.cast(value, lambda path, _: dtypes.get(trees.name_of(path)))
    return Declared(item, value, custom_metadata=getattr(args, "custom_metadata", None))


def to_restore(handler: Any, args: Any, source: Checkpoint, item: str) -> Any:
    """What our manager takes for that item."""
    kind, stored = kind_of(handler), source.items[item]
    if kind is ItemKind.JSON and stored.kind is ItemKind.JSON:
        return None
    if stored.kind is ItemKind.ITERATOR and _is_grains(handler, args):
        return args.item
    by_orbax = Checked(Handled(handler, args), source, item)
    if kind not in (ItemKind.TREE, ItemKind.ARRAY) or not trees.is_readable(source, item):
        return by_orbax
    if kind is ItemKind.ARRAY:
        reading = Reading({ONLY_LEAF: args.item}, {ONLY_LEAF: args.restore_args}, typed=False)
    elif isinstance(handler, ocp.StandardCheckpointHandler):
        reading = Reading(args.item, fallback_sharding=args.fallback_sharding, strict=args.strict)
    elif (
        jax.tree.leaves(args.transforms)
        or args.legacy_transform_fn
        or not args.transforms_default_to_original
    ):
        return by_orbax
    else:  # empty transforms are the older way to ask for a partial restore
        partial = args.partial_restore or args.transforms is not None
        reading = Reading(args.item, args.restore_args, typed=False, partial=partial)
    return by_orbax if reading.resizes(source, item) else reading.of(source, item)
