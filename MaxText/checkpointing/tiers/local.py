"""Frequent saves to each host's own disk, and putting a step together from whichever disks come back.

A process writes its *part* of a step: an ordinary step folder that holds only some of the chunks. The
processes of a slice share what their devices hold, so slices that are replicas each keep a whole copy.
"""

import base64
import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...runtime.agreement import Channel, Progress, name_processes
from ...runtime.bounded_io import Pump
from ...runtime.errors import CheckpointError, DamageError, UsageError, explain
from ...runtime.log import logger
from ...runtime.mesh import process_slices
from ...runtime.storage import Location, locate
from ..arrays.tiling import Group, Index, Tiling, indices, placement
from ..arrays.tree import FlatTree, Leaf
from ..directory.lease import Lineage
from ..format import iterator_state as data_position
from ..format import orbax_metadata as orbax_format
from ..format.manifest import Manifest
from ..format.native import Checkpoint, ChunkId, OwnCheckpoint
from ..options import Options
from ..saving.snapshot import is_global
from ..saving.step_writer import Draft, write_chunks, write_files

_PART = re.compile(r"([0-9]+)\.([0-9a-f]{16})\.part([0-9]+)")


class LocalStep(NamedTuple):
    step: int
    launch_id: str


class LocalTier:
    """This process's local folder. Several processes may share one."""

    def __init__(self, options: Options, run: Location) -> None:
        self._options, self._process = options, jax.process_index()
        self.folder = locate(options.local_checkpoint_directory.replace("{process}", str(self._process)))
        if self.folder.is_bucket or self.folder == run:
            raise UsageError(
                f"local_checkpoint_directory must be a folder on this host's own disk, not {self.folder}."
            )
        self._slices = process_slices(options.num_slices)
        self.writers: Group = next(tuple(members) for members in self._slices if self._process in members)
        self.complete: LocalStep | None = None
        """The newest step that is whole. It stays until a newer one is whole on all hosts."""
        self._seen_by: dict[str, list[int]] = {}

    def warn_if_fragile(self, flat: FlatTree) -> None:
        slice_of = {process: number for number, members in enumerate(self._slices) for process in members}
        everyone = tuple(sorted(slice_of))
        spread = [value for value in flat.values if is_global(value, everyone)]
        tilings = {placement(value.sharding, len(value.shape)).tiling for value in spread}
        groups = {everyone, *(group for tiling in tilings for group in tiling.groups)}
        if self._process == 0 and any(len({slice_of[process] for process in group}) == 1 for group in groups):
            logger.warning(
                "Some of the state is held by one slice only, so the local checkpoints survive a restart but "
                "not the loss of one host's disk. For that they need slices that are replicas of each other."
            )

    def write(self, channel: Channel, draft: Draft) -> bool:
        """Returns whether the step is whole on all hosts. A disk that fails costs a warning."""
        new = LocalStep(draft.manifest.step, draft.manifest.launch_id)
        phase = f"saving step {new.step} locally"
        part = self.folder / f"{new.step}.{new.launch_id}.part{self._process}"
        # Every part holds the whole data position, since any host may be the one that is lost.
        states = channel.run(
            phase, lambda _: draft.data_state, lambda votes: [s for vote in votes for s in vote]
        )

        def write(progress: Progress) -> str | None:
            try:
                self._prune(self.complete, new)
                part.remove()
                receipt = write_chunks(part, draft, self._options, progress, rank=0, ranks=1)
                write_files(part, draft, [receipt], states, progress)
            except (CheckpointError, OSError) as error:
                with contextlib.suppress(OSError):
                    part.remove()
                return str(explain(error))
            return None

        if problem := channel.run(phase, write, _first_problem):
            if channel.is_leader:
                logger.warning("Step %d was not saved locally on %s", new.step, problem)
            return False
        self.complete = new
        channel.run(phase, lambda _: self._prune(new))
        return True

    def _prune(self, *keep: LocalStep | None) -> None:
        for name, found in self._parts().items():
            if found not in keep:
                with contextlib.suppress(OSError):  # a process that shares the folder may be at it too
                    (self.folder / name).remove()

    def _parts(self) -> dict[str, LocalStep]:
        try:
            matches = filter(None, map(_PART.fullmatch, self.folder.children()))
        except OSError as error:
            logger.warning("The local checkpoint folder cannot be read: %s", error)
            return {}
        return {match[0]: LocalStep(int(match[1]), match[2]) for match in matches}

    def survey(self, channel: Channel, lineage: Lineage) -> list[LocalStep]:
        """The steps of which some host has a part, and that lead to the run's present."""

        def belongs(found: LocalStep) -> bool:
            last = lineage.get(found.launch_id, -1)
            return last is None or found.step <= last

        def collate(votes: list[list[str]]) -> dict[str, list[int]]:
            seen_by: dict[str, list[int]] = {}
            for process, names in enumerate(votes):
                for name in names:
                    seen_by.setdefault(name, []).append(process)
            return seen_by

        def mine(progress: Progress) -> list[str]:
            return [name for name, found in self._parts().items() if belongs(found)]

        self._seen_by = channel.run("looking for local checkpoints", mine, collate)
        return sorted({LocalStep(int(name.split(".")[0]), name.split(".")[1]) for name in self._seen_by})

    def gather(self, channel: Channel, wanted: LocalStep, newest_durable: int) -> Callable[[], Checkpoint]:
        """Has each part checked by one process that sees it. A piece that is nowhere is a `DamageError`."""
        phase = f"checking the local step {wanted.step}"
        parts: list[OwnCheckpoint] = []
        held: dict[tuple[str, Index], OwnCheckpoint] = {}

        def check(progress: Progress) -> str | None:
            for name, seers in self._seen_by.items():
                writer = int(name.rpartition("part")[2])
                keeper = writer if writer in seers else seers[writer % len(seers)]
                if name.startswith(f"{wanted.step}.{wanted.launch_id}.") and keeper == self._process:
                    try:
                        part = OwnCheckpoint(self.folder / name)
                        part.data_states()
                        parts.append(part)
                        held.update(dict.fromkeys(self._intact_chunks(part, progress), part))
                    except (CheckpointError, OSError, ValueError) as error:
                        logger.warning("%s is of no use: %s", self.folder / name, error)
            return _pack(list(held)) if parts else None

        holdings = channel.run(phase, check, lambda votes: votes)
        speaker = next((process for process, packed in enumerate(holdings) if packed), None)
        if speaker is None:
            raise DamageError("no host has a readable part of it")
        shared = channel.run(
            phase,
            lambda _: _describe(parts[0]) if self._process == speaker else None,
            lambda votes: votes[speaker],
        )
        return functools.partial(_Gathered, self.folder, shared, holdings, held, newest_durable)

    def _intact_chunks(self, part: OwnCheckpoint, progress: Progress) -> list[tuple[str, Index]]:
        intact = []

        def check(chunks: list[ChunkId]) -> None:
            for leaf, index in chunks:
                try:
                    part.read_chunks([(leaf, index)])
                    intact.append((leaf.name, index))
                except CheckpointError as error:
                    logger.warning("In %s, %s.", part.location, error)

        arrays = [leaf for leaf in part.leaves.values() if leaf.has_chunks]
        chunks = ((leaf, index) for leaf in arrays for index in indices(leaf.chunk_grid))
        mine = ((leaf.chunk_bytes, (leaf, index)) for leaf, index in chunks if part.has_chunk(leaf, index))
        pump = Pump(self._options.memory_cap // 4, 8, self._options.checkpoint_timeout_seconds, progress)
        pump.run(mine, check)
        return intact


def _first_problem(votes: list[str | None]) -> str | None:
    failed = [process for process, problem in enumerate(votes) if problem]
    return f"{name_processes(failed)}: {votes[failed[0]]}" if failed else None


def _pack(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def _unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _describe(part: OwnCheckpoint) -> str:
    """The manifest and the data position, for the processes that have no part."""
    has_position = orbax_format.DATA_POSITION in part.manifest.files
    position = part.file(orbax_format.DATA_POSITION).decode() if has_position else None
    return _pack([part.manifest.encode().decode(), position])


class _Gathered(Checkpoint):
    """A step whose chunks lie on the disks of several hosts."""

    def __init__(
        self,
        folder: Location,
        description: str,
        holdings: list[str | None],
        held: dict[tuple[str, Index], OwnCheckpoint],
        newest_durable: int,
    ) -> None:
        manifest, self._position = _unpack(description)
        self.manifest = Manifest.decode(manifest.encode(), folder)
        if (previous := self.manifest.previous_step) is not None and previous > newest_durable:
            raise DamageError(f"it follows step {previous}, which was removed from the checkpoint folder")
        self.step, self.location = self.manifest.step, folder / str(self.manifest.step)
        self.leaves = {leaf.name: leaf for leaf in self.manifest.leaves}
        self._held = held
        self._holders: dict[str, dict[Index, set[int]]] = {name: {} for name in self.leaves}
        for process, packed in enumerate(holdings):
            for name, index in _unpack(packed) if packed else ():
                self._holders[name].setdefault(tuple(index), set()).add(process)
        for leaf in self.manifest.leaves:
            if leaf.has_chunks and len(self._holders[leaf.name]) < math.prod(leaf.chunk_grid):
                raise DamageError(f"no host has an intact copy of all of {leaf.path}")

    def holders(self, leaf: Leaf) -> Tiling:
        return Tiling.of(leaf.chunk_grid, self._holders[leaf.name])

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        return [
            self._held[leaf.name, index].read_chunks([(leaf, index)], {0: places[n]} if n in places else {})[
                0
            ]
            for n, (leaf, index) in enumerate(chunks)
        ]

    def data_states(self) -> list[Any] | None:
        return data_position.decode(self._position.encode()) if self._position else None

    def check_files(self) -> None:
        """Gathering has done so."""
