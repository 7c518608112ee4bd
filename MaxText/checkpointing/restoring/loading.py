"""Reading a checkpoint by its path. Readers claim nothing and write nothing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh

from ...runtime import errors
from ...runtime.job.agreement import Channel, Seat, borrowed_channel
from ...runtime.log import logger
from ...runtime.storage import PathLike, locate
from ..arrays.tiling import is_global
from ..directory.finding import find, find_item, naming_damage, open_folder
from ..format.checkpoint import Checkpoint, state_among
from ..format.iterator_state import DataIterator, by_item
from ..options import Options
from .array_reader import check_mode
from .matching import Surgery
from .step_reader import Adaptation, Adapter, Request, Restored, restore
from .template import outline


def load(
    path: PathLike,
    template: Any = None,
    options: Options | None = None,
    partial: bool = False,
    *,
    data_iterator: DataIterator | None = None,
    adapt: Adapter | None = None,
    config: Mapping[str, Any] | None = None,
    surgery: Surgery | None = None,
) -> Any:
    """Reads one checkpoint: ours, stock Orbax's, or safetensors.

        params = load("runs/demo/checkpoints", {"params": abstract_params}, partial=True)["params"]
        notes = load("runs/demo/checkpoints/400/notes")

    If the result has arrays that span processes, or the restore mode is not `direct`, all must call this.

    Args:
        path: a step, one of its items, or a run's folder, which means its newest step. Or a
            safetensors file, its index or its folder.
        template: a tree of arrays or `jax.ShapeDtypeStruct`s with the structure, types and shardings to
            return. Without one, the tree comes back as dicts and lists, sharded as it was if this job has
            those devices.
        options: the restore mode, the memory cap and the time-out count.
        partial: whether stored leaves that the template lacks may be left unread.
        data_iterator: is set to the stored position.
        adapt: bridges another layout; see `Adaptation`.
        config: its changes are named if the checkpoint does not fit.
        surgery: how else the template may differ; see `Surgery`.

    Returns:
        The state, or the item that `path` names.

    Raises:
        UsageError: there is no checkpoint at `path`.
        MismatchError: it does not fit the template.
        DamageError: it is damaged.
        StorageError: it cannot be read just now.
    """

    def ask(item: str | None) -> Request:
        given = (None, {item: template}) if item else (template, {})
        iterators, changes = by_item(data_iterator), surgery or Surgery()
        return Request(given[0], iterators, given[1], partial, changes, adapt, config, wants_state=not item)

    restored = read(path, ask, options or Options())
    return next(iter(restored.items.values()), restored.state)


def read(path: PathLike, ask: Callable[[str | None], Request], options: Options) -> Restored:
    """`ask` is told which item the path names, if that is not a tree."""

    def sample() -> Checkpoint | None:
        return None if find_item(path)[1] else open_checkpoint(path)

    with channel_for(ask(None), options, sample) as channel:
        folder, item = channel.lead(f"looking for {path}", lambda _: _find(path))
        with naming_damage(location := locate(folder)):
            restored = restore(channel, lambda: open_folder(location), ask(item), options, str(location))
    logger.info("Loaded %s (%s).", location, restored.summary())
    return restored


def describe(path: PathLike) -> Any:
    """The stored state's outline, with no array read. It is a template.

        shapes = describe("runs/demo/checkpoints")

    Args:
        path: as for `load`.

    Returns:
        Dicts and lists of `jax.ShapeDtypeStruct`, with strings and empty nodes as they were saved.

    Raises:
        UsageError: there is no checkpoint at `path`.
        DamageError: its metadata is damaged.
    """
    stored = open_checkpoint(path)
    return outline(stored, stored.state_item, placed=False) if stored.state_item else {}


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Opens what `load` would read, for tools that go through it leaf by leaf.

    See `Checkpoint` for an example.

    Args:
        path: as for `load`.

    Returns:
        The checkpoint, with its state's metadata read if it has one state.

    Raises:
        UsageError: there is no checkpoint at `path`.
        DamageError: its metadata is damaged.
    """
    try:
        location = find(path)
        with naming_damage(location):
            stored = open_folder(location)
            if state_among(stored.trees):
                stored.leaves  # noqa: B018
            return stored
    except OSError as error:
        raise errors.explain(error) from error


def _find(path: PathLike) -> tuple[str, str | None]:
    location, item = find_item(path)
    return str(location), item


@contextlib.contextmanager
def channel_for(
    request: Request, options: Options, sample: Callable[[], Checkpoint | None]
) -> Iterator[Channel]:
    """This process reads alone if it can. `sample` opens what shows the shardings that no template gives."""
    is_direct = options.checkpoint_restore_mode == "direct"
    if jax.process_count() == 1 or (is_direct and not _spans_processes(request, sample)):
        yield Channel(options.checkpoint_timeout_seconds, Seat.alone())
        return
    with borrowed_channel("loading", options.checkpoint_timeout_seconds) as channel:
        check_mode(options, channel)
        yield channel


def _spans_processes(request: Request, sample: Callable[[], Checkpoint | None]) -> bool:
    if callable(request.items):
        return True
    named = {
        name: x.template if isinstance(x, Adaptation) else x for name, x in (request.items or {}).items()
    }
    templates = [request.template, *named.values()]
    lacks_state = request.wants_state and request.template is None
    if (lacks_state or any(x is None for x in named.values())) and (stored := sample()):
        unnamed = stored.items if request.items is None else [name for name in named if named[name] is None]
        wanted = {*unnamed, stored.state_item if lacks_state else None}
        templates += [outline(stored, name, placed=True) for name in stored.trees if name in wanted]
    everyone, mesh = tuple(range(jax.process_count())), jax.sharding.get_mesh()

    def spans(value: Any) -> bool:
        on_active_mesh = isinstance(getattr(getattr(value, "sharding", None), "mesh", None), AbstractMesh)
        return not mesh.empty and mesh.is_multi_process if on_active_mesh else is_global(value, everyone)

    return any(map(spans, jax.tree.leaves(templates)))
