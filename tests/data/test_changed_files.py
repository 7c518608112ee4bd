"""A file whose middle changes is other data, though its size, its ends and its time stay."""

import gzip
import os

import pytest

from MaxText.data.formats import arrayrecord
from MaxText.runtime.errors import MismatchError, UsageError
from MaxText.runtime.storage import DiskLocation, Location, locate
from tests.data import samples
from tests.data.samples import digests, stored

# As the release that wrote format 2 stored it after one batch of `write(file, "a")`, and what it gave next.
OLD_POSITION = {
    "maxtext_data": 1,
    "settings": {
        "dataset_type": "grain",
        "max_target_length": 16,
        "enable_data_shuffling": True,
        "data_shuffle_seed": 0,
        "add_bos": True,
        "add_eos": True,
        "bos_id": 256,
        "eos_id": 257,
        "tokenizer": "bytes",
        "train_data_columns": "text",
        "min_document_tokens": 1,
        "packing": True,
    },
    "sources": [{"name": "a.array_record", "records": 40, "digest": "87cbe64fe1f77f2a", "weight": 1.0}],
    "streams": 4,
    "global_batch": 4,
    "turn": 0,
    "bookmarks": {"0": [0, 0, 16, 0], "1": [0, 0, 16, 1], "2": [0, 0, 16, 2], "3": [0, 0, 16, 3]},
}
OLD_NEXT_DIGESTS = ["3555e8163c916490", "3555e8163c916490"]


def write(file, middle):
    """In place, and as `cp -p` would."""
    texts = [f"{number} " + (middle if number == 20 else "a") * 40_000 for number in range(40)]
    if file.suffix == ".gz":
        file.write_bytes(gzip.compress("\n".join(texts).encode(), 0))
    else:
        samples.write_records(file, texts, "group_size:1,uncompressed")
    os.utime(file, (1e9, 1e9))
    return file


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.array_record", "a")


@pytest.mark.parametrize("name", ["a.array_record", "a.txt.gz"])
def test_a_resume_on_it_is_refused(open_batches, tmp_path, name):
    position = stored(open_batches(write(tmp_path / name, "a")))
    open_batches(write(tmp_path / name, "a")).set_states(position)
    with pytest.raises(MismatchError, match=r"the data was \S+ \(40 records, (\w+)\), is now (?!.*\1)"):
        open_batches(write(tmp_path / name, "b")).set_states(position)


def test_a_running_job_stops_at_an_edit_but_not_at_a_touch(open_batches, file):
    batches = open_batches(file, grain_prefetch_batches=0, max_target_length=50_000)
    file.touch()
    next(batches)
    write(file, "b")
    with pytest.raises(UsageError, match=r"a\.array_record has changed since this launch began"):
        next(batches)


def test_a_file_is_read_whole_only_once(open_batches, file, monkeypatch):
    open_batches(file)
    monkeypatch.delattr(Location, "crc32c")
    monkeypatch.setattr(DiskLocation, "read_range", None)
    assert next(open_batches(file)).tokens


@pytest.mark.slow
def test_cloud_storage_tells_without_a_download(open_batches, tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(
        arrayrecord, "_SAMPLE_BYTES", 8
    )  # The emulator serves only small files to ArrayRecord.
    files = [samples.write_records(tmp_path / text, [text], "group_size:1,uncompressed") for text in "ab"]
    position = stored(open_batches(files[0]))
    monkeypatch.delattr(Location, "crc32c")
    for file in files:
        (locate(bucket) / file.name).create([file.read_bytes()])
    open_batches(f"{bucket}/a").set_states(position)
    with pytest.raises(MismatchError, match="the data was"):
        open_batches(f"{bucket}/b").set_states(position)


def test_an_old_position_continues_and_from_then_on_knows_the_middle(open_batches, file):
    batches = open_batches(file)
    batches.set_state(OLD_POSITION)
    assert digests(batches, 2) == OLD_NEXT_DIGESTS
    with pytest.raises(MismatchError, match="the data was"):
        open_batches(write(file, "b")).set_states(stored(batches))
