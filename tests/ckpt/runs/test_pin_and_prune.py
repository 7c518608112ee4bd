import shutil

import numpy as np
import pytest

from MaxText.checkpointing import UsageError
from MaxText.checkpointing.run import requests
from MaxText.runtime.storage import DiskLocation
from tests.ckpt.tool import ckpt, ckpt_json, copy_of_maxtext_run, refusal, save
from tests.support import states
from tests.support.states import contents

STATE = {"w": np.ones(300, np.float32)}
LEFTOVER = "9.orbax-checkpoint-tmp-maxtext-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(requests, "_SETTLE_SECONDS", 0)


def listed(run):
    return [(step["step"], step["state"]) for step in ckpt_json("ls", run)["steps"]]


def rewound(folder):
    """Step 1, with 2 and 3 set aside."""
    ckpt_json("rewind", save(folder, dict.fromkeys((1, 2, 3), STATE)), 1)
    return folder


@pytest.mark.parametrize("renames", [True, False])
def test_a_running_job_keeps_a_pinned_step_until_it_is_released(tmp_path, monkeypatch, renames):
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: renames)
    with states.manager(tmp_path, max_num_checkpoints_to_keep=1) as manager:

        def steps_after(step):
            manager.save(step, STATE)
            manager.wait_until_finished()
            return manager.all_steps()

        steps_after(1)
        assert ckpt_json("pin", tmp_path, 1)["pinned"]
        assert [steps_after(2), steps_after(3)] == [[1, 2], [1, 3]]
        assert "pinned" in ckpt("ls", tmp_path).stdout.splitlines()[1]
        assert not ckpt_json("verify", tmp_path)["damaged"]
        with pytest.raises(UsageError, match="is pinned"):
            manager.delete(1)
        assert not ckpt_json("pin", tmp_path, 1, "--undo")["pinned"]
        assert steps_after(4) == [4]


def test_a_pin_that_comes_too_late_says_so_and_leaves_no_folder(tmp_path, monkeypatch):
    write = DiskLocation.write_bytes
    save(tmp_path, {1: STATE, 2: STATE})
    monkeypatch.setattr(DiskLocation, "write_bytes", lambda *x: shutil.rmtree(tmp_path / "1") or write(*x))
    assert "before it could be pinned" in refusal("pin", tmp_path, 1)
    assert not (tmp_path / "1").exists()


def test_a_missing_step_is_refused_and_a_link_is_not_written_through(tmp_path):
    before = contents(run := copy_of_maxtext_run(tmp_path))
    assert "it has steps 10, 20" in refusal("pin", run, 15)
    (run / "30").symlink_to(run / "10")
    assert "is a link" in refusal("pin", run, 30)
    (run / "30").unlink()
    assert contents(run) == before


def test_prune_shows_what_it_would_delete_and_deletes_just_that(tmp_path):
    run = rewound(tmp_path)
    shutil.copytree(run / "1", run / LEFTOVER)
    shutil.copytree(run / "1", run / "8.orbax-checkpoint-tmp-77")
    (run / "set_aside/notes.txt").write_text("mine")
    before = contents(run)
    doomed = [str(path) for path in (run / LEFTOVER, *sorted(run.glob("set_aside/*.rewound.*")))]

    assert "Would delete 3 folders" in ckpt("prune", run, "--dry-run").stdout
    assert contents(run) == before
    assert [entry["path"] for entry in ckpt_json("prune", run)["deleted"]] == doomed
    assert contents(run) == {path: x for path, x in before.items() if not str(path).startswith(tuple(doomed))}
    assert "nothing to delete" in ckpt("prune", run).stdout


def test_prune_keeps_pinned_and_foreign_steps_and_a_running_jobs_save(tmp_path):
    run = save(copy_of_maxtext_run(tmp_path), {30: STATE, 40: STATE})
    ckpt_json("pin", run, 30)
    ckpt_json("rewind", run, 10)
    with states.manager(run):
        shutil.copytree(run / "10", run / LEFTOVER)
        report = ckpt_json("prune", run)
    reasons = [entry["because"] for entry in report["kept"]]
    assert [reason.split()[-1] for reason in reasons] == ["it", "it", "pinned"], reasons
    assert listed(run) == [(9, "unfinished"), (10, "good"), (20, "set aside"), (30, "set aside")]
    ckpt_json("pin", run, 30, "--undo")
    ckpt_json("prune", run)
    assert listed(run) == [(10, "good"), (20, "set aside")]


def test_files_that_steps_share_count_once(tmp_path):
    run = rewound(tmp_path)
    (run / "1/shared").write_bytes(bytes(2**20))
    (run / "1/own").write_bytes(bytes(2**20))
    second, third = sorted(run.glob("set_aside/*.rewound.*"))
    (second / "shared").hardlink_to(run / "1/shared")
    (second / "theirs").write_bytes(bytes(2**22))
    (third / "theirs").hardlink_to(second / "theirs")
    steps = ckpt_json("ls", run)["steps"]
    assert [(x["bytes"] >> 20, x["added_bytes"] >> 20) for x in steps] == [(2, 2), (5, 4), (4, 0)]
    assert ckpt("ls", run).stdout.split()[:5] == ["step", "state", "size", "adds", "age"]
    assert [x["bytes"] >> 20 for x in ckpt_json("prune", run)["deleted"]] == [4, 0]


def test_prune_keeps_the_last_copies_of_a_run(tmp_path):
    shutil.rmtree(rewound(tmp_path) / "1")
    assert ckpt_json("prune", tmp_path)["deleted"] == []


def test_an_interrupted_prune_writes_nothing_brings_nothing_back_and_can_be_finished(tmp_path, monkeypatch):
    run, remove = rewound(tmp_path), DiskLocation.remove_file

    def interrupted(file):
        if file.name == "_METADATA":
            raise KeyboardInterrupt
        remove(file)

    with monkeypatch.context() as patch:
        patch.setattr(DiskLocation, "remove_file", interrupted)
        patch.delattr(DiskLocation, "create")
        assert ckpt("prune", run).returncode == 130
    assert list(ckpt_json("rewind", run, "--undo")["moved"]) == ["3"]
    ckpt_json("prune", run)
    assert listed(run) == [(1, "good"), (3, "good")]
