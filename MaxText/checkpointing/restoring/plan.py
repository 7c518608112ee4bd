"""Who reads each chunk, and who needs which piece of it. No devices, no I/O.

Every restore mode, and the local tier, is this one plan with another answer to "who may read this chunk".
A *piece* is what a stored chunk and a wanted cell have in common. Pieces that their process reads for
itself need no more planning. The others travel, in rounds of bounded size, along *routes*: from the chunk's
one reader to the processes that want the piece.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..arrays.tiling import Group, Index, Tiling
from ..arrays.tree import Shape, grid_of


class Need(NamedTuple):
    """One array to restore."""

    shape: Shape
    itemsize: int
    chunk_shape: Shape
    wanted: Tiling
    """Its cells, and who wants each."""
    readers: Tiling
    """Who may read: a cell for each chunk, or one for all."""


class Route(NamedTuple):
    reader: int
    receivers: Group
    """The reader may be one of them."""


class Piece(NamedTuple):
    need: int
    chunk: Index
    cell: Index
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Round:
    route_bytes: dict[int, int]
    """What travels on each route of the whole job, by index into `Plan.routes`."""
    pieces: dict[int, list[Piece]]
    """The contents, in order, of the routes that this process is on."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """One process's view."""

    own: list[dict[Index, list[Index]]]
    """For each need, the chunks that the process reads for itself, with the cells that they go to."""
    routes: list[Route]
    rounds: list[Round]


def round_size(needs: Sequence[Need], memory_cap: int) -> int:
    """Small enough for several rounds, so that reading overlaps the exchange, and for the cap.

    A round is held up to six times: this one and the next as they were read, a slot going out, and a slot
    coming in on the device and twice on the host. That may take half of the cap.
    """
    share = sum(math.prod(need.shape) * need.itemsize // len(need.wanted.groups) for need in needs)
    return max(1, min(max(share // 8, 32 * 2**20), 512 * 2**20, memory_cap // 12))


def plan_restore(needs: Sequence[Need], process: int, read_once: bool, round_bytes: int) -> Plan:
    """Plans a restore in which no process handles much more than `round_bytes` in a round.

    With `read_once` each chunk has one reader in the job; otherwise all who may read a piece do so.
    """
    groups = _Groups()
    cuts = {need: _cut(need, process, read_once, groups) for need in dict.fromkeys(needs)}
    own = [cuts[need].own for need in needs]
    moving = [(number, cuts[need]) for number, need in enumerate(needs) if len(cuts[need].chunk)]
    if not moving:
        return Plan(own, [], [])

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(cut, field) for _, cut in moving])

    nbytes, receivers, chunk, cell = map(joined, ("nbytes", "receivers", "chunk", "cell"))
    need_of = np.repeat([number for number, _ in moving], [len(cut.chunk) for _, cut in moving])
    # Pieces are in order of need and chunk, so a change in either starts a new chunk.
    starts = np.concatenate([[True], (np.diff(chunk) != 0) | (np.diff(need_of) != 0)])
    first, chunk_of = np.flatnonzero(starts), np.cumsum(starts) - 1
    chunk_bytes = np.add.reduceat(nbytes, first)
    reader, fraction = _choose_readers(joined("readers")[first], receivers[first], chunk_bytes, groups.all)

    load = np.bincount(reader, chunk_bytes, minlength=1 + max(max(group, default=0) for group in groups.all))
    for group, received in zip(groups.all, np.bincount(receivers, nbytes), strict=False):
        load[list(group)] += received
    count = max(1, math.ceil(load.max() / round_bytes))
    # Rounds in which nothing would travel are dropped.
    used, round_of = _distinct(np.minimum(fraction * count, count - 1).astype(np.int64)[chunk_of])
    keys, route_of = _distinct(receivers * len(load) + reader[chunk_of])
    routes = [Route(key % len(load), groups.all[key // len(load)]) for key in keys.tolist()]

    rounds = [Round({}, {}) for _ in used]
    keys, slot = _distinct(round_of * len(routes) + route_of)
    for key, total in zip(keys.tolist(), np.bincount(slot, nbytes).tolist(), strict=True):
        rounds[key // len(routes)].route_bytes[key % len(routes)] = int(total)
    on_route = np.array([route.reader == process or process in route.receivers for route in routes])
    mine = np.flatnonzero(on_route[route_of])
    columns = (column[mine].tolist() for column in (round_of, route_of, need_of, chunk, cell, nbytes))
    for number, route, need, flat_chunk, flat_cell, size in zip(*columns, strict=True):
        cut = cuts[needs[need]]
        piece = Piece(need, _unravel(flat_chunk, cut.chunk_grid), _unravel(flat_cell, cut.cell_grid), size)
        rounds[number].pieces.setdefault(route, []).append(piece)
    return Plan(own, routes, rounds)


class _Groups:
    """Numbers groups of processes, so that NumPy can handle them."""

    def __init__(self) -> None:
        self.all: list[Group] = []
        self._numbers: dict[Group, int] = {}
        self._splits: dict[tuple[int, int], tuple[int, int]] = {}
        self.nobody = self.number(())

    def number(self, group: Group) -> int:
        if group not in self._numbers:
            self._numbers[group] = len(self.all)
            self.all.append(group)
        return self._numbers[group]

    def of(self, tiling: Tiling) -> np.ndarray:
        return np.array([self.number(group) for group in tiling.groups])[tiling.holders.ravel()]

    def split(self, group: int, by: int) -> tuple[int, int]:
        """The members of `group` that are in `by`, and the others."""
        if (group, by) not in self._splits:
            inside = set(self.all[group]).intersection(self.all[by])
            outside = tuple(member for member in self.all[group] if member not in inside)
            self._splits[group, by] = self.number(tuple(sorted(inside))), self.number(outside)
        return self._splits[group, by]


@dataclasses.dataclass(frozen=True)
class _Cut:
    """The pieces of one need. The arrays have a row for each piece that travels, in order of chunk."""

    own: dict[Index, list[Index]]
    chunk_grid: Shape
    cell_grid: Shape
    chunk: np.ndarray
    cell: np.ndarray
    nbytes: np.ndarray
    receivers: np.ndarray
    readers: np.ndarray


def _cut(need: Need, process: int, read_once: bool, groups: _Groups) -> _Cut:
    chunk_grid, cell_grid = grid_of(need.shape, need.chunk_shape), need.wanted.grid
    chunk, cell, nbytes = _pieces(need)
    wanting, readers = groups.of(need.wanted)[cell], groups.of(need.readers)
    readers = readers[chunk] if len(readers) > 1 else np.broadcast_to(readers, chunk.shape)
    shared = np.zeros(math.prod(chunk_grid), bool)  # chunks whose pieces go to more than one group
    shared[chunk[1:][(np.diff(chunk) == 0) & (np.diff(wanting) != 0)]] = True

    base = len(groups.all)
    cases, case_of = _distinct((wanting * base + readers) * 2 + shared[chunk])
    is_mine, receivers = np.zeros(len(cases), bool), np.zeros(len(cases), np.int64)
    for number, case in enumerate(cases.tolist()):
        group, may_read = divmod(case // 2, base)
        if read_once and (case % 2 or len(groups.all[group]) > 1):
            receivers[number] = group
        else:
            self_serving, receivers[number] = groups.split(group, may_read)
            is_mine[number] = process in groups.all[self_serving]

    own: dict[Index, list[Index]] = {}
    mine = is_mine[case_of]
    for flat_chunk, flat_cell in zip(chunk[mine].tolist(), cell[mine].tolist(), strict=True):
        own.setdefault(_unravel(flat_chunk, chunk_grid), []).append(_unravel(flat_cell, cell_grid))
    moves = receivers[case_of] != groups.nobody
    columns = (chunk, cell, nbytes, receivers[case_of], readers)
    return _Cut(own, chunk_grid, cell_grid, *(column[moves] for column in columns))


def _pieces(need: Need) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The flat chunk index, flat cell index and size of every piece, in order of chunk."""
    chunk, cell, nbytes = np.zeros(1, np.int64), np.zeros(1, np.int64), np.full(1, need.itemsize)
    axes = zip(need.shape, need.chunk_shape, need.wanted.cell_shape(need.shape), strict=True)
    for size, chunk_width, cell_width in axes:
        starts = np.union1d(np.arange(0, size, chunk_width), np.arange(0, size, cell_width))
        chunk = np.add.outer(chunk * -(-size // chunk_width), starts // chunk_width).ravel()
        cell = np.add.outer(cell * (size // cell_width), starts // cell_width).ravel()
        nbytes = np.multiply.outer(nbytes, np.diff(starts, append=size)).ravel()
    order = np.argsort(chunk, kind="stable")
    return chunk[order], cell[order], nbytes[order]


def _choose_readers(
    readers: np.ndarray, receivers: np.ndarray, nbytes: np.ndarray, groups: list[Group]
) -> tuple[np.ndarray, np.ndarray]:
    """For each chunk, its reader and how far through the restore (0 to 1) it is read.

    Chunks with the same possible readers and receivers form a kind. Within a kind they are dealt out, in
    order of size, to the receivers that may read. If there are none, the kinds divide the readers among them.
    """
    keys, kind = _distinct(readers * len(groups) + receivers)
    pairs = [divmod(key, len(groups)) for key in keys.tolist()]
    allowed = {may_read: set(groups[may_read]) for may_read, _ in pairs}
    candidates = [
        [member for member in groups[group] if member in allowed[may_read]] for may_read, group in pairs
    ]
    unserved: dict[int, list[int]] = {}
    for number, (may_read, _) in enumerate(pairs):
        if not candidates[number]:
            unserved.setdefault(may_read, []).append(number)
    for may_read, kinds in unserved.items():
        for turn, number in enumerate(kinds):
            candidates[number] = list(groups[may_read][turn % len(groups[may_read]) :: len(kinds)])

    order = np.lexsort((-nbytes, kind))
    kind, nbytes = kind[order], nbytes[order]
    first = np.searchsorted(kind, np.arange(len(keys)))
    rank = np.arange(len(kind)) - first[kind]
    before = np.cumsum(nbytes) - nbytes
    counts = np.array([len(choice) for choice in candidates])
    reader, fraction = np.empty(len(kind), np.int64), np.empty(len(kind))
    reader[order] = np.concatenate(candidates)[
        (np.cumsum(counts) - counts)[kind] + (rank + kind) % counts[kind]
    ]
    # Each kind is spread over the whole restore. The stagger keeps kinds of a few chunks out of
    # each other's way.
    stagger = kind / len(keys) * nbytes
    fraction[order] = (before - before[first][kind] + stagger) / np.add.reduceat(nbytes, first)[kind]
    return reader, fraction


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and each key's place among them. Dense keys need no sorting."""
    if len(keys) and keys.max() < 8 * len(keys):
        present = np.bincount(keys) > 0
        return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    return np.unique(keys, return_inverse=True)


@functools.lru_cache(maxsize=65536)
def _unravel(flat: int, grid: Shape) -> Index:
    index = []
    for count in reversed(grid):
        flat, at = divmod(flat, count)
        index.append(at)
    return tuple(reversed(index))
