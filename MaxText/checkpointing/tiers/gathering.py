"""Putting a local step together from the parts on whichever disks have come back."""

import base64
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.concurrency.bounded_io import BoundedIO
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import CheckpointError, DamageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..arrays.tiling import Index, Tiling
from ..arrays.tree import Leaf
from ..format import iterator_state
from ..format.checkpoint import ChunkId
from ..format.chunk_table import Numbering
from ..format.manifest import ItemKind, Manifest
from ..format.native import ManifestCheckpoint, NativeCheckpoint
from ..options import Options
from ..restoring.step_reader import Request

_ChunkName = tuple[str, str, Index]
"""An item, the name of one of its leaves, and a chunk."""


def gather(
    channel: Channel, name: Location, folders: list[Location], request: Request, options: Options
) -> "Gathered":
    """Has this process check the parts in `folders`, and learns what all the others have found intact."""
    phase = f"checking the local step {name.name}"
    parts: list[NativeCheckpoint] = []
    held: dict[_ChunkName, NativeCheckpoint] = {}
    large: dict[str, bytes] = {}

    def check(progress: Progress) -> str | None:
        for folder in folders:
            try:
                part = NativeCheckpoint(folder)
                _small_files(part)
                held.update(dict.fromkeys(_intact_chunks(part, options, progress), part))
                parts.append(part)
                large.update(_large_states(part))
            except (CheckpointError, OSError, ValueError) as error:
                logger.warning("%s is of no use: %s", folder, error)
        return _pack([list(held), list(large)]) if parts else None

    def describe(progress: Progress) -> str | None:
        """For the processes that have no part."""
        if channel.process != speaker:
            return None
        files = {path: base64.b64encode(data).decode() for path, data in _small_files(parts[0]).items()}
        return _pack([parts[0].manifest.encode().decode(), files])

    holdings = [_unpack(x) if x else None for x in channel.run(phase, check, lambda votes: votes)]
    speaker = next((process for process, found in enumerate(holdings) if found), None)
    if speaker is None:
        raise DamageError("no host has a readable part of it")
    manifest, small = _unpack(channel.run(phase, describe, lambda votes: votes[speaker]))
    files = {path: base64.b64decode(text) for path, text in small.items()}
    step = Gathered(
        name, Manifest.decode(manifest.encode(), name), files, [x and x[0] for x in holdings], held
    )
    keepers = {path: process for process, found in enumerate(holdings) if found for path in found[1]}
    files |= _pass_large_states(channel, phase, step, request, keepers, large)
    return step


def _small_files(part: NativeCheckpoint) -> dict[str, bytes]:
    """Those that are the same in every part."""
    names = {
        item: [iterator_state.INDEX] if kind is ItemKind.ITERATOR else part.file_names(item)
        for item, (kind, _) in part.items.items()
        if not part.items[item].has_leaves
    }
    return {f"{item}/{name}": part.file(item, name) for item, each in names.items() for name in each}


def _large_names(step: ManifestCheckpoint) -> dict[str, list[str | None]]:
    """For each iterator, the file of each process whose state is not in the index."""
    iterators = [name for name, item in step.items.items() if item.kind is ItemKind.ITERATOR]
    return {item: iterator_state.Positions(lambda name: step.file(item, name)).files for item in iterators}  # noqa: B023


def _large_states(part: NativeCheckpoint) -> dict[str, bytes]:
    paths = [(item, name) for item, names in _large_names(part).items() for name in names if name]
    return {f"{item}/{name}": part.file(item, name) for item, name in paths if part.has_file(item, name)}


def _pass_large_states(
    channel: Channel,
    phase: str,
    step: "Gathered",
    request: Request,
    keepers: dict[str, int],
    own: dict[str, bytes],
) -> dict[str, bytes]:
    names = _large_names(step)
    paths = [f"{item}/{name}" for item, each in names.items() for name in each if name]
    if lost := [path for path in paths if path not in keepers]:
        raise DamageError(f"no host has an intact copy of {lost[0]}")
    if not paths:
        return {}
    wanted = []
    for item, each in names.items():
        iterator = request.iterators.get(item)
        processes = range(len(each)) if iterator is None else iterator_state.needed(iterator, len(each))
        wanted += [f"{item}/{each[process]}" for process in processes if each[process]]
    # Only what some process lacks is sent.
    lacking = channel.run(
        phase, lambda _: [x for x in wanted if x not in own], lambda votes: sorted(set().union(*votes))
    )
    offered = {path: own[path].decode() for path in lacking if keepers[path] == channel.process}
    sent = channel.pass_around(phase, offered, [path for path in wanted if path not in own])
    return own | {path: text.encode() for path, text in sent.items()}


def _intact_chunks(part: NativeCheckpoint, options: Options, progress: Progress) -> list[_ChunkName]:
    intact, faults = [], []

    def check(chunks: list[ChunkId]) -> None:
        for leaf, index in chunks:
            try:
                part.read_chunks([(leaf, index)])
                intact.append((leaf.item, leaf.name, index))
            except CheckpointError as error:
                faults.append(str(error))

    reads = BoundedIO(
        "checking chunks", options.memory_cap // 4, 8, options.checkpoint_timeout_seconds, progress
    )
    for item in part.items:
        if chunks := list(Numbering(part.tree(item).values()).chunks()):
            present = [chunk for chunk, entry in zip(chunks, part.locate(chunks), strict=True) if entry]
            reads.run(((chunk[0].chunk_bytes, chunk) for chunk in present), check)
    if faults:
        others = f", and {len(faults) - 1} more chunks cannot be used" * (len(faults) > 1)
        logger.warning("In %s, %s%s.", part.location, min(faults), others)
    return intact


def _pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def _unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


class Gathered(ManifestCheckpoint):
    """A step whose chunks lie on the disks of several hosts. Its small files are in memory."""

    def __init__(
        self,
        location: Location,
        manifest: Manifest,
        files: dict[str, bytes],
        holdings: list[Any],
        held: dict[_ChunkName, NativeCheckpoint],
    ) -> None:
        """`holdings` has the intact chunks of each process, and `held` the parts of this one's."""
        super().__init__(location, manifest)
        self._files, self._held = files, held
        self._holders: dict[tuple[str, str], dict[Index, set[int]]] = {
            (x.item, x.name): {} for x in manifest.leaves
        }
        for process, chunks in enumerate(holdings):
            for item, name, index in chunks or ():
                self._holders[item, name].setdefault(tuple(index), set()).add(process)
        for leaf in manifest.leaves:
            if leaf.has_chunks and len(self._holders[leaf.item, leaf.name]) < math.prod(leaf.chunk_grid):
                raise DamageError(f"no host has an intact copy of all of {leaf.label}")

    def holders(self, leaf: Leaf) -> Tiling:
        return Tiling.of(leaf.chunk_grid, self._holders[leaf.item, leaf.name])

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        found = []
        for number, (leaf, index) in enumerate(chunks):
            place = {0: places[number]} if number in places else {}
            found += self._held[leaf.item, leaf.name, index].read_chunks([(leaf, index)], place)
        return found

    def file(self, item: str, name: str) -> bytes:
        return self._files[f"{item}/{name}"]

    def has_file(self, item: str, name: str) -> bool:
        return f"{item}/{name}" in self._files
