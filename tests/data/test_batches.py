"""What the trainer sees: arrays, digests, the end of the data, and evaluation."""

import collections
import itertools
import json
import threading

import jax
import numpy as np
import psutil
import pytest

from MaxText import data
from MaxText.runtime.errors import UsageError
from tests.data import samples
from tests.data.samples import BOS, EOS, digests, stored, targets

IN_ORDER = {"enable_data_shuffling": False, "data_streams": 1, "num_epoch": 1}
A, B, C, D, E, F = b"abcdef"


def as_lists(batch):
    return {name: np.asarray(array).tolist() for name, array in batch.arrays.items()}


def test_documents_are_packed_and_split_with_their_borders_marked(open_batches, tmp_path):
    file = samples.write_text(tmp_path / "a.txt", ["ab", "cdef"])
    (batch,) = open_batches(file, global_batch_size=2, max_target_length=5, **IN_ORDER)
    assert as_lists(batch) == {
        "inputs": [[BOS, A, B, BOS, C], [D, E, F, 0, 0]],
        "targets": [[A, B, EOS, C, D], [E, F, EOS, 0, 0]],
        "inputs_position": [[0, 1, 2, 0, 1], [0, 1, 2, 0, 0]],
        "inputs_segmentation": [[1, 1, 1, 2, 2], [1, 1, 1, 0, 0]],
        "targets_segmentation": [[1, 1, 1, 2, 2], [1, 1, 1, 0, 0]],
    }
    assert batch.tokens == 8
    assert {array.dtype for array in batch.arrays.values()} == {np.dtype("int32")}


def test_without_packing_a_row_holds_one_document(open_batches, tmp_path):
    file = samples.write_text(tmp_path / "a.txt", ["ab", "cdef"])
    (batch,) = open_batches(file, max_target_length=4, packing=False, **IN_ORDER)
    assert as_lists(batch)["targets"] == [[A, B, EOS, 0], [C, D, E, F], [EOS, 0, 0, 0], [0, 0, 0, 0]]


def test_empty_and_short_documents_are_left_out(open_batches, tmp_path):
    file = samples.write_jsonl(tmp_path / "a.jsonl", ["", "ab", None, "abc", "a"])
    assert samples.one_pass(open_batches, file) == samples.as_bytes(["ab", "abc", "a"])
    assert samples.one_pass(open_batches, file, min_document_tokens=3) == samples.as_bytes(["abc"])
    with pytest.raises(UsageError, match=r"nothing to train on.* 5 records.*min_document_tokens=4"):
        open_batches(file, min_document_tokens=4)


def test_batches_and_digests_are_the_same_on_any_mesh(open_batches, corpus):
    explicit = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    shardings = [
        samples.sharding((4, 2)),
        samples.sharding((2, 4), ("rows", "other")),
        samples.sharding((2, 1), ()),
        jax.NamedSharding(explicit, jax.P("rows")),
    ]
    expected = next(open_batches(corpus))
    for sharding in shardings:
        batch = next(open_batches(corpus, sharding))
        assert batch.arrays["inputs"].sharding == sharding
        assert (as_lists(batch), batch.digest, batch.tokens) == (as_lists(expected), expected.digest, 64)


def test_the_digest_sees_a_changed_token_and_swapped_rows(open_batches, tmp_path):
    variants = [["ab", "cd"], ["cd", "ab"], ["ab", "ce"], ["ba", "cd"]]
    files = [samples.write_text(tmp_path / f"{i}.txt", texts) for i, texts in enumerate(variants)]
    assert len({next(open_batches(file, packing=False, **IN_ORDER)).digest for file in files}) == 4


def test_the_seed_chooses_the_order_unless_shuffling_is_off(open_batches, corpus):
    def first(seed, shuffle):
        return next(open_batches(corpus, data_shuffle_seed=seed, enable_data_shuffling=shuffle)).digest

    assert len({first(0, True), first(1, True), first(0, False)}) == 3
    assert first(0, False) == first(1, False)


@pytest.mark.parametrize("streams", [2, 4, 16])
def test_a_finite_run_trains_on_every_token_num_epoch_times(open_batches, tmp_path, streams):
    documents = [*samples.texts(20), "long" * 60]
    file = samples.write_text(tmp_path / "a.txt", documents)
    batches = list(open_batches(file, num_epoch=2, data_streams=streams))
    assert collections.Counter(targets(batches)) == collections.Counter(2 * samples.as_bytes(documents))
    assert all(batch.tokens for batch in batches)


def test_a_finished_run_stays_finished_until_num_epoch_is_raised(open_batches, tmp_path):
    documents = samples.texts(20)
    file = samples.write_text(tmp_path / "a.txt", documents)
    first = open_batches(file, num_epoch=1, data_streams=8)
    seen = targets(first)
    for epochs, expected in (1, 1), (3, 3):
        later = open_batches(file, num_epoch=epochs)
        later.set_states(stored(first))
        assert sorted(seen + targets(later)) == sorted(expected * samples.as_bytes(documents))


@pytest.mark.parametrize("prefetch", [0, 1, 5])
def test_the_position_is_that_of_the_last_batch_handed_out(open_batches, corpus, prefetch):
    expected = digests(open_batches(corpus, grain_prefetch_batches=0), 6)
    batches = open_batches(corpus, grain_prefetch_batches=prefetch)
    states = [stored(batches)]
    for _ in range(3):
        next(batches)
        states.append(stored(batches))
    for step in 3, 0, 2:
        batches.set_states(states[step])
        assert digests(batches, 3) == expected[step : step + 3]


@pytest.mark.parametrize(("prefetch", "threads"), [(0, 0), (2, 1)])
def test_the_prefetcher_runs_only_between_the_first_batch_and_close(open_batches, corpus, prefetch, threads):
    before = set(threading.enumerate())
    batches = open_batches(corpus, grain_prefetch_batches=prefetch)
    batches.set_states(stored(batches))
    assert not set(threading.enumerate()) - before
    next(batches)
    assert len(set(threading.enumerate()) - before) == threads
    state = batches.get_state()
    batches.close()
    assert not set(threading.enumerate()) - before
    assert batches.get_state() == state


def test_evaluation_is_one_pass_in_order_that_moves_and_leaks_nothing(open_batches, corpus, tmp_path):
    held_out = samples.write_text(tmp_path / "eval.txt", ["a", "b", "c", "d"])
    training = open_batches(corpus, grain_prefetch_batches=0)
    next(training)
    state, files = training.get_state(), psutil.Process().open_files()
    for _ in range(2):
        with open_batches(corpus, make=data.eval_batches, grain_eval_files=held_out, num_epoch=5) as batches:
            assert targets(batches) == samples.as_bytes("abcd")
    assert training.get_state() == state
    assert psutil.Process().open_files() == files


def test_synthetic_data_is_endless_resumable_and_differs_in_evaluation(open_batches):
    flags = {"dataset_type": "synthetic", "vocab_size": 50}
    training, resumed = open_batches(None, **flags), open_batches(None, **flags)
    batches = list(itertools.islice(training, 20))
    assert set(targets(batches)) == set(range(50))
    assert {batch.tokens for batch in batches} == {64}
    resumed.set_states(stored(training))
    assert digests(resumed, 2) == digests(training, 2)
    evaluation = digests(open_batches(None, make=data.eval_batches, **flags), 20)
    assert len({*evaluation, *(batch.digest for batch in batches)}) == 40


def test_the_builtin_text_is_written_once_in_two_disjoint_parts(open_batches, tmp_path):
    assert next(open_batches("builtin:pydoc_train")).tokens == 64
    open_batches("builtin:pydoc_eval")
    files = [tmp_path / "cache" / f"pydoc_{part}.jsonl" for part in ("train", "eval")]
    train, held_out = (
        {part for line in file.read_text().splitlines() for part in json.loads(line)["text"].split("\n\n")}
        for file in files
    )
    assert len(train) > 10 * len(held_out) > 500
    assert not train & held_out

    samples.write_jsonl(files[0], ["as another Python worded it"])
    assert samples.one_pass(open_batches, "builtin:pydoc_train") == samples.as_bytes(
        ["as another Python worded it"]
    )
    with pytest.raises(UsageError, match="there are builtin:pydoc_train and builtin:pydoc_eval"):
        open_batches("builtin:pydoc")


def test_a_batch_that_the_streams_cannot_fill_is_refused(open_batches, corpus):
    with pytest.raises(UsageError, match="can fill a batch of 1, 2, 3, 6 or any multiple of 6"):
        open_batches(corpus, data_streams=6)
