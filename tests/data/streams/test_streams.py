"""The promise of the streams, over random datasets, clusters and stop points. No device takes part."""

import collections
import dataclasses
import functools
import json

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from MaxText.data import position
from MaxText.data.rows import Rows
from MaxText.data.streaming.schedule import Schedule
from MaxText.data.streams import Recipe, shuffled
from MaxText.runtime.errors import MismatchError


@pytest.fixture(scope="module", autouse=True)
def remembered_shuffle():
    """Grain takes milliseconds for each index of a tiny dataset."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grain.experimental, "index_shuffle", functools.cache(grain.experimental.index_shuffle))
        yield


class Documents:
    """A source in which no two tokens are equal, and which notes what is read."""

    is_slow, checksum = False, ""

    def __init__(self, number, lengths):
        self.name = self.digest = f"source {number}"
        self.documents = [
            10**8 * (number + 1) + 1000 * i + np.arange(length, dtype=np.int32)
            for i, length in enumerate(lengths)
        ]
        self.reads = []

    def __len__(self):
        return len(self.documents)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.documents[index]

    def close(self):
        pass


def make_recipe(*lengths, weights=None, length=8, packing=True, seed=0, epochs=None):
    sources = tuple(Documents(number, each) for number, each in enumerate(lengths))
    return Recipe(sources, weights or (1.0,) * len(sources), length, packing, seed, epochs)


def every_target(recipe):
    return [int(token) for source in recipe.sources for tokens in source.documents for token in tokens[1:]]


def run(recipe, hosts, steps, states=None, streams=None):
    """One launch, in which each host needs the listed rows. Returns the batches and saved states."""
    size = 1 + max(map(max, hosts))
    fingerprint = position.Fingerprint.of(recipe, {})
    batches, saved = np.full((steps, size, 4, recipe.length), -1), []
    for rows in hosts:
        if states is None:
            start = position.beginning(recipe, Schedule(streams or size, size), rows)
        else:
            start, _ = position.continued(
                *position.decode(states), fingerprint, rows, size, None, recipe.epochs
            )
        iterator = Rows(recipe, start, rows)
        for batch in batches:
            mine = next(iterator)
            assert ((batch[rows] == mine) | (batch[rows] == -1)).all(), "hosts that share a row disagree"
            batch[rows] = mine
        saved.append(json.loads(json.dumps(position.encode(fingerprint, iterator.get_state()))))
    return batches, saved


def one_host(size):
    return [list(range(size))]


def trained(batches):
    return batches[:, :, 1][batches[:, :, 3] != 0].tolist()


def run_to_the_end(recipe, size, states):
    tokens = []
    while True:
        batches, states = run(recipe, one_host(size), 12, states)
        if not trained(batches):
            return tokens
        tokens += trained(batches)


@st.composite
def recipes(draw, epochs):
    # 0 is a document that was filtered out, and 40 spans several rows.
    lengths = st.lists(st.sampled_from([0, 2, 3, 5, 9, 40]), min_size=1, max_size=14).filter(any)
    sources = draw(st.lists(lengths, min_size=1, max_size=3))
    return make_recipe(
        *sources,
        weights=tuple(draw(st.sampled_from([0.2, 1.0, 3.0])) for _ in sources),
        length=draw(st.sampled_from([1, 4, 8])),
        packing=draw(st.booleans()),
        seed=draw(st.sampled_from([None, 0])),
        epochs=draw(epochs),
    )


@st.composite
def clusters(draw, size):
    """The rows that each host needs: any rows at all, and the same row on any number of hosts."""
    owners = [draw(st.sets(st.integers(0, 3), min_size=1, max_size=2)) for _ in range(size)]
    return [rows for host in range(4) if (rows := [row for row in range(size) if host in owners[row]])]


def sizes(streams):
    return st.sampled_from([n for n in range(1, 25) if Schedule(streams, n).is_even and n <= 3 * streams])


STREAMS = st.sampled_from([1, 2, 4, 6, 12])
LAUNCHES = st.lists(st.integers(0, 9), min_size=2, max_size=4)


@given(recipes(st.none() | st.integers(1, 3)), STREAMS, LAUNCHES, st.data())
def test_batches_are_identical_whatever_the_clusters_and_stops(recipe, streams, launches, data):
    size = data.draw(sizes(streams))
    expected, _ = run(recipe, one_host(size), sum(launches), streams=streams)
    seen, states = [], None
    for steps in launches:
        batches, states = run(recipe, data.draw(clusters(size)), steps, states, streams)
        seen.append(batches)
    np.testing.assert_array_equal(np.concatenate(seen), expected)


@given(recipes(st.integers(1, 3)), STREAMS, LAUNCHES, st.data())
def test_no_token_is_lost_or_repeated_as_batch_weights_and_epochs_change(recipe, streams, launches, data):
    tokens, states = [], None
    for steps in launches:
        weights = tuple(data.draw(st.sampled_from([0.5, 2.0])) for _ in recipe.sources)
        recipe = dataclasses.replace(
            recipe, weights=weights, epochs=recipe.epochs + data.draw(st.integers(0, 1))
        )
        batches, states = run(recipe, data.draw(sizes(streams).flatmap(clusters)), steps, states, streams)
        tokens += trained(batches)
    tokens += run_to_the_end(recipe, streams, states)
    assert sorted(tokens) == sorted(recipe.epochs * every_target(recipe))


@given(recipes(st.none()), STREAMS, st.integers(0, 12), st.integers(1, 3))
def test_an_end_can_be_set_later_if_and_only_if_it_can_be_kept(recipe, streams, steps, epochs):
    batches, states = run(recipe, one_host(streams), steps)
    finite = dataclasses.replace(recipe, epochs=epochs)
    try:
        rest = run_to_the_end(finite, streams, states)
    except MismatchError:
        _, within = run(finite, one_host(streams), steps)
        assert within != states
    else:
        assert sorted(trained(batches) + rest) == sorted(epochs * every_target(recipe))


@given(recipes(st.none()))
def test_each_target_follows_its_input_and_positions_count_within_a_segment(recipe):
    batches, _ = run(recipe, one_host(2), 10)
    for inputs, targets, positions, segments in batches.reshape(-1, 4, recipe.length):
        assert (targets == inputs + 1)[segments != 0].all()
        assert segments.all() or not recipe.packing
        for segment in range(1, segments.max() + 1):
            piece = inputs[segments == segment]
            assert (
                positions[segments == segment].tolist() == (piece - piece[0]).tolist() == [*range(len(piece))]
            )


def test_a_run_resumes_at_every_step_across_many_epochs():
    recipe = make_recipe([5, 5, 0, 5, 21, 5], length=4)
    expected, _ = run(recipe, one_host(2), 60)
    states = None
    for step in range(60):
        batches, states = run(recipe, [[0], [1]] if step % 2 else one_host(2), 1, states)
        np.testing.assert_array_equal(batches[0], expected[step])
    assert min(collections.Counter(trained(expected)).values()) >= 10


@pytest.mark.parametrize("size", [2, 8, 16])
def test_each_document_is_read_by_one_host_only(size):
    recipe = make_recipe([9] * 400, epochs=1)
    run(recipe, [list(range(size // 2)), list(range(size // 2, size))], 400 // size, streams=8)
    assert sorted(recipe.sources[0].reads) == list(range(400))


def test_resuming_far_into_a_run_reads_only_the_documents_it_needs():
    recipe = make_recipe([9] * 1000)
    _, (state,) = run(recipe, one_host(4), 0)
    state["bookmarks"] = {str(stream): [10**9, 0, 0, 10**12 + stream] for stream in range(4)}
    run(recipe, one_host(4), 1, [state])
    assert len(recipe.sources[0].reads) == 4


def test_documents_are_mixed_in_proportion_to_the_weights():
    recipe = make_recipe([2] * 50, [2] * 50, [2] * 50, weights=(0.7, 0.3, 0.0), seed=None)
    batches, _ = run(recipe, one_host(5), 25)
    counts = collections.Counter(token // 10**8 for token in trained(batches))
    assert counts == pytest.approx({1: 700, 2: 300}, abs=5)


def test_each_epoch_has_its_own_order():
    recipe = make_recipe([2] * 500, length=500)
    first, second = map(trained, np.split(run(recipe, one_host(1), 2)[0], 2))
    assert sorted(first) == sorted(second) == every_target(recipe)
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 10


@pytest.mark.parametrize("count", [1, 2, 3, 257, 2**16 + 1])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, 1) for index in range(count)) == list(range(count))
