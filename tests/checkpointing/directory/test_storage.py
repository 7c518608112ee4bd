"""Paths, buckets, awkward mounts, full disks, and two jobs in one folder."""

import contextlib
import errno
import itertools
import os
import pathlib
import shutil
import subprocess
import threading

import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import UsageError
from MaxText.checkpointing.directory import commit, listing
from MaxText.runtime.concurrency.bounded_io import for_each
from MaxText.runtime.concurrency.progress import Progress
from MaxText.runtime.storage import locate
from tests.support.states import (
    Position,
    assert_same,
    contents,
    files_in,
    finite_noise,
    manager,
    restore,
    save,
)


def state_at(step, size=2000):
    return {"w": finite_noise((size,), seed=step)}


BUCKETS = [pytest.param(name, marks=pytest.mark.slow) for name in ("bucket", "s3_bucket")]


@pytest.fixture(params=["disk", "mount", *BUCKETS])
def folder(request, tmp_path, monkeypatch):
    if request.param == "mount":  # as gcsfuse: files can be renamed, folders cannot
        refuse_renaming(monkeypatch, os.path.isdir)
    return locate(request.getfixturevalue(request.param) if "bucket" in request.param else tmp_path)


def refuse_renaming(monkeypatch, condition, replace=os.replace):
    def refusing(source, target):
        if condition(source):
            raise OSError(errno.ENOSYS, "Function not implemented", source, None, target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("runs/../a b", "a b"),
        ("~/home/", "home"),
        ("file://{tmp}/caf%C3%A9//", "café"),
        ("{tmp}/a[1]*{{x}}/模型", "a[1]*{x}/模型"),
        ("{tmp}/50%20#?", "50%20#?"),
    ],
)
def test_paths_work_as_people_write_them(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    save(typed.format(tmp=tmp_path), state_at(0))
    assert_same(checkpointing.load(tmp_path / meant, state_at(1)), state_at(0))


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("az://bucket/run", "az:// is not supported. Use gs://, s3://"),
        ("C:\\runs\\a", "drive letter or a backslash"),
        ("C:/runs", "drive letter or a backslash"),
        ("runs\\a", "backslash"),
        ("file://server/share", "names the host"),
        ("gs://", "not a place in a bucket"),
        ("", "is not a path"),
        ("/proc/checkpoints", "not a writable folder"),
        (f"{__file__}/below", "not a writable folder"),
    ],
)
def test_other_paths_are_refused_at_once_with_the_reason(path, reason):
    with pytest.raises(UsageError, match=reason):
        manager(path)


def test_a_mount_that_cannot_rename_a_file_is_refused(tmp_path, monkeypatch):
    refuse_renaming(monkeypatch, lambda _: True)
    with pytest.raises(UsageError, match=r"cannot rename a file.*Use the bucket's gs://"):
        manager(tmp_path)
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_saving_retention_and_fallback_work_on_every_kind_of_storage(folder, use_ocdbt):
    with manager(folder, max_num_checkpoints_to_keep=2, checkpoint_storage_use_ocdbt=use_ocdbt) as saver:
        for step in range(3):
            saver.save(step, state_at(step), Position(step))
    assert folder.children() == ["1", "2", "_launches"]
    for name in (folder / "2").files():
        if "ocdbt.process_0" in name or name.endswith("c/0"):
            (folder / "2" / name).remove_file()
    damaged = (folder / "2").files()
    with manager(folder) as saver:
        assert_same(saver.restore(state_at(9), position := Position()).state, state_at(1))
        saver.save(2, state_at(5))
    assert position.state == 1
    assert [aside.location.files() for aside in listing.scan_set_aside(folder)] == [damaged]
    assert_same(checkpointing.load(folder / "2/items", state_at(9)), state_at(5))


def test_a_step_copied_between_disk_and_bucket_restores_and_is_kept(tmp_path, any_bucket):
    def copy(source, target):
        for name in source.files():
            (target / name).write_bytes((source / name).read_bytes())

    save(tmp_path / "a", state_at(1), step=1)
    copy(locate(tmp_path / "a/1"), locate(any_bucket) / "1")
    assert_same(restore(any_bucket, state_at(0)).state, state_at(1))
    save(any_bucket, state_at(2), step=2)
    copy(locate(any_bucket), locate(tmp_path / "b"))
    with manager(tmp_path / "b") as restorer:
        assert_same(restorer.restore(state_at(0)).state, state_at(2))
        assert restorer.all_steps() == [1, 2]
    assert (
        len({checkpointing.open_checkpoint(tmp_path / f"b/{step}").manifest.run_id for step in (1, 2)}) == 1
    )


class Interrupted(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("action", ["delete", "set_aside"])
def test_an_interrupted_removal_leaves_whole_steps_and_the_next_start_tidies(folder, action, monkeypatch):
    """It is cut off before each of its changes in turn, with one change at a time."""
    strategy, kind = commit.strategy((folder / "trial").renames_folders()), type(folder)
    save(folder / "whole", state_at(0), step=0)
    save(folder / "whole", state_at(1), step=1)
    files, outcomes = list((folder / "whole").files()), set()
    for cut_at in itertools.count(step=1 if folder.capabilities.file_system else 5):
        run, allowed = folder / f"run{cut_at}", iter(range(cut_at))
        for_each(files, lambda name, run=run: (folder / "whole" / name).copy_to(run / name))
        how, step = strategy(run, "0" * 16), listing.examine(run / "1", 1)

        def unless_cut_off(change, allowed=allowed):
            def counted(*args):
                if next(allowed, None) is None:
                    raise Interrupted
                return change(*args)

            return counted

        with monkeypatch.context() as patch, contextlib.suppress(Interrupted):
            patch.setattr(
                commit, "for_each", lambda names, change, _: [change(name) for name in sorted(names)]
            )
            for name in ("write_bytes", "rename", "copy_to", "remove_file"):
                patch.setattr(kind, name, unless_cut_off(getattr(kind, name)))
            if action == "delete":
                how.erase(how.retire(step.location), Progress())
            else:
                how.set_aside(step, "rewound", Progress())
        restored = restore(run, state_at(9), checkpoint_fallback=False)
        assert_same(restored.state, state_at(restored.step))
        assert set(run.children()) - {"_launches", "set_aside"} == {"0", str(restored.step)}
        aside = [checkpointing.load(each.location, state_at(9)) for each in listing.scan_set_aside(run)]
        assert_same(aside, [state_at(1)] * len(aside))
        assert restored.step == 1 or aside or action == "delete"
        outcomes.add(restored.step)
        if next(allowed, None) is not None:  # it ran to its end
            break
    assert outcomes == {0, 1}


def move_by_copy(run):
    commit.ByMarker(locate(run), "0" * 16).move(locate(run / "0"), locate(run / "moved"), Progress())


def test_a_step_that_cannot_be_listed_in_full_is_not_moved_by_a_copy(tmp_path, monkeypatch):
    def scandir(folder, scandir=os.scandir):
        if str(folder).endswith("/0/items/ocdbt.process_0"):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(folder)

    save(tmp_path, state_at(0))
    before = contents(tmp_path / "0")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(OSError, match="Input/output error"):
            move_by_copy(tmp_path)
    assert contents(tmp_path / "0") == before


def test_a_copy_is_synced_before_any_of_its_original_goes(tmp_path, monkeypatch):
    def fsync(descriptor):
        if contents(tmp_path / "0") == before:
            synced[os.fstat(descriptor).st_ino] = {file.name for file in files_in(tmp_path / "moved")}

    save(tmp_path, state_at(0))
    before, synced = contents(tmp_path / "0"), {}
    monkeypatch.setattr(os, "fsync", fsync)
    move_by_copy(tmp_path)
    copies = [tmp_path / "moved", *(tmp_path / "moved").rglob("*")]
    assert [path for path in copies if path.stat().st_ino not in synced] == []
    assert synced[copies[0].stat().st_ino] == {file.name for file in before}  # all names, and no note
    assert not (tmp_path / "0").exists()


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_the_newest_launch_wins_and_a_step_never_holds_both_jobs_data(folder, use_ocdbt):
    writing, may_go_on = threading.Event(), threading.Event()

    def held_up():
        writing.set()
        may_go_on.wait()
        return state_at(1)["w"]

    older = manager(folder, checkpoint_storage_use_ocdbt=use_ocdbt)
    older.save(1, {"a": state_at(1)["w"], "w": checkpointing.Deferred((2000,), np.float32, held_up)})
    writing.wait()
    newer_state = {"a": state_at(2)["w"], **state_at(2)}
    save(folder, newer_state, step=1, checkpoint_storage_use_ocdbt=use_ocdbt)
    may_go_on.set()
    winner = checkpointing.open_checkpoint(folder).manifest.launch_id
    with pytest.raises(checkpointing.SupersededError, match=rf"newer launch {winner} \(pid {os.getpid()} on"):
        older.close()
    if str(folder).startswith("gs://") and not use_ocdbt:  # the emulator lets a file be replaced
        with pytest.raises(checkpointing.DamageError, match="belongs to another save"):
            restore(folder, newer_state)
    else:
        assert_same(restore(folder, newer_state).state, newer_state)
    assert folder.children() == ["1", "_launches"]


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB."""
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield pathlib.Path(tmp_path)
    subprocess.run(["umount", "-l", tmp_path], check=True)


def test_a_full_disk_is_named_and_the_partial_step_gives_its_space_back(small_disk):
    with manager(small_disk, async_checkpointing=False, checkpoint_storage_concurrent_gb=0.001) as saver:
        for step in range(2):
            saver.save(step, state_at(step, 750_000))
        before = contents(small_disk / "1")
        with pytest.raises(
            checkpointing.StorageError, match=r"saving step 2: The disk that holds .* is full"
        ):
            saver.save(2, state_at(2, 750_000))
        assert sorted(path.name for path in small_disk.iterdir()) == ["0", "1", "_launches"]
        assert contents(small_disk / "1") == before
        assert saver.save(2, state_at(2, 400_000))


def test_too_little_space_and_a_read_only_disk_are_reported_at_the_start(small_disk, caplog):
    template = state_at(0, 750_000)
    with pytest.raises(UsageError, match=r"too little space .* 4 more checkpoint\(s\) of 2.9 MiB"):
        restore(small_disk, template, max_num_checkpoints_to_keep=3)
    assert restore(small_disk, template) is None
    assert "space for only 2 more" in caplog.text
    save(small_disk, template)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(UsageError, match="not a writable folder: Read-only file system"):
        manager(small_disk)
    assert_same(restore(small_disk, template, read_only=True).state, template)


def test_a_killed_saves_leftovers_that_fill_the_disk_need_no_manual_step(small_disk):
    leftover = small_disk / "4.orbax-checkpoint-tmp-maxtext-0123456789abcdef"
    leftover.mkdir()
    with pytest.raises(OSError, match="No space"):
        (leftover / "data").write_bytes(bytes(9 * 2**20))
    save(small_disk, state_at(0))
    assert not leftover.exists()
