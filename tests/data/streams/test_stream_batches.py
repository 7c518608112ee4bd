"""A pipeline of the user's own, run as logical streams."""

import itertools
import pathlib

import grain
import numpy as np
import pytest

from MaxText import checkpointing, data
from MaxText.data import StreamBatches
from MaxText.runtime.errors import MismatchError, UsageError
from tests.data import own_pipeline, samples
from tests.data.own_pipeline import IN_THIS_THREAD
from tests.support.processes import run_job


def counting(index, count):
    return grain.MapDataset.range(10**6)[index::count].to_iter_dataset(IN_THIS_THREAD)


def take(batches, count):
    return [np.asarray(batch).tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.slow
def test_three_then_two_then_one_process_read_what_the_plain_pipelines_give(tmp_path):
    streams = [own_pipeline.make_stream(index, own_pipeline.BATCH) for index in range(own_pipeline.BATCH)]
    expected = [f"batch {[row['tokens'].tolist() for row in rows]}" for rows in zip(*streams, strict=False)]
    script = pathlib.Path(own_pipeline.__file__)
    first = run_job([script, tmp_path, 4], processes=3)
    second = run_job([script, tmp_path, 1000], processes=2)  # one of its hosts runs out first
    seen = samples.lines_of_every_process(first) + samples.lines_of_every_process(second)
    assert seen == expected
    assert len(expected) > 8

    batches = StreamBatches(own_pipeline.make_stream, samples.sharding(), own_pipeline.BATCH, finite=True)
    checkpointing.load(tmp_path / "4", {"taken": 0}, data_iterator=batches)
    assert [f"batch {batch['tokens'].tolist()}" for batch in batches] == expected[4:]


def test_rows_become_global_arrays_of_any_rank():
    sharding = samples.sharding((2, 2), ("rows", "other"))

    def make_stream(index, count):
        return grain.MapDataset.range(99)[index::count].map(lambda n: {"ids": [n, -n], "label": n})

    with StreamBatches(make_stream, sharding, 4, streams=2) as batches:
        batch = next(batches)
    assert batch["ids"].tolist() == [[0, 0], [2, -2], [1, -1], [3, -3]]
    assert batch["label"].tolist() == [0, 2, 1, 3]
    assert (batch["ids"].sharding, batch["label"].sharding) == (sharding, samples.sharding((2, 2)))


def test_no_row_is_lost_or_repeated_as_the_batch_changes(tmp_path):
    seen = []
    for step, (size, count) in enumerate([(4, 0), (2, 3), (8, 1), (1, 2), (4, 1)]):
        batches = StreamBatches(counting, samples.sharding(), size)
        with batches, checkpointing.CheckpointManager(tmp_path) as manager:
            manager.restore({"step": 0}, batches)
            seen += itertools.chain(*take(batches, count))
            manager.save(step, {"step": step}, batches, force=True)
    assert sorted(seen) == list(range(20))
    states = checkpointing.open_checkpoint(tmp_path).data_states()
    assert data.describe_position(states) == ["4 streams of StreamBatches, at a global batch of 4"]


def test_an_iterator_that_changes_its_state_in_place_is_saved_as_of_the_last_batch():
    class Counter:
        def __init__(self, index, count):
            self.state = {"at": np.array([index, 0])}

        def __iter__(self):
            return self

        def __next__(self):
            self.state["at"] += 10
            return int(self.state["at"][0])

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    with StreamBatches(Counter, samples.sharding(), 2) as batches:
        next(batches)
        state, expected = batches.get_state(), take(batches, 2)
        for _ in range(2):
            batches.set_states([state, state])
            assert take(batches, 2) == expected == [[20, 21], [30, 31]]
        with pytest.raises(MismatchError, match="disagree"):
            batches.set_states([state, batches.get_state()])


def test_a_finite_pipeline_stays_before_the_batch_that_it_cannot_fill():
    def seven(index, count):
        return grain.MapDataset.range(7)[index::count]

    with StreamBatches(seven, samples.sharding(), 4, finite=True) as batches:
        assert take(batches, 9) + take(batches, 9) == [[0, 1, 2, 3]]
    with StreamBatches(seven, samples.sharding(), 1, finite=True) as rest:
        rest.set_state(batches.get_state())
        assert take(rest, 9) == [[4], [5], [6]]
    with pytest.raises(UsageError, match=r"stream 3 has ended.*finite=True"):
        take(StreamBatches(seven, samples.sharding(), 4), 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"streams": 8}, "streams was 4, is now 8"),
        ({"global_batch": 6}, "4 data streams can fill a batch of 1, 2, 4 or any multiple of 4"),
        ({"settings": {"files": ("b",)}}, r'files was \["a"\], is now \["b"\]'),
    ],
)
def test_a_position_that_does_not_fit_is_refused(arguments, message):
    usual = {"global_batch": 4, "settings": {"files": ("a",)}}
    state = StreamBatches(counting, samples.sharding(), **usual).get_state()
    StreamBatches(counting, samples.sharding(), **usual).set_state(state)
    with pytest.raises(MismatchError, match=message):
        StreamBatches(counting, samples.sharding(), **usual | arguments).set_state(state)


def test_the_position_of_a_plain_iterator_is_refused():
    with pytest.raises(MismatchError, match="no data position that StreamBatches wrote"):
        StreamBatches(counting, samples.sharding(), 4).set_state(iter(counting(0, 1)).get_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_stream": lambda index, count: [1, 2]}, "list_iterator, which has no position"),
        ({"make_stream": lambda index, count: counting(index, count).map(np.zeros)}, "so pad them"),
        ({"global_batch": 3}, "3 rows cannot be sharded so"),
        ({"streams": 0}, "must be integers above 0"),
        ({"settings": {"source": object()}}, "must be a dict of JSON"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    usual = {"make_stream": counting, "sharding": samples.sharding((2, 1)), "global_batch": 4}
    with pytest.raises(UsageError, match=message):
        next(StreamBatches(**usual | arguments))
