"""Restoring one checkpoint on all processes: the strict comparison first, then the arrays.

The package's `manager` numbers the whole protocol.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import MismatchError, listing
from ...runtime.job.agreement import Channel
from ...runtime.log import format_bytes, logger
from ...runtime.redaction import redact
from ...runtime.storage import Location
from .. import monitoring
from ..arrays import tree
from ..arrays.sharding_checks import validate
from ..arrays.tree import Kind, Leaf
from ..format import iterator_state
from ..format.checkpoint import Checkpoint, Files
from ..format.manifest import ITERATOR, ItemKind, Manifest
from ..format.orbax_metadata import ONLY_LEAF
from ..options import Options
from . import matching, template
from .array_reader import ArrayReader
from .assembly import as_python, assemblies_for
from .matching import Surgery


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """How to read a checkpoint whose layout is not the template's. An `adapt` function returns one.

        def adapt(stored, template):  # older steps call it "weights"
            if "weights" not in stored.leaves:
                return Adaptation(template)
            return Adaptation({"weights": template["w"]}, finish=lambda state: {"w": state["weights"]})

    Attributes:
        template: what to read, in the stored layout.
        finish: turns what was read into what was asked for.
        ignore: top-level keys that may be stored without being wanted.
        needs_data_position: whether a step without one is an error, if an iterator is given.
        partial: whether any stored leaf may be left unread.
        cast: whether arrays are converted to the types of `template`.
    """

    template: Any
    finish: Callable[[Any], Any] = lambda state: state
    ignore: tuple[str, ...] = ()
    needs_data_position: bool = True
    partial: bool = False
    cast: bool = False


Adapter = Callable[[Checkpoint, Any], Adaptation]


@runtime_checkable
class SelfLoading(Protocol):
    """An item that reads its own files. They have been checked against the manifest by then."""

    def load_from(self, folder: Location) -> Any:
        """Runs on the caller's thread of every process, and returns the item's value."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller has asked for."""

    template: Any = None
    """The state's. With None, it is read as it was saved."""
    iterators: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    items: Mapping[str, Any] | Callable[[Checkpoint], Mapping[str, Any]] | None = None
    """For each, a template, an `Adaptation`, an iterator or None; or what finds those in a checkpoint.
    None means all items but the iterators."""
    partial: bool = False
    surgery: Surgery = dataclasses.field(default_factory=Surgery)
    adapt: Adapter | None = None
    config: Mapping[str, Any] | None = None
    wants_state: bool = True
    needs_whole_step: bool = False
    """Whether the files of items that are not read must be sound too, as when a run resumes."""


@dataclasses.dataclass(frozen=True)
class Restored:
    """What a restore gives.

    Attributes:
        step: the step's number; None for a checkpoint that has none.
        state: in the form of the template.
        location: the step's folder.
        manifest: where it came from; None for a step of stock Orbax.
        nbytes: the size of its arrays.
        seconds: how long the restore took.
        items: the other named items, if any were asked for or there was no template at all.
    """

    step: Any
    state: Any
    location: Location
    manifest: Manifest | None
    nbytes: int
    seconds: float
    items: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def metadata(self) -> Any:
        """What was passed to `save` as `metadata`."""
        return self.manifest.metadata if self.manifest else None

    def summary(self) -> str:
        return f"{format_bytes(self.nbytes)} in {self.seconds:.2f} s"


@gc_paused()
def restore(
    channel: Channel, open_source: Callable[[], Checkpoint], request: Request, options: Options, name: str
) -> Restored:
    """`name`, such as "step 5", is for messages."""
    started, phase = time.perf_counter(), f"restoring {name}"
    monitoring.restore_began()
    opened: list[_Opened] = []
    channel.run(phase, lambda progress: opened.append(_Opened(open_source(), request, channel, progress)))
    (step,) = opened
    validate(channel, step.flat, options)
    assemblies = []
    try:
        with channel.preparing(phase):
            targets = template.targets_of(step.flat, step.match.stored)
            assemblies += assemblies_for([target for target in targets if target], channel.members)
            reader = ArrayReader(channel, step.source, assemblies, options)
        reader.run(phase)
    except BaseException:
        for assembly in assemblies:
            assembly.abandon()
        raise
    arrays = (assembly.take() for assembly in assemblies)
    rows = zip(step.flat.leaves, step.flat.values, (x and x.leaf for x in step.match.stored), strict=True)
    trees = step.flat.unflatten(
        [next(arrays) if x else _plain(*row) for x, row in zip(targets, rows, strict=True)]
    )
    step.hand_over(channel, phase)  # last, so that a step that fails leaves the iterators where they were
    state, items = step.result(trees)
    nbytes, source = sum(assembly.stored.nbytes for assembly in assemblies), step.source
    monitoring.restored(source.location, nbytes, seconds := time.perf_counter() - started)
    return Restored(source.step, state, source.location, source.manifest, nbytes, seconds, items)


def _plain(wanted: Leaf, value: Any, stored: Leaf | None) -> Any:
    """A leaf that has no chunks: a string, an integer too large for an array, or one that is not read."""
    if stored is None:
        return type(value)() if wanted.kind is Kind.EMPTY and isinstance(value, dict | list) else value
    return as_python(stored, type(value), int(stored.text or 0) if stored.dtype else stored.text)


class _Opened:
    """A checkpoint that fits the request, with all of it read that is not an array."""

    def __init__(self, source: Checkpoint, request: Request, channel: Channel, progress: Progress) -> None:
        self.source, self._request, self._speaks = source, request, channel.is_leader
        progress.advance()
        self._state_item = source.state_item if request.wants_state else None
        if request.template is not None and self._state_item is None:
            raise MismatchError(f"{self._where} holds no tree; it has {', '.join(source.items)}.")
        self._trees: dict[str, Adaptation] = {}
        self._values: dict[str, Any] = {}
        self._iterators, self._self_loading = dict(request.iterators), dict[str, SelfLoading]()
        others = self._other_items()
        unread = source.items.keys() - {self._state_item, *others, *self._iterators}
        part, parts = channel.members.index(channel.process), channel.process_count
        source.check_files(part, parts, progress, without=() if request.needs_whole_step else unread)
        if self._state_item:
            given = self._template_of(self._state_item, request.template)
            self._trees[self._state_item] = (
                request.adapt(source, given) if request.adapt else Adaptation(given)
            )
        self._needs_position = all(how.needs_data_position for how in self._trees.values())
        for item, receiver in others.items():
            self._sort(item, receiver)
        self.flat = template.with_devices(
            tree.flatten({item: how.template for item, how in self._trees.items()})
        )
        self.match = self._compare()
        self._states = {item: self._position(item, iterator) for item, iterator in self._iterators.items()}
        if self._speaks:
            for doubt in source.doubts() if source.manifest is None else ():
                logger.warning("%s: %s", source.location, doubt)

    @property
    def _where(self) -> str:
        source = self.source
        return (
            str(source.location) if source.step is None else f"Step {source.step} in {source.location.parent}"
        )

    def _other_items(self) -> Mapping[str, Any]:
        wanted, stored = self._request.items, self.source.items
        if wanted is None:
            others = {name for name, item in stored.items() if item.kind is not ItemKind.ITERATOR}
            return dict.fromkeys(sorted(others - {self._state_item, ITERATOR, *self._iterators}))
        wanted = wanted(self.source) if callable(wanted) else wanted
        if missing := [name for name in wanted if name not in stored]:
            raise MismatchError(
                f"{self._where} has no item {', '.join(missing)}; it has {', '.join(stored)}."
            )
        return wanted

    def _sort(self, item: str, receiver: Any) -> None:
        source, described = self.source, self.source.items[item]
        if isinstance(receiver, SelfLoading):
            self._self_loading[item] = receiver
        elif isinstance(receiver, Adaptation):
            self._trees[item] = receiver
        elif described.has_leaves:
            self._trees[item] = Adaptation(self._template_of(item, receiver))
        elif iterator_state.is_iterator(receiver):
            self._iterators[item] = receiver
        elif described.kind is ItemKind.JSON:
            self._values[item] = source.json(item, *source.file_names(item)[:1])
        elif described.kind is ItemKind.ITERATOR:
            self._values[item] = list(source.positions(item) or ())
        else:
            self._values[item] = Files({name: source.file(item, name) for name in source.file_names(item)})

    def _template_of(self, item: str, given: Any) -> Any:
        if given is None:
            return template.outline(self.source, item, placed=True)
        return {ONLY_LEAF: given} if self.source.items[item].kind is ItemKind.ARRAY else given

    def _compare(self) -> matching.Match:
        source, request = self.source, self._request

        def may_skip(leaf: Leaf) -> bool:
            how = self._trees[leaf.item]
            return request.partial or how.partial or leaf.keys[0] in how.ignore

        stored = {item: source.tree(item) for item in self._trees}
        cast_items = {item for item, how in self._trees.items() if how.cast}
        found = matching.match(stored, self.flat, request.surgery, may_skip, cast_items)
        if not found.problems:
            return found
        message = f"{self._where} does not fit this model:{listing(found.problems)}"
        if source.manifest and (changes := config_changes(source.manifest.config, request.config)):
            # Sizes and switches shape a model; names and paths seldom do.
            ranked = sorted(changes.items(), key=lambda change: not isinstance(change[1][1], int))
            lines = [f"{key}={was} then, {now} now" for key, (was, now) in ranked]
            message += f"\nIt was saved with another config:{listing(lines, 15)}"
        raise MismatchError(message)

    def _position(self, item: str, iterator: Any) -> list[Any] | None:
        stored, which = self.source.positions(item), "" if item == ITERATOR else f" for {item}"
        if stored is not None:
            return [stored[process] for process in iterator_state.needed(iterator, len(stored))]
        if self._needs_position:
            raise MismatchError(
                f"{self.source.location} has no data position{which}, so the data would start again in "
                "silence. If that is what you want, restore without the data iterator (in the trainer: "
                "allow_fresh_data=true)."
            )
        if self._speaks:
            logger.warning(
                "%s has no data position%s, so the data starts afresh.", self.source.location, which
            )
        return None

    def hand_over(self, channel: Channel, phase: str) -> None:
        """Lets the items that load themselves do so, and sets the iterators."""

        def set_iterators(progress: Progress) -> None:
            for item, states in self._states.items():
                if states is not None:
                    from_grain = (
                        self.source.manifest is None or self.source.items[item].kind is ItemKind.FILES
                    )
                    iterator_state.apply(self._iterators[item], states, from_grain)

        if self._self_loading or self._states:
            with channel.preparing(phase):
                for item, loader in self._self_loading.items():
                    self._values[item] = loader.load_from(self.source.folder(item))
            channel.run(phase, set_iterators)

    def result(self, trees: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The state, and the other items."""
        if self._speaks and self.match.done:
            logger.warning("In restoring %s:%s", self.source.location, listing(self.match.done, 20))
        bare = {item for item in trees if self.source.items[item].kind is ItemKind.ARRAY}
        values = {item: found[ONLY_LEAF] if item in bare else found for item, found in trees.items()}
        values = {item: self._trees[item].finish(found) for item, found in values.items()}
        state = values.pop(self._state_item) if self._state_item else None
        asked_for = {
            item: each for item, each in self._iterators.items() if item not in self._request.iterators
        }
        return state, values | self._values | asked_for


def config_changes(
    stored: Mapping[str, Any] | None, current: Mapping[str, Any] | None
) -> dict[str, tuple[Any, Any]]:
    """What has changed between two configs.

        config_changes(restored.manifest.config, config)  # {"learning_rate": (0.001, 0.0003)}

    Args:
        stored: the config of a checkpoint, or None.
        current: that of this launch, or None.

    Returns:
        (then, now) for each key that both have, with different values.
    """
    stored, current = redact(stored or {}), redact(current or {})  # Secrets are not stored.
    return {key: (stored[key], now) for key, now in current.items() if stored.get(key, now) != now}
