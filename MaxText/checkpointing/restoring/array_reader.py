"""Carrying out a restore plan: read, check, exchange, assemble."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ...runtime.concurrency import threads
from ...runtime.concurrency.bounded_io import BoundedIO
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import DamageError, StorageError, UsageError
from ...runtime.job.agreement import Channel
from ...runtime.job.mesh import process_slices
from ..arrays.tiling import Box, Index, Tiling, cut, overlaps, whole
from ..arrays.tree import Leaf, permuted
from ..format.checkpoint import Checkpoint, ChunkId
from ..options import Options
from .assembly import Assembly
from .buffers import fault_in
from .exchange import Exchange, has_collectives
from .plan import Need, Piece, Plan, Round, plan_restore, round_size

_MANY_CHUNKS = 32


def check_mode(options: Options, channel: Channel) -> None:
    if options.checkpoint_restore_mode != "direct" and channel.process_count > 1 and not has_collectives():
        raise UsageError(
            f"checkpoint_restore_mode={options.checkpoint_restore_mode} needs collectives, and XLA's CPU "
            "collectives are off. Use direct, or set jax_cpu_collectives_implementation to gloo."
        )


class _Chunks(NamedTuple):
    """Those of one array. A plan sees them as they are after any transposition."""

    stored: Leaf
    planned: Leaf
    holders: Tiling | None
    stored_axes: list[int] | None = None
    """Undoes the transposition."""

    @classmethod
    def of(cls, source: Checkpoint, assembly: Assembly) -> "_Chunks":
        if not (axes := assembly.axes):
            leaf = source.chunked_for(assembly.stored, assembly.tiling)
            return cls(leaf, leaf, source.holders(leaf))
        back = np.argsort(axes).tolist()
        leaf = source.chunked_for(assembly.stored.transposed(back), assembly.tiling.transposed(back))
        holders = source.holders(leaf)
        return cls(leaf, leaf.transposed(axes), holders and holders.transposed(axes), back)

    def stored_id(self, index: Index) -> ChunkId:
        return self.stored, permuted(index, self.stored_axes) if self.stored_axes else index


class ArrayReader:
    """Fills `assemblies` from a checkpoint. Planning is local; `run` needs all processes."""

    def __init__(
        self, channel: Channel, source: Checkpoint, assemblies: Sequence[Assembly], options: Options
    ) -> None:
        self._channel, self._source, self._assemblies = channel, source, assemblies
        self._chunks = [_Chunks.of(source, assembly) for assembly in assemblies]
        self._progress = Progress()
        # A read from a bucket is held twice, by TensorStore and by us, and two streams of them may run.
        thread_count = source.location.capabilities.read_streams
        memory = min(options.memory_cap // 8, thread_count * 16 * 2**20)
        self._reads = BoundedIO(
            "reading chunks", memory, thread_count, options.checkpoint_timeout_seconds, self._progress
        )
        self._plan = self._make_plan(options)
        if self._plan.rounds and not has_collectives():
            raise StorageError(
                "Its pieces would have to travel between hosts, and XLA's CPU collectives are off."
            )

    def _make_plan(self, options: Options) -> Plan:
        mode, members = options.checkpoint_restore_mode, self._channel.members
        readers = members
        if mode == "single_slice" and len(members) > 1:
            readers = tuple(process_slices(options.num_slices)[0])
        needs, read_once = [], mode != "direct"
        for assembly, (_, leaf, holders, _) in zip(self._assemblies, self._chunks, strict=True):
            read_once &= holders is None  # a host's own disk is nearer than any other host
            holders = holders or whole(readers, len(leaf.shape))
            needs.append(
                Need(leaf.shape, leaf.numpy_dtype.itemsize, leaf.chunk_shape, assembly.tiling, holders)
            )
        return plan_restore(needs, self._channel.process, read_once, round_size(needs, options.memory_cap))

    def run(self, phase: str) -> None:
        plan, progress = self._plan, self._progress
        progress.total_bytes = sum(
            len(own) * x.stored.chunk_bytes for own, x in zip(plan.own, self._chunks, strict=True) if own
        )
        progress.total_bytes += sum(
            self._chunk_bytes(key) for round_ in plan.rounds for key in self._to_read(round_)
        )
        own = threads.start("reading chunks", self._read_own)
        exchange = Exchange(plan.routes) if plan.rounds else None
        reads: dict[int, Future[dict[int, np.ndarray]]] = {}

        exchanged = threading.Semaphore(0)

        def advance(number: int, progress: Progress) -> None:
            """Reads round `number` while the one before it is exchanged."""
            if number < len(plan.rounds):
                reads[number] = threads.start("reading a round", self._read_round, plan.rounds[number])
            if exchange and number > 0:
                held = reads.pop(number - 1).result()
                exchange.run(plan.rounds[number - 1].route_bytes, held, progress.touch)
                exchanged.release()
                self._paste_round(plan.rounds[number - 1], held)
            if own.done() or number == len(plan.rounds):
                own.result()
            if number in reads:
                reads[number].result()

        # The vote between rounds means that nobody enters a collective before all have their bytes.
        for number in range(len(plan.rounds) + 1):
            try:
                self._channel.run(phase, functools.partial(advance, number), progress=progress)
            except (DamageError, StorageError):
                # An older step may be tried next, and its collectives must not meet what is left of these.
                for _ in range(number):
                    exchanged.acquire(timeout=self._channel.timeout)
                raise

    def _chunk_bytes(self, key: tuple[int, Index]) -> int:
        return self._chunks[key[0]].stored.chunk_bytes

    def _read(self, keys: list[tuple[int, Index]], places: Mapping[int, np.ndarray] = {}) -> list[np.ndarray]:
        found = self._source.read_chunks([self._chunks[need].stored_id(at) for need, at in keys], places)
        orders = (self._assemblies[need].axes for need, _ in keys)
        return [data.transpose(axes) if axes else data for data, axes in zip(found, orders, strict=True)]

    def _places(self, keys: list[tuple[int, Index]]) -> Iterator[tuple[int, np.ndarray]]:
        """For the chunks that go, whole and in one piece, into one cell."""
        for number, (need, chunk) in enumerate(keys):
            assembly, cell = self._assemblies[need], self._plan.own[need][chunk][0]
            place = assembly.place(cell, self._boxes(need, chunk)[cell][1])
            if place is not None and place.nbytes == self._chunk_bytes((need, chunk)):
                fault_in(place)
                yield number, place

    def _boxes(self, need: int, chunk: Index) -> dict[Index, tuple[Box, Box]]:
        leaf = self._chunks[need].planned
        return overlaps(leaf.shape, leaf.chunk_shape, chunk, self._assemblies[need].cell_shape)

    def _read_own(self) -> None:
        one_at_a_time = threading.Lock()

        def read(keys: list[tuple[int, Index]]) -> None:
            # Small chunks are best read together. They cost Python's time alone, and threads that pass the
            # GIL to and fro only add to it.
            small = len(keys) > _MANY_CHUNKS
            found = self._read(keys, {} if small else dict(self._places(keys)))
            with one_at_a_time if small else contextlib.nullcontext():
                for (need, chunk), data in zip(keys, found, strict=True):
                    boxes = self._boxes(need, chunk)
                    cells = self._plan.own[need][chunk]
                    self._assemblies[need].paste(
                        [(cell, boxes[cell][1], cut(data, boxes[cell][0])) for cell in cells]
                    )

        keys = ((need, chunk) for need, own in enumerate(self._plan.own) for chunk in own)
        self._reads.run(((self._chunk_bytes(key), key) for key in keys), read)

    def _to_read(self, round_: Round) -> dict[tuple[int, Index], list[tuple[int, int, Piece]]]:
        """This process's chunks of a round, each with its pieces and their (route, offset)."""
        found: dict[tuple[int, Index], list[tuple[int, int, Piece]]] = {}
        for route, pieces in round_.pieces.items():
            if self._plan.routes[route].reader == self._channel.process:
                offset = 0
                for piece in pieces:
                    found.setdefault((piece.need, piece.chunk), []).append((route, offset, piece))
                    offset += piece.nbytes
        return found

    def _read_round(self, round_: Round) -> dict[int, np.ndarray]:
        wanted = self._to_read(round_)
        routes = {route for pieces in wanted.values() for route, _, _ in pieces}
        held = {route: np.empty(round_.route_bytes[route], np.uint8) for route in routes}

        def read(keys: list[tuple[int, Index]]) -> None:
            for key, data in zip(keys, self._read(keys), strict=True):
                for route, offset, piece in wanted[key]:
                    part = cut(data, self._boxes(*key)[piece.cell][0])
                    slot = held[route][offset : offset + piece.nbytes]
                    slot.view(part.dtype).reshape(part.shape)[...] = part

        self._reads.run(((self._chunk_bytes(key), key) for key in sorted(wanted)), read)
        return held

    def _paste_round(self, round_: Round, held: dict[int, np.ndarray]) -> None:
        for route, pieces in round_.pieces.items():
            if self._channel.process not in self._plan.routes[route].receivers:
                continue
            offset = 0
            for piece in pieces:
                assembly = self._assemblies[piece.need]
                _, box = self._boxes(piece.need, piece.chunk)[piece.cell]
                data = held[route][offset : offset + piece.nbytes].view(assembly.stored.numpy_dtype)
                assembly.paste([(piece.cell, box, data.reshape([span.stop - span.start for span in box]))])
                offset += piece.nbytes
