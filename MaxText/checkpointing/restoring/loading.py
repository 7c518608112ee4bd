"""Reading a checkpoint by its path. Readers claim nothing and write nothing."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from ...runtime import errors
from ...runtime.agreement import Channel
from ...runtime.errors import DamageError, UsageError
from ...runtime.log import format_bytes, logger
from ...runtime.storage import Location, locate
from ..arrays import tree
from ..arrays.tree import Kind, Leaf
from ..directory import listing as steps
from ..format import manifest
from ..format import orbax_metadata as orbax
from ..format.iterator_state import DataIterator
from ..format.native import Checkpoint, OwnCheckpoint
from ..format.stock_orbax import ForeignCheckpoint
from ..options import Options
from ..saving.snapshot import is_global
from .array_reader import check_mode
from .step_reader import Adapter, Request, Restored, on_active_mesh, restore

PathLike = str | os.PathLike[str] | Location

_one_load_at_a_time = threading.Lock()


def load(
    path: PathLike,
    template: Any,
    options: Options | None = None,
    partial: bool = False,
    *,
    data_iterator: DataIterator | None = None,
    adapt: Adapter | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Returns the checkpoint at `path` in the structure, types and shardings of `template`.

    `path` names a step, its `items`, or a run's folder, which means its newest step. With `partial`, stored
    leaves that the template lacks are not read:

        params = load("runs/demo/checkpoints", {"params": abstract_params}, partial=True)["params"]

    If the template has arrays that span processes, or the restore mode is not `direct`, all must call this.
    """
    options, template = options or Options(), on_active_mesh(template)
    request = Request(template, data_iterator, partial, adapt, config)
    with _channel(template, options) as channel:
        check_mode(options, channel)
        location = locate(channel.lead(f"looking for {path}", lambda _: str(find(path))))
        with naming_damage(location):
            restored = restore(channel, lambda: open_folder(location), request, options, str(location))
    logger.info("Loaded %s (%s).", location, summary(restored))
    return restored.state


def summary(restored: Restored) -> str:
    return f"{format_bytes(restored.nbytes)} in {restored.seconds:.2f} s"


def describe(path: PathLike) -> Any:
    """The stored tree as dicts and lists of `jax.ShapeDtypeStruct`, with no array read. It is a template."""
    leaves = list(open_checkpoint(path).leaves.values())
    return tree.nest(leaves, [_outline(leaf) for leaf in leaves])


def _outline(leaf: Leaf) -> Any:
    if leaf.kind is Kind.EMPTY:
        return {"Dict": {}, "List": [], "Tuple": ()}.get(leaf.text or "")
    if leaf.text is not None:
        return int(leaf.text) if leaf.dtype else leaf.text
    raw = jax.ShapeDtypeStruct(leaf.shape, leaf.numpy_dtype)
    return (
        jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=leaf.key_impl), raw)
        if leaf.key_impl
        else raw
    )


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Opens what `load` would read, for tools that go through it leaf by leaf."""
    try:
        location = find(path)
        with naming_damage(location):
            return open_folder(location)
    except OSError as error:
        raise errors.explain(error) from error


def find(path: PathLike) -> Location:
    """The step's folder, or the tree's own if it is not a step's `items`."""
    location = locate(path)
    if location.name == orbax.ITEMS and _is_step(location.parent.children()):
        location = location.parent
    names = location.children()
    if steps.is_unfinished(location, names):
        raise UsageError(f"{location} was never finished.{_nearby(location)}")
    if _is_step(names) or orbax.TREE_METADATA in names:
        return location
    for run in (location, location / "checkpoints"):
        if found := steps.committed_steps(run):
            return run / str(found[-1])
    raise UsageError(f"There is no checkpoint at {location}.{_nearby(location)}")


def _is_step(names: list[str]) -> bool:
    return bool({manifest.FILE, orbax.STEP_METADATA, orbax.ITEMS} & set(names))


def _nearby(location: Location) -> str:
    for run in (location.parent, location.parent.parent):
        with contextlib.suppress(OSError):
            if found := steps.committed_steps(run):
                return f" {run} has {steps.name_steps(found)}."
    return " No steps were found nearby either."


def open_folder(location: Location) -> Checkpoint:
    names = location.children()
    if manifest.FILE in names:
        return OwnCheckpoint(location)
    if orbax.TREE_METADATA in names:
        return ForeignCheckpoint(location, location)
    if (
        orbax.STEP_METADATA in names
        and orbax.OUR_TAG.encode() in (location / orbax.STEP_METADATA).read_bytes()
    ):
        raise DamageError(f"{manifest.FILE} is missing")
    trees = [name for name in names if name == orbax.ITEMS] or [
        name for name in names if orbax.TREE_METADATA in (location / name).children()
    ]
    if len(trees) > 1:
        raise UsageError(f"{location} holds several trees ({', '.join(trees)}); name the folder of one.")
    return ForeignCheckpoint(location, location / (trees[0] if trees else orbax.ITEMS))


@contextlib.contextmanager
def naming_damage(location: Location) -> Iterator[None]:
    """Adds to a `DamageError` which checkpoint it is about."""
    try:
        yield
    except DamageError as error:
        if not location.children():
            raise errors.StorageError(f"{location} was deleted while it was being read.") from error
        raise DamageError(f"{location} is damaged: {error}") from error


@contextlib.contextmanager
def _channel(template: Any, options: Options) -> Iterator[Channel]:
    everyone = tuple(range(jax.process_count()))
    spans_processes = len(everyone) > 1 and any(
        is_global(value, everyone) for value in jax.tree.leaves(template)
    )
    if not spans_processes and options.checkpoint_restore_mode == "direct":
        yield Channel(options.checkpoint_timeout_seconds, alone=True)
        return
    with _one_load_at_a_time:
        channel = _shared_channel()
        channel.timeout = options.checkpoint_timeout_seconds
        yield channel


@functools.cache
def _shared_channel() -> Channel:
    """One for all loads, since a channel's last keys stay in the coordination service."""
    return Channel(timeout=0)
