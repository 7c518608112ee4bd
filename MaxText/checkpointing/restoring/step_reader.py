"""Restoring one checkpoint into a template: the strict comparison first, then the arrays."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ...runtime.agreement import Channel, Progress
from ...runtime.errors import MismatchError, listing
from ...runtime.gc_pause import collector_paused
from ...runtime.log import logger
from ...runtime.storage import Location
from ..arrays import tree
from ..arrays.sharding_checks import validate
from ..arrays.tree import FlatTree, Kind, Leaf
from ..format import iterator_state as data_position
from ..format.iterator_state import DataIterator
from ..format.manifest import Manifest
from ..format.native import Checkpoint
from ..options import Options
from .array_reader import ArrayReader
from .assembly import Assembly, plain_value


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """How to read a checkpoint whose layout is not the template's."""

    template: Any
    """What to read, in the stored layout."""
    finish: Callable[[Any], Any] = lambda state: state
    """Turns what was read into what was asked for."""
    ignore: tuple[str, ...] = ()
    """Top-level keys that may be stored without being wanted."""
    needs_data_position: bool = True


Adapter = Callable[[Checkpoint, Any], Adaptation]


@dataclasses.dataclass(frozen=True)
class Request:
    template: Any
    data_iterator: DataIterator | None = None
    partial: bool = False
    adapt: Adapter | None = None
    config: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Restored:
    step: Any
    """The step's number; None for a checkpoint that has none."""
    state: Any
    location: Location
    manifest: Manifest | None
    nbytes: int
    seconds: float

    @property
    def metadata(self) -> Any:
        """What was passed to `save` as `metadata`."""
        return self.manifest.metadata if self.manifest else None


@collector_paused()
def restore(
    channel: Channel, open_source: Callable[[], Checkpoint], request: Request, options: Options, name: str
) -> Restored:
    """Restores on all processes. `name`, such as "step 5", is for messages."""
    started, phase = time.perf_counter(), f"restoring {name}"
    iterator = request.data_iterator
    opened: list[Any] = []

    def open_and_compare(progress: Progress) -> None:
        source = open_source()
        progress.advance()
        if channel.is_leader:
            source.check_files()
        how = request.adapt(source, request.template) if request.adapt else Adaptation(request.template)
        flat = tree.flatten(how.template)
        _compare(source, flat, request, how.ignore)
        states = None if iterator is None else _stored_position(source, how.needs_data_position)
        opened.extend((source, how, flat, states))

    channel.run(phase, open_and_compare)
    source, how, flat, states = opened
    validate(channel, flat, options)
    with channel.preparing(phase):
        values = [_prepare(source, *pair, channel) for pair in zip(flat.leaves, flat.values, strict=True)]
        assemblies = [value for value in values if isinstance(value, Assembly)]
        reader = ArrayReader(channel, source, assemblies, options)
    reader.run(phase)
    if iterator is not None and states is not None:  # last, so that a step that fails leaves it where it was
        channel.run(phase, lambda _: data_position.apply(iterator, states, foreign=source.manifest is None))
    state = flat.structure.unflatten(
        [value.result if isinstance(value, Assembly) else value for value in values]
    )
    nbytes = sum(assembly.stored.nbytes for assembly in assemblies)
    return Restored(
        source.step,
        how.finish(state),
        source.location,
        source.manifest,
        nbytes,
        time.perf_counter() - started,
    )


def on_active_mesh(template: Any) -> Any:
    """`jax.eval_shape` gives shardings with no devices; this thread's active mesh supplies them."""
    mesh = jax.sharding.get_mesh()

    def is_abstract(value: Any) -> bool:
        own_mesh = getattr(getattr(value, "sharding", None), "mesh", None)
        return isinstance(value, jax.ShapeDtypeStruct) and isinstance(own_mesh, jax.sharding.AbstractMesh)

    def concrete(value: Any) -> Any:
        sharding = None if mesh.empty else jax.sharding.NamedSharding(mesh, value.sharding.spec)
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=value.weak_type)

    return jax.tree.map(lambda value: concrete(value) if is_abstract(value) else value, template)


def _prepare(source: Checkpoint, wanted: Leaf, template: Any, channel: Channel) -> Any:
    if wanted.kind is Kind.EMPTY:
        return type(template)() if isinstance(template, dict | list) else template
    stored = source.leaves[wanted.name]
    return Assembly(stored, template, channel.members) if stored.has_chunks else plain_value(stored, template)


def _compare(source: Checkpoint, flat: FlatTree, request: Request, ignore: tuple[str, ...]) -> None:
    lines = tree.differences(source.leaves, flat, lambda leaf: request.partial or leaf.keys[0] in ignore)
    if not lines:
        return
    where = source.location if source.step is None else f"Step {source.step} in {source.location.parent}"
    message = f"{where} does not fit this model:{listing(lines)}"
    if source.manifest and (changes := config_changes(source.manifest.config, request.config)):
        # Sizes and switches shape a model; names and paths seldom do.
        ranked = sorted(changes.items(), key=lambda change: not isinstance(change[1][1], int))
        lines = [f"{key}={was} then, {now} now" for key, (was, now) in ranked]
        message += f"\nIt was saved with another config:{listing(lines, 15)}"
    raise MismatchError(message)


def config_changes(
    stored: Mapping[str, Any] | None, current: Mapping[str, Any] | None
) -> dict[str, tuple[Any, Any]]:
    """(then, now) for each key that both configs have, with different values."""
    stored, current = stored or {}, current or {}
    return {key: (stored[key], now) for key, now in current.items() if stored.get(key, now) != now}


def _stored_position(source: Checkpoint, required: bool) -> list[Any] | None:
    states = source.data_states()
    if states is None and required:
        raise MismatchError(
            f"{source.location} has no data position, so the data would start again in silence. If that is "
            "what you want, restore without the data iterator (in the trainer: allow_fresh_data=true)."
        )
    if states is None and jax.process_index() == 0:
        logger.warning("%s has no data position, so the data starts afresh.", source.location)
    return states
