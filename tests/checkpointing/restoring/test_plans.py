"""The pure planners, on random topologies."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from MaxText.checkpointing.arrays.tiling import Tiling, cut, indices, overlaps, whole
from MaxText.checkpointing.arrays.tree import Kind, Leaf, grid_of
from MaxText.checkpointing.restoring.plan import Need, plan_restore
from MaxText.checkpointing.saving import plan as save_plan

PROCESSES = 6
groups = st.sets(st.integers(0, PROCESSES - 1), min_size=1)


@st.composite
def tiled_arrays(draw):
    grid = tuple(draw(st.lists(st.integers(1, 3), max_size=3)))
    shape = tuple(count * draw(st.integers(0, 7)) for count in grid)
    choices = draw(st.lists(groups, min_size=1, max_size=3))
    return shape, Tiling.of(grid, {cell: draw(st.sampled_from(choices)) for cell in indices(grid)})


@given(st.lists(tiled_arrays(), min_size=1, max_size=4), st.sampled_from([16, 100, 10_000]))
def test_each_chunk_is_written_once_by_a_process_that_holds_all_of_it(arrays, limit):
    leaves = [
        (
            Leaf(
                ("a",), Kind.ARRAY, shape, "int32", chunk_shape=save_plan.chunk_shape(shape, 4, tiling, limit)
            ),
            tiling,
        )
        for shape, tiling in arrays
    ]
    plans = [save_plan.chunks_to_write(leaves, process) for process in range(PROCESSES)]
    for number, (leaf, tiling) in enumerate(leaves):
        assert leaf.chunk_bytes <= limit
        written = [(chunk, process) for process, plan in enumerate(plans) for chunk in plan[number]]
        assert sorted(chunk for chunk, _ in written) == list(indices(leaf.chunk_grid))
        for chunk, process in written:
            for cell in overlaps(leaf.shape, leaf.chunk_shape, chunk, tiling.cell_shape(leaf.shape)):
                assert process in tiling.groups[tiling.holders[cell]]


def test_small_shards_of_one_host_share_a_chunk_and_large_ones_are_cut():
    two_hosts = Tiling.of((8, 1), {(row, 0): {row // 4} for row in range(8)})
    assert save_plan.chunk_shape((64, 64), 4, two_hosts, 2**22) == (32, 64)
    assert save_plan.chunk_shape((32768, 1024), 4, two_hosts, 2**22) == (1024, 1024)
    prime = 50021  # which must not be cut into crumbs
    assert save_plan.chunk_shape((8 * prime, 1024), 4, two_hosts, 2**22) == (prime, 16)
    assert save_plan.chunk_shape((10_000_019,), 4, whole((0,), 1), 2**22) == (1_000_002,)


def test_replicas_share_the_writing_evenly():
    tiling = whole((0, 1, 2, 3), 1)
    leaves = [
        (Leaf(("a",), Kind.ARRAY, (size,), "uint8", chunk_shape=(size,)), tiling) for size in [9, 1] * 40
    ]
    plans = [save_plan.chunks_to_write(leaves, process) for process in range(4)]
    loads = [sum(leaf.nbytes for (leaf, _), mine in zip(leaves, plan, strict=True) if mine) for plan in plans]
    assert max(loads) - min(loads) <= 9
    in_slice = [
        sum(map(len, save_plan.chunks_to_write(leaves, process, writers=(0, 1)))) for process in (0, 1)
    ]
    assert sum(in_slice) == 80


@st.composite
def needs(draw):
    shape, wanted = draw(tiled_arrays())
    chunk_shape = tuple(draw(st.integers(2, 9)) for _ in shape)
    grid, choices = grid_of(shape, chunk_shape), draw(st.lists(groups, min_size=1, max_size=3))
    if 0 in shape or draw(st.booleans()):
        return Need(shape, 4, chunk_shape, wanted, whole(tuple(sorted(choices[0])), len(shape)))
    holders = {chunk: choices[sum(chunk) % len(choices)] for chunk in indices(grid)}
    return Need(shape, 4, chunk_shape, wanted, Tiling.of(grid, holders))


def simulate(all_needs, count, read_once, round_bytes):
    """Carries the plans out on paper: who read each chunk, who got each piece, and the bytes received."""
    plans = [plan_restore(all_needs, process, read_once, round_bytes) for process in range(count)]
    reads, got, received = collections.defaultdict(list), collections.Counter(), collections.Counter()
    for process, plan in enumerate(plans):
        assert (plan.routes, [r.route_bytes for r in plan.rounds]) == (
            plans[0].routes,
            [r.route_bytes for r in plans[0].rounds],
        )
        for need, own in enumerate(plan.own):
            for chunk, cells in own.items():
                reads[need, chunk].append(process)
                got.update((process, need, chunk, cell) for cell in cells)
    for rounds in zip(*(plan.rounds for plan in plans), strict=True):
        sizes = rounds[0].route_bytes
        held = [
            {r: round_.pieces[r] for r in sizes if plans[0].routes[r].reader == p}
            for p, round_ in enumerate(rounds)
        ]
        for process, routes in enumerate(held):
            for key in {(piece.need, piece.chunk) for pieces in routes.values() for piece in pieces}:
                reads[key].append(process)
        for route, nbytes in sizes.items():
            reader, receivers = plans[0].routes[route]
            for receiver in receivers:
                held[receiver][route] = held[reader][route]
                received[receiver] += nbytes
        for process, routes in enumerate(held):
            for route, pieces in routes.items():
                assert pieces == rounds[process].pieces[route]
                if process in plans[0].routes[route].receivers:
                    got.update((process, *piece[:3]) for piece in pieces)
    return reads, got, received


@given(st.lists(needs(), min_size=1, max_size=3), st.booleans(), st.sampled_from([200, 10**6]))
def test_every_process_gets_each_piece_once_from_someone_who_may_read_it(all_needs, read_once, round_bytes):
    reads, got, received = simulate(all_needs, PROCESSES, read_once, round_bytes)
    expected, needed = collections.Counter(), collections.Counter()
    for number, need in enumerate(all_needs):
        for chunk in indices(grid_of(need.shape, need.chunk_shape)):
            allowed = need.readers.groups[need.readers.holders[chunk] if need.readers.holders.size > 1 else 0]
            assert set(reads[number, chunk]) <= set(allowed)
            assert len(reads[number, chunk]) == 1 or not read_once
            for cell, (box, _) in overlaps(
                need.shape, need.chunk_shape, chunk, need.wanted.cell_shape(need.shape)
            ).items():
                for process in need.wanted.groups[need.wanted.holders[cell]]:
                    expected[process, number, chunk, cell] += 1
                    needed[process] += cut(np.empty(need.chunk_shape, np.int32), box).nbytes
    assert got == expected
    assert all(received[process] <= needed[process] for process in received)


@pytest.mark.parametrize("readers", [16, 512], ids=["single_slice", "striped"])
def test_on_512_hosts_every_byte_is_read_once_in_bounded_rounds(readers):
    hosts, round_bytes = 512, 128 * 2**20
    sharded = Tiling.of((128, 1), {(cell, 0): set(range(cell // 8, hosts, 16)) for cell in range(128)})
    may_read = tuple(range(readers))
    matrices = [Need((4096, 11008), 4, (32, 11008), sharded, whole(may_read, 2))] * 100
    norms = [Need((4096,), 4, (4096,), whole(tuple(range(hosts)), 1), whole(may_read, 1))] * 65
    plan = plan_restore(matrices + norms, 37, read_once=True, round_bytes=round_bytes)
    assert (
        sum(sum(round_.route_bytes.values()) for round_ in plan.rounds)
        == 100 * 4096 * 11008 * 4 + 65 * 4096 * 4
    )
    for round_ in plan.rounds:
        assert sum(piece.nbytes for pieces in round_.pieces.values() for piece in pieces) <= 1.1 * round_bytes
