"""What `copy` and `average` write: which leaves, with which values, and what the manifest says of them."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..checkpointing import Checkpoint, Leaf, config_changes, open_checkpoint
from ..checkpointing.arrays.tiling import Index
from ..checkpointing.arrays.tree import Kind
from ..checkpointing.directory import step_info
from ..checkpointing.directory.finding import naming_damage
from ..checkpointing.format import orbax_metadata
from ..checkpointing.format.manifest import Manifest
from ..checkpointing.restoring.verify import Verification
from ..checkpointing.run import lease, skips
from ..checkpointing.saving import safetensors_writer, standalone
from ..checkpointing.saving.draft import Draft
from ..checkpointing.saving.items import Copied, Items
from ..checkpointing.saving.source import ReadChunk, Stream
from ..runtime.concurrency.bounded_io import for_each
from ..runtime.concurrency.progress import Progress
from ..runtime.errors import MismatchError, StorageError, UsageError, listing
from ..runtime.log import logger
from ..runtime.redaction import redact
from ..runtime.storage import Location
from . import bundle, chunks, layouts, settings, trees
from .trees import PARAMS

_LENGTH = "max_target_length"
_CASTABLE = ("float64", *layouts.FLOAT_TYPES)
_CACHE_BYTES = 128 * 2**20
_ORIGIN = ("step", "time", "run_id", "launch_id", "branch", "resumed_from", "process_count", "versions")
_DESCRIPTION = ("metadata", "config", "layout", "mesh", "compressed")
_ORBAX_FILES = (orbax_metadata.TREE_METADATA, orbax_metadata.SHARDINGS)
OnProgress = Callable[[int], None]


@dataclasses.dataclass(frozen=True)
class Copy:
    """A checkpoint to be written, whose chunks come from others."""

    manifest: Manifest
    open_leaf: Callable[[Leaf], ReadChunk]
    original: Checkpoint
    """It has the items that are not trees, and Orbax's notes on those that are."""
    loose_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.manifest.leaves)

    def write_step(self, out: Location, on_progress: OnProgress) -> None:
        """`out` appears whole and verified, or not at all. Each byte counts twice: written, and read back."""
        old, leaves, items = self.original, self.manifest.leaves, Items(self.manifest.items)
        placed: dict[str, Any] = {}
        for name, item in items.described.items():
            if not item.has_leaves:
                items.self_saving[name] = Copied(old, name)
                continue
            notes, placed[name] = (_orbax_file(old, name, file) for file in _ORBAX_FILES)
            items.trees[name], items.custom_metadata[name] = None, notes.get("custom_metadata")
        shardings = [placed[x.item].get(orbax_metadata.encode_name(x.name)) for x in leaves]
        source = Stream(leaves, shardings, functools.partial(self._open, on_progress))
        draft = Draft(self.manifest, source, items, self.loose_files)
        standalone.save_draft(out, draft, functools.partial(_verify, on_progress))

    def write_safetensors(self, out: Location, on_progress: OnProgress, file_bytes: float) -> None:
        """For a copy of one tree."""
        leaves = sorted(self.manifest.leaves, key=lambda x: -x.numpy_dtype.itemsize if x.has_chunks else 0)
        arrays = (chunks.in_c_order(x, self._open(on_progress, x), out) for x in leaves if x.nbytes)
        safetensors_writer.write(out, leaves, itertools.chain.from_iterable(arrays), file_bytes)

    def _open(self, on_progress: OnProgress, leaf: Leaf) -> ReadChunk:
        def counted(index: Index) -> np.ndarray:
            on_progress((values := read(index)).nbytes)
            return values

        read = self.open_leaf(leaf)
        return counted


def _orbax_file(stored: Checkpoint, item: str, name: str) -> dict[str, Any]:
    return stored.json(item, name) if stored.has_file(item, name) else {}


def _verify(on_progress: OnProgress, folder: Location, progress: Progress) -> None:
    def advance(nbytes: int) -> None:
        progress.advance()
        on_progress(nbytes)

    for_each(folder.files(), lambda name: (folder / name).forget_cached())
    found = Verification(folder).run(advance)
    if damage := [each.problem for each in found if each.file != orbax_metadata.MARKER]:  # which comes next
        raise StorageError(f"What was written to {folder} does not read back:{listing(damage)}")


def plan_copy(
    source: str, out: Location, params_only: bool, dtype: str | None, item: str | None, one_tree: bool
) -> Copy:
    """Checks all that can be checked without reading an array, and writes nothing.

    Args:
        source: a step, ours or Orbax's, a run for its newest step, or safetensors.
        out: where the copy will be.
        params_only: whether to leave out all but the parameters.
        dtype: the type for the arrays of floats, or None to keep each one's.
        item: the one tree to copy.
        one_tree: whether to copy only one even if none is named.

    Raises:
        UsageError: there is no such step, it has no parameters, or `out` is named as another step.
    """
    is_part = params_only or one_tree or bool(item)
    stored = trees.open_tree(source, item) if is_part else open_checkpoint(source)
    manifest = _manifest_of(stored, is_part)
    if is_part:
        if not (leaves := trees.parameters(stored, bool(item)) if params_only else manifest.leaves):
            held = ", ".join(sorted({str(leaf.keys[0]) for leaf in manifest.leaves}))
            raise UsageError(f"{stored.location} has no `{PARAMS}` at the top of its state, only: {held}.")
        manifest = _derived(manifest, leaves, out, {"copied_from": str(stored.location)}, stored)
    elif out.name.isdecimal() and int(out.name) != manifest.step:
        raise UsageError(
            f"{stored.location} is step {manifest.step}, so a run could not resume from it as {out}. Keep "
            "its number, or give it a name."
        )

    def read(leaf: Leaf) -> ReadChunk:
        return functools.partial(chunks.read_chunk, stored, stored.tree(leaf.item)[leaf.name])

    planned = _retyped(manifest, read, stored, out, dtype)
    if params_only or not _is_step(stored):
        return planned
    skipped = skips.read(lease.Records(stored.location.parent), stored.location)
    return dataclasses.replace(planned, loose_files={**planned.loose_files, **skipped.for_step()})


def plan_average(
    sources: Sequence[str], out: Location, dtype: str | None = None, item: str | None = None
) -> Copy:
    """As `plan_copy`, for the mean of several steps' parameters, or of their states if they have none.

    It is summed in float64 and rounded once. All that is no float of 16 bits or more must be the same
    in every step: the mean of quantised weights' codes, or of their scales, is not that of the weights.

    Raises:
        MismatchError: the steps are not of the same model; or, while writing, such an array differs.
    """
    steps = sorted((trees.open_tree(path, item) for path in sources), key=lambda stored: stored.step or 0)
    manifests = [_manifest_of(stored, state_only=True) for stored in steps]
    held = [{leaf.name: leaf for leaf in trees.parameters(x) or x.leaves.values()} for x in steps]
    for stored, leaves in zip(steps[:-1], held, strict=False):
        _require_same_model(stored, leaves, steps[-1], held[-1])

    def read(leaf: Leaf) -> ReadChunk:
        readers = [
            chunks.rechunked(stored, leaves[leaf.name], leaf.chunk_shape, _CACHE_BYTES // len(steps))
            for stored, leaves in zip(steps, held, strict=True)
        ]
        stored = held[-1][leaf.name].numpy_dtype
        if jnp.issubdtype(stored, jnp.inexact) and stored.itemsize > 1:
            return functools.partial(_mean, readers)
        return functools.partial(_same, readers, leaf)

    origin = {"average_of": [str(stored.location) for stored in steps]}
    manifest = _derived(manifests[-1], list(held[-1].values()), out, origin, steps[-1])
    if manifest.config and (lengths := [(x.config or {}).get(_LENGTH, 0) for x in manifests])[-1]:
        manifest = dataclasses.replace(manifest, config=manifest.config | {_LENGTH: max(lengths)})
    doubts = sorted({doubt for each in manifests for doubt in each.doubts})
    manifest = dataclasses.replace(manifest, metrics=None, time=time.time(), doubts=doubts)
    return _retyped(manifest, read, steps[-1], out, dtype)


def _manifest_of(stored: Checkpoint, state_only: bool) -> Manifest:
    """That of an exact copy, of all items or of the state."""
    items = {name: x for name, x in stored.items.items() if not state_only or name == stored.state_item}
    with naming_damage(stored.location):
        stored.check_files(without=stored.items.keys() - items.keys())
        leaves = [leaf for name in stored.trees if name in items for leaf in stored.tree(name).values()]
        info = step_info.read_info(stored.location) if _is_step(stored) else step_info.StepInfo()
    for doubt in (doubts := stored.doubts()):
        logger.warning("%s: %s", stored.location, doubt)
    if own := stored.manifest:
        facts = {name: getattr(own, name) for name in (*_ORIGIN, *_DESCRIPTION)}
    else:
        file = stored.location / orbax_metadata.STEP_METADATA  # MaxText notes there whether it scans layers
        notes = settings.parse_json(file.read_bytes(), file) if file.exists() else {}
        facts = {
            "step": stored.step or 0,
            "time": info.time or time.time(),
            "metadata": notes.get("custom_metadata"),
            "layout": "orbax" if stored.has_orbax_layout else "native",
        }
    return Manifest(**facts, metrics=info.metrics, doubts=doubts, items=items, leaves=leaves)


def _is_step(stored: Checkpoint) -> bool:
    """Rather than the folder of one tree."""
    return all(stored.folder(item) != stored.location for item in stored.items)


def _derived(
    manifest: Manifest, leaves: list[Leaf], out: Location, origin: dict[str, Any], source: Checkpoint
) -> Manifest:
    """For a part of one tree, which is no longer a step that its run could resume from."""
    config, trained_with = manifest.config, bundle.trained_with(source)
    return dataclasses.replace(
        manifest,
        config=config | {bundle.TRAINED_WITH: trained_with} if config and trained_with else config,
        step=int(out.name) if out.name.isdecimal() else manifest.step,
        metadata=manifest.metadata if manifest.layout == "orbax" else origin,
        leaves=leaves,
    )


def _require_same_model(
    one: Checkpoint, its: dict[str, Leaf], other: Checkpoint, theirs: dict[str, Leaf]
) -> None:
    def described(leaves: dict[str, Leaf], name: str) -> str:
        if not (leaf := leaves.get(name)):
            return "absent"
        return leaf.type_name if leaf.has_chunks else f"{leaf.type_name} {leaf.text!r}"

    configs = [(stored.manifest and stored.manifest.config) or {} for stored in (one, other)]
    problems = [
        f"{flag}: {was} and {now}"
        for flag, (was, now) in config_changes(*configs).items()
        if flag in settings.SHAPELESS_FLAGS
    ]
    was, now = (bundle.trained_with(stored).get("tokenizer") for stored in (one, other))
    if was and now and was != now:
        problems.append(f"the tokenizer: {was} and {now}")
    if {layouts.is_scanned(one), layouts.is_scanned(other)} == {True, False}:
        problems.append("one has scanned layers, and the other has not")
    if one.has_orbax_layout != other.has_orbax_layout and "llama3.1" in (x.get("rope_type") for x in configs):
        problems.append("MaxText and this trainer order the features of a llama3.1 head differently")
    problems += [
        f"{leaf.path}: {described(its, name)} and {described(theirs, name)}"
        for name, leaf in (its | theirs).items()
        if described(its, name) != described(theirs, name)
    ]
    if problems:
        raise MismatchError(f"{one.location} and {other.location} cannot be averaged:{listing(problems)}")


def _same(readers: list[ReadChunk], leaf: Leaf, index: Index) -> np.ndarray:
    first = readers[0](index)
    if any(read(index).tobytes() != first.tobytes() for read in readers[1:]):
        raise MismatchError(
            f"{leaf.label} differs among the steps, and {leaf.dtype} values have no mean. Average the "
            f"weights before they are quantised, and keep counters outside `{PARAMS}`."
        )
    return first


@np.errstate(all="ignore")
def _mean(readers: list[ReadChunk], index: Index) -> np.ndarray:
    first = readers[0](index)
    total = first.astype(np.complex128 if np.iscomplexobj(first) else np.float64)
    for read in readers[1:]:
        total += read(index)
    total /= len(readers)
    return total


def _retyped(
    manifest: Manifest, read: Callable[[Leaf], ReadChunk], model: Checkpoint, out: Location, dtype: str | None
) -> Copy:
    weight_trees = {item for item in model.trees if trees.is_all_parameters(model, item)}

    def retyped(leaf: Leaf) -> Leaf:
        is_cast = dtype and leaf.dtype in _CASTABLE and leaf.kind is not Kind.SCALAR and not leaf.weak_type
        return dataclasses.replace(leaf, dtype=dtype) if dtype and is_cast else leaf

    def read_retyped(leaf: Leaf) -> ReadChunk:
        values = read(leaf)
        if leaf.dtype == model.tree(leaf.item)[leaf.name].dtype:  # a mean is only rounded
            return lambda index: values(index).astype(leaf.numpy_dtype, copy=False)
        are_weights = leaf.item in weight_trees or leaf.is_below(PARAMS)
        return lambda index: chunks.cast(values(index), leaf.numpy_dtype, leaf.label, are_weights)

    config, metadata = redact(manifest.config), redact(manifest.metadata)
    if config and "weight_dtype" in config and dtype in ("float32", "bfloat16"):
        config = {**config, "weight_dtype": dtype}
    leaves = list(map(retyped, manifest.leaves))
    manifest = dataclasses.replace(manifest, config=config, metadata=metadata, leaves=leaves)
    return Copy(manifest, read_retyped, model, bundle.for_copy(model, manifest, out.name))
