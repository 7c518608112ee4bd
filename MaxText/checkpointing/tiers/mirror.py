"""Further copies of a local step's chunks, on hosts that are unlikely to fail with the one that has them.

During the pause, on all processes:

1. Each works out which chunks its senders are about to write, by the plan that they use themselves.
2. A vote gives everyone the sizes of all batches of such chunks.
3. The batches travel through the exchange, one from each process in a round.
4. Each adds what it has received to its snapshot. The copies are written, checked and found like the rest.
"""

import socket
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ...runtime.concurrency.progress import Progress
from ...runtime.errors import UsageError
from ...runtime.job.agreement import Channel
from ..arrays.tiling import Group, Index, Tiling
from ..arrays.tree import Leaf
from ..restoring import exchange
from ..restoring.plan import Route
from ..saving import plan
from ..saving.source import Share, Source

_MOST_ROUND_BYTES = 2**27

_Batch = list[tuple[int, Index]]
"""Chunks, each with the number of its array."""


def receivers(levels: Sequence[Sequence[Hashable]], copies: int) -> list[Group]:
    """For each process, those that keep its further copies. No I/O.

    `levels` say where each process is, from the coarsest (its slice) to the finest (itself). The coarsest
    that has enough places decides, and a process's copies go to its counterparts in the next places.
    """
    for level in levels:
        places: dict[Hashable, list[int]] = {}
        for process, place in enumerate(level):
            places.setdefault(place, []).append(process)
        if len(places) >= copies:
            break
    ring, found = list(places.values()), {}
    for number, members in enumerate(ring):
        following = [ring[(number + further) % len(ring)] for further in range(1, min(copies, len(ring)))]
        for rank, process in enumerate(members):
            found[process] = tuple(others[rank % len(others)] for others in following)
    return [found[process] for process in sorted(found)]


class Mirror:
    """Creating it is a vote."""

    def __init__(
        self, channel: Channel, slices: list[list[int]], folder: str, copies: int, memory: int
    ) -> None:
        if copies > 1 and channel.process_count > 1 and not exchange.has_collectives():
            raise UsageError("local_checkpoint_copies needs collectives. Leave JAX's CPU collectives on.")
        self._me, self._copies, self._round_bytes = (
            channel.process,
            copies,
            min(_MOST_ROUND_BYTES, memory // 8),
        )
        self._slice_of = {process: tuple(members) for members in slices for process in members}
        disks = channel.run("finding the local disks", lambda _: [socket.gethostname(), folder], list)
        levels = [
            [self._slice_of[process][0] for process in channel.members],
            [host for host, _ in disks],
            [tuple(disk) for disk in disks],
            channel.members,
        ]
        self._receivers = receivers(levels, max(2, copies))
        self.senders = [process for process, others in enumerate(self._receivers) if self._me in others]
        """Whose copies this process keeps. An iterator's state has one even where chunks have none."""

    def copies_by_itself(self, tiling: Tiling) -> int:
        """Each slice that holds a cell writes it."""
        return min(len({self._slice_of[process][0] for process in group}) for group in tiling.groups)

    def add_copies(self, channel: Channel, phase: str, snapshot: Source) -> None:
        arrays = snapshot.arrays
        enough = {tiling: self.copies_by_itself(tiling) >= self._copies for tiling in {x for _, x in arrays}}
        if channel.process_count == 1 or all(enough.values()):
            return
        with channel.preparing(phase):
            batches = {
                process: list(self._batches(arrays, enough, process)) for process in (self._me, *self.senders)
            }
            numbers = {id(leaf): number for number, (leaf, _) in enumerate(arrays)}
            chunks = {(numbers[id(x.leaf)], at): x.chunk(at) for x in snapshot.drain() for at in x.chunks}
            mine = [sum(arrays[number][0].chunk_bytes for number, _ in batch) for batch in batches[self._me]]
        sizes = channel.run(phase, lambda _: mine, list)

        def send(progress: Progress) -> None:
            transfer = exchange.Exchange([Route(*route) for route in enumerate(self._receivers)])
            for turn in range(max(map(len, sizes))):
                held = (
                    {self._me: _joined([chunks[x] for x in batches[self._me][turn]])}
                    if turn < len(mine)
                    else {}
                )
                transfer.run(
                    {x: each[turn] for x, each in enumerate(sizes) if turn < len(each)},
                    held,
                    progress.advance,
                )
                for sender in held.keys() - {self._me}:
                    chunks.update(_cut(held[sender], batches[sender][turn], arrays))

        channel.run(phase, send)
        cells: dict[int, dict[Index, np.ndarray]] = {}
        for number, at in sorted(chunks):
            cells.setdefault(number, {})[at] = chunks[number, at]
        snapshot.refill(
            Share(arrays[x][0], arrays[x][0].chunk_shape, list(each), each) for x, each in cells.items()
        )

    def _batches(
        self, arrays: Sequence[tuple[Leaf, Tiling]], enough: dict[Tiling, bool], process: int
    ) -> Iterator[_Batch]:
        batch: _Batch = []
        nbytes = 0
        for number, written in enumerate(plan.chunks_to_write(arrays, process, self._slice_of[process])):
            leaf, tiling = arrays[number]
            for at in () if enough[tiling] else written:
                batch.append((number, at))
                if (nbytes := nbytes + leaf.chunk_bytes) >= self._round_bytes:
                    yield batch
                    batch, nbytes = [], 0
        if batch:
            yield batch


def _joined(chunks: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ascontiguousarray(chunk).reshape(-1).view(np.uint8) for chunk in chunks])


def _cut(
    data: np.ndarray, batch: _Batch, arrays: Sequence[tuple[Leaf, Tiling]]
) -> Iterator[tuple[tuple[int, Index], np.ndarray]]:
    start = 0
    for number, at in batch:
        leaf = arrays[number][0]
        yield (
            (number, at),
            data[start : start + leaf.chunk_bytes].view(leaf.numpy_dtype).reshape(leaf.chunk_shape),
        )
        start += leaf.chunk_bytes
