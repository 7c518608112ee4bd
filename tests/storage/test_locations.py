"""What every backend promises, on a disk and on both kinds of bucket."""

import io
import json
import pathlib
import tracemalloc

import google_crc32c
import numpy as np
import pytest

from MaxText.runtime.storage import locate

ODD_NAMES = ["a b", "a+b", "50%20#?", "[1]*{x}", "模型 café", "a=b&c", "'\"<x>", "~tilde", "trailing."]
BUCKETS = [pytest.param(name, marks=pytest.mark.slow) for name in ("bucket", "s3_bucket")]


@pytest.fixture(params=["tmp_path", *BUCKETS])
def root(request):
    return locate(request.getfixturevalue(request.param))


def is_emulated(root):
    """Unlike Cloud Storage, its emulator ignores the conditions on a write."""
    return str(root).startswith("gs://")


def test_what_is_missing_is_empty_or_not_found(root):
    missing = root / "nothing"
    assert (missing.exists(), missing.is_file(), missing.children(), missing.files()) == (
        False,
        False,
        [],
        {},
    )
    assert (missing / "*").glob() == []
    missing.remove()
    missing.remove_file()
    for use in (missing.read_bytes, missing.size, missing.version, lambda: missing.read_range(0, 1)):
        with pytest.raises(FileNotFoundError):
            use()
    with pytest.raises(FileNotFoundError):
        missing.share_to(root / "other")


def test_a_folder_is_told_from_a_file_and_from_a_longer_name(root):
    for name in ("1/a", "1/b/c", "10/a", "1.txt"):
        (root / name).write_bytes(name.encode())
    assert root.children() == ["1", "1.txt", "10"]
    assert (root / "1").files() == {"a": 3, "b/c": 5}
    assert [((root / x).exists(), (root / x).is_file()) for x in ("1", "1.txt")] == [
        (True, False),
        (True, True),
    ]
    assert (root / "1.txt").children() == []
    (root / "1").remove()
    assert root.children() == ["1.txt", "10"]


def test_files_are_removed_by_name_and_their_neighbours_stay(root):
    names = [f"step/a/{name}" for name in ODD_NAMES] + ["step/b/c/d"]
    for name in (*names, "step/a/kept", "other/e/f"):
        (root / name).write_bytes(b"x")
    (root / "step").remove_files([name.removeprefix("step/") for name in names] + ["absent"])
    (root / "other").remove()
    assert root.files() == {"step/a/kept": 1}
    assert root.entries() == ["step"]


def test_folders_that_were_emptied_hide_no_file_behind_them(root):
    for name in ("a/x/y", "b/x", "c/x", "d/x", "z/kept"):
        (root / "step" / name).write_bytes(b"")
    for name in "abcd":
        (root / "step" / name).remove()
    assert (root.children(), (root / "step").children(), (root / "step").exists()) == (["step"], ["z"], True)


def test_a_file_is_read_whole_in_ranges_and_as_a_stream(root):
    data, file = np.random.default_rng(0).bytes(70_000), root / "file"
    file.create([data[:10], memoryview(data)[10:500], np.frombuffer(data[500:], np.uint8)])
    assert (file.read_bytes(), file.read_bytes(70_000), file.size()) == (data, data, 70_000)
    assert file.read_range(123, 60_000) == data[123:60_123]
    with file.open() as stream:
        assert (stream.read(5), stream.seek(-8, io.SEEK_END), stream.read()) == (data[:5], 69_992, data[-8:])
        assert (stream.read(1), stream.seek(7), stream.read(2)) == (b"", 7, data[7:9])
    (root / "empty").create([])
    assert (root / "empty").read_bytes() == (root / "empty").read_bytes(10) == b""


def test_the_version_changes_with_the_file(root):
    (file := root / "file").write_bytes(b"one")
    first = json.dumps(file.version())
    assert json.dumps(file.version()) == first
    file.write_bytes(b"other")
    assert json.dumps(file.version()) != first


def test_nothing_is_created_over_a_file(root):
    if is_emulated(root):
        pytest.skip("test_buckets.py checks gs:// against a server that honours conditions")
    (root / "file").create([b"first"])
    with pytest.raises(FileExistsError):
        (root / "file").create([b"second"])
    (root / "other").create([b"other"])
    with pytest.raises(FileExistsError):
        (root / "other").share_to(root / "file")
    assert (root / "file").read_bytes() == b"first"


def test_a_shared_file_outlives_its_source(root):
    (root / "1/data").create([b"weights"])
    (root / "1/data").share_to(root / "2/items/data")
    is_one_file = (root / "1/data").file_id() == (root / "2/items/data").file_id()
    assert is_one_file == root.capabilities.file_system
    (root / "1").remove()
    assert root.files() == {"2/items/data": 7}
    assert (root / "2/items/data").read_bytes() == b"weights"


@pytest.mark.parametrize("size", [0, 10, 6 * 2**20])
def test_appending_keeps_what_was_there_and_leaves_one_file(root, size):
    (file := root / "log").write_bytes(start := np.random.default_rng(0).bytes(size))
    file.append(b"one")
    file.append(b"two")
    assert file.read_bytes() == start + b"onetwo"
    assert list(root.files()) == ["log"]


def test_odd_names_mean_themselves(root):
    for name in ODD_NAMES:
        (root / name / name).create([name.encode()])
        (root / name / name).copy_to(root / name / "copy")
    assert root.children() == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert (root / name).files() == dict.fromkeys([name, "copy"], len(name.encode()))
        assert (root / name / "copy").read_bytes() == name.encode()
        assert (root / name / name).read_range(0, 2) == name.encode()[:2]
        (root / name).remove()
    assert root.files() == {}


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("a.txt", "a.txt"),
        ("*.txt", "a.txt b.txt"),
        ("[a]*", "a.gz a.txt"),
        ("*/?.txt", "web/c.txt"),
        ("**/*.txt", "a.txt b.txt web/c.txt web/old/d.txt"),
        ("web/**", "web/c.txt web/old/d.txt"),
        ("web", ""),
    ],
)
def test_patterns_match_files_as_in_a_shell(root, pattern, matches):
    for name in ("a.txt", "b.txt", "a.gz", "web/c.txt", "web/old/d.txt"):
        (root / name).write_bytes(b"x")
    assert (root / pattern).glob() == [root / name for name in matches.split()]


@pytest.mark.parametrize(("kind", "is_bucket"), [("fuse.gcsfuse", True), ("fuse", True), ("nfs4", False)])
def test_a_gcsfuse_mount_is_recognised_on_a_vm_and_on_gke(tmp_path, monkeypatch, caplog, kind, is_bucket):
    table = f"overlay / overlay rw 0 0\nmy-bucket {tmp_path} {kind} rw,nosuid,allow_other 0 0\n"
    monkeypatch.setattr(pathlib.Path, "read_text", lambda *_, **__: table)
    (trial := locate(tmp_path / "trial")).check_for_run()
    assert ("gcsfuse mount" in caplog.text, trial.renames_folders()) == (is_bucket, not is_bucket)


@pytest.mark.parametrize("size", [0, 10, 8 * 2**20 + 1])
def test_checking_a_file_takes_little_memory_since_many_threads_do_it_at_once(tmp_path, size):
    content = (b"0123456" * size)[:size]
    (tmp_path / "file").write_bytes(content)
    tracemalloc.start()
    try:
        found = locate(tmp_path / "file").crc32c()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == google_crc32c.value(content)
    assert peak < 2**20
