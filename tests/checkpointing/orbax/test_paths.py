"""Saving again and again at one path, as Orbax's checkpointers do with `force`."""

import errno
import os
import threading

import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.directory.commit import ByRename
from MaxText.checkpointing.directory.listing import NOTE
from MaxText.checkpointing.orbax.bare.paths import PathSaver
from MaxText.launching.processes import Reports
from MaxText.runtime.job import launcher
from MaxText.runtime.storage import DiskLocation


def save(path, value, is_bare=False, **flags):
    saver = PathSaver(checkpointing.Options(async_checkpointing=False, **flags), None)
    saver.save(path, {"items": {"w": np.full(2, value)}}, None, replaces=True, is_bare=is_bare)


def test_the_old_checkpoint_stays_if_the_new_one_cannot_take_its_name(tmp_path, monkeypatch):
    def rename(self, target, real=DiskLocation.rename):
        if target.name == "latest" and not refused:
            refused.append(self)
            raise OSError(errno.EIO, "no rename")
        real(self, target)

    save(path := tmp_path / "latest", 1)
    refused = []
    monkeypatch.setattr(DiskLocation, "rename", rename)
    with pytest.raises(checkpointing.StorageError, match="no rename"):
        save(path, 2)
    assert (os.listdir(tmp_path), checkpointing.load(path)["w"][0]) == (["latest"], 1)


def test_a_save_that_was_given_up_leaves_the_old_checkpoint_alone_when_it_wakes(tmp_path, monkeypatch):
    given_up, ended, retired = threading.Event(), threading.Event(), []

    def commit(self, step, guard, real=ByRename.commit):
        try:
            real(self, step, lambda: given_up.wait(60) and guard())
        finally:
            ended.set()

    save(path := tmp_path / "latest", 1)
    monkeypatch.setattr(ByRename, "commit", commit)
    monkeypatch.setattr(ByRename, "retire", lambda self, folder: retired.append(folder))
    with pytest.raises(checkpointing.StallError, match="committing"):
        save(path, 2, checkpoint_timeout_seconds=3)
    given_up.set()
    assert (ended.wait(60), retired) == (True, [])


@pytest.mark.parametrize(("name", "is_progress"), [("latest", True), ("checkpoint_7", False)])
def test_saving_anew_is_progress_for_the_launcher_unless_the_name_says_otherwise(
    tmp_path, monkeypatch, name, is_progress
):
    monkeypatch.setattr(launcher, "_send", (reports := Reports()).take)
    save(tmp_path / name, 1)
    before = reports.saved
    save(tmp_path / name, 2)
    assert (reports.saved != before) == is_progress


def test_a_bare_tree_counts_from_its_marker_on_as_a_step_does(tmp_path, monkeypatch):
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: False)
    save(path := tmp_path / "latest", 1, is_bare=True)
    (path / NOTE).touch()  # as a kill just after the marker leaves it
    assert checkpointing.load(path)["w"][0] == 1
    (path / "_TREE.json").unlink()  # as the clean-up after a failed save begins
    with pytest.raises(checkpointing.UsageError, match="never finished"):
        checkpointing.load(path)
