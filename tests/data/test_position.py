"""Which stored positions are continued, which are refused, and what the user is told."""

import json
import pathlib
import re
import shutil

import pytest

from MaxText import data
from MaxText.runtime.errors import MismatchError
from tests.data import samples
from tests.data.samples import digests, stored

MAXTEXT_STATE = (
    pathlib.Path(__file__).parents[1] / "fixtures/maxtext/scanned/checkpoints/10/iter/process_0-of-1.json"
)

# Written by the first release. Never update these: if they fail, stored runs no longer resume as they should.
FORMAT_1 = {
    "maxtext_data": 1,
    "settings": {
        "dataset_type": "grain",
        "max_target_length": 16,
        "enable_data_shuffling": True,
        "data_shuffle_seed": 0,
        "tokenizer": "bytes",
        "train_data_columns": "text",
        "min_document_tokens": 1,
        "packing": True,
    },
    "sources": [
        {"name": "2.txt", "records": 500, "digest": "4591f57aedf52e2d", "weight": 0.7},
        {"name": "5.txt", "records": 500, "digest": "84b9e06aa0c055ff", "weight": 0.3},
    ],
    "streams": 4,
    "global_batch": 2,
    "turn": 2,
    "bookmarks": {
        "0": [241, 1, 1, 679, 288],
        "1": [240, 1, 20, 676, 285],
        "2": [237, 0, 1, 665, 286],
        "3": [230, 0, 1, 642, 283],
    },
}
FORMAT_1_NEXT_DIGESTS = ["3a184427113dc2ed", "16ad15194a269669", "72299f3f7bf8afad"]


@pytest.fixture
def saved(open_batches, corpus):
    """A position after 3 batches, and the 2 digests that follow it."""
    batches = open_batches(corpus)
    digests(batches, 3)
    return stored(batches), digests(batches, 2)


def test_format_1_still_resumes_with_the_same_batches(open_batches, tmp_path):
    files = [
        samples.write_text(tmp_path / f"{n}.txt", [f"{i * i:x}" * n for i in range(500)]) for n in (2, 5)
    ]
    batches = open_batches(f"{files[0]},0.7;{files[1]},0.3", global_batch_size=2)
    batches.set_state(FORMAT_1)
    assert digests(batches, 3) == FORMAT_1_NEXT_DIGESTS


def test_a_moved_and_renamed_copy_resumes(open_batches, corpus, saved, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(corpus, tmp_path / "elsewhere" / "renamed.jsonl")
    batches = open_batches(moved, data_cache_dir=tmp_path / "another cache")
    batches.set_states(saved[0])
    assert digests(batches, 2) == saved[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_shuffle_seed": 1}, "data_shuffle_seed was 0, is now 1"),
        ({"enable_data_shuffling": False}, "enable_data_shuffling was true, is now false"),
        ({"max_target_length": 32}, "max_target_length was 16, is now 32"),
        ({"packing": False}, "packing was true, is now false"),
        ({"min_document_tokens": 5}, "min_document_tokens was 1, is now 5"),
        ({"data_streams": 8}, "data_streams was 4, is now 8"),
        (
            {"global_batch_size": 6},
            "now 6, but 4 data streams can fill a batch of 1, 2, 4 or any multiple of 4",
        ),
        ({"dataset_type": "synthetic"}, 'dataset_type was "grain", is now "synthetic"'),
    ],
)
def test_a_changed_setting_is_refused_by_name(open_batches, corpus, saved, flags, message):
    with pytest.raises(MismatchError, match=f"(?s){message}.*allow_fresh_data=true"):
        open_batches(corpus, **flags).set_states(saved[0])


def test_other_data_is_refused_even_if_one_letter_differs(open_batches, corpus, saved):
    corpus.write_bytes(corpus.read_bytes().replace(b"0.150:", b"0.150;"))
    with pytest.raises(MismatchError, match=r"the data was \S+corpus.jsonl \(300 records, \w+\), is now"):
        open_batches(corpus).set_states(saved[0])
    with pytest.raises(MismatchError, match="the number of sources was 1, is now 2"):
        open_batches(f"{corpus},1;{corpus},1").set_states(saved[0])


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([], "holds no data position"),
        ([json.loads(MAXTEXT_STATE.read_text())], "MaxText's own Grain iterator"),
        ([MAXTEXT_STATE.read_bytes()], "MaxText's own Grain iterator"),
        ([{"maxtext_data": 2}], "format 2, which needs a newer version"),
        ([{"maxtext_data": 1}], "malformed"),
    ],
)
def test_a_foreign_position_is_refused_or_with_the_flag_dropped(open_batches, corpus, log, states, message):
    with pytest.raises(MismatchError, match=f"(?s){message}.*allow_fresh_data=true"):
        open_batches(corpus).set_states(states)
    assert message in data.describe_position(states)[0]

    batches = open_batches(corpus, allow_fresh_data=True)
    first = digests(batches, 2)
    batches.set_states(states)
    assert digests(batches, 2) == first
    assert [(record.levelname, message in record.message) for record in log.records] == [("WARNING", True)]


def test_the_flag_drops_no_position_that_can_be_continued(open_batches, corpus, saved, log):
    batches = open_batches(corpus, allow_fresh_data=True)
    batches.set_states(saved[0])
    assert digests(batches, 2) == saved[1]
    assert not log.records


def test_states_that_disagree_or_leave_out_a_stream_are_refused(open_batches, corpus, saved):
    batches = open_batches(corpus)
    with pytest.raises(MismatchError, match="disagree"):
        batches.set_states(saved[0] + stored(batches))
    del saved[0][0]["bookmarks"]["2"]
    with pytest.raises(MismatchError, match="lacks stream 2"):
        batches.set_states(saved[0])


def test_a_new_global_batch_is_announced_and_keeps_the_stored_streams(open_batches, corpus, saved, log):
    reference = open_batches(corpus)
    digests(reference, 3)
    halved = open_batches(corpus, global_batch_size=2)
    halved.set_states(saved[0])
    assert samples.targets([next(halved), next(halved)]) == samples.targets([next(reference)])
    assert halved.get_state()["bookmarks"] == reference.get_state()["bookmarks"]
    assert "The global batch was 4 and is now 2" in log.text


def test_new_weights_are_announced_and_each_source_continues(open_batches, tmp_path, log):
    lower, upper = (
        samples.write_text(tmp_path / f"{i}.txt", text) for i, text in enumerate(["abcd", "ABCD"])
    )
    flags = {"global_batch_size": 1, "max_target_length": 4, "enable_data_shuffling": False}
    states, seen = None, []
    for weights in (1, 0), (0, 1), (1, 0), (0, 1):
        batches = open_batches(f"{lower},{weights[0]}; {upper}, {weights[1]}", **flags)
        if states:
            batches.set_states(states)
        seen += samples.targets([next(batches)])
        states = stored(batches)
    assert seen == samples.as_bytes("abABcdCD")
    assert "weights were [1.0, 0.0] and are now [0.0, 1.0]" in log.text


@pytest.mark.parametrize("order", ["{old},1;{new},3", "{new},3;{old},1"])
def test_an_added_source_begins_and_the_others_go_on_in_mid_document(open_batches, tmp_path, log, order):
    old, new = ["abcdefghij" * 3, "klm", "nopqrs" * 4] * 3, ["ABC", "DEFGHI" * 5, "JK"] * 2
    files = {
        name: samples.write_text(tmp_path / f"{name}.txt", t) for name, t in [("old", old), ("new", new)]
    }
    first = open_batches(files["old"], num_epoch=1)
    seen = samples.targets([next(first)])
    assert any(offset for _, _, offset, _ in first.get_state()["bookmarks"].values())
    mixed = open_batches(order.format(**files), num_epoch=1)
    mixed.set_states(stored(first))
    seen += samples.targets([next(mixed)])
    assert re.search(r"new\.txt \(6 records, \w+\) is new, and is read from its start", log.text)

    reordered = open_batches(";".join(reversed(order.format(**files).split(";"))), num_epoch=1)
    reordered.set_states(stored(mixed))
    assert sorted(seen + samples.targets(reordered)) == sorted(samples.as_bytes(old + new))
    with pytest.raises(MismatchError, match=r"(?s)new\.txt .* is gone, or has changed.*weight 0 stops"):
        open_batches(files["old"], num_epoch=1).set_states(stored(mixed))


def test_a_position_is_small_and_can_be_described(open_batches, tmp_path):
    file = samples.write_text(tmp_path / "a.txt", ["0123456"] * 160)
    batches = open_batches(file)
    digests(batches, 30)
    assert len(json.dumps(batches.get_state())) < 600 + len(str(file))
    progress, source, settings = data.describe_position(stored(batches))
    assert progress == "240 documents finished by 4 streams, at a global batch of 4"
    assert source.startswith(f"{file} (160 records")
    assert source.endswith("weight 1, about 1.51 epochs read")
    assert 'tokenizer="bytes"' in settings
