"""Nothing deletes the last good step or one that is not its own, and space comes back."""

import contextlib
import errno
import os
import shutil
import threading

import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import DamageError, SupersededError, UsageError
from MaxText.checkpointing.directory import commit, listing, pins
from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.checkpointing.run import Launch, Pruning, launch
from MaxText.runtime.storage import DiskLocation, locate
from tests.checkpointing.manager.front_ends import Suspension, a_minute_later, state_of
from tests.ckpt.tool import ckpt, save
from tests.support.states import damage_value, manager, restore

ONE = {"max_num_checkpoints_to_keep": 1}


@pytest.fixture(params=[True, False], ids=["by rename", "by marker"])
def either_commit(request, monkeypatch):
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: request.param)


def steps_in(folder):
    return manager(folder, read_only=True).all_steps()


def test_a_save_that_was_suspended_beside_prune_fails_and_is_no_step(tmp_path, either_commit):
    job = manager(save(tmp_path, {1: state_of(1)}), **ONE)
    job.restore()
    with Suspension(2).holding() as suspension:
        job.save(2, state_of(2))
        assert suspension.reached.wait(60)
        with a_minute_later():
            assert "Deleted 1 folder" in ckpt("prune", tmp_path).stdout
    with pytest.raises(SupersededError, match="prune"):
        job.close()
    assert steps_in(tmp_path) == [1]
    assert restore(tmp_path, state_of(0)).step == 1
    assert sorted(os.listdir(tmp_path)) == ["1", "_launches"]


def test_a_job_that_wakes_as_it_deletes_a_step_leaves_it_to_the_run(tmp_path, either_commit, monkeypatch):
    def rewind_meanwhile(self, folder):
        monkeypatch.setattr(kind, "retire", retire)
        with a_minute_later():
            checkpointing.rewind(tmp_path, 1)
            assert "Deleted 1 folder" in ckpt("prune", tmp_path).stdout
        try:
            return retire(self, folder)
        finally:
            woken.set()

    job, woken = manager(save(tmp_path, {1: state_of(1)}), **ONE), threading.Event()
    job.restore()
    retire = (kind := commit.strategy(locate(tmp_path).renames_folders())).retire
    monkeypatch.setattr(kind, "retire", rewind_meanwhile)
    job.save(2, state_of(2))
    assert woken.wait(60)
    with contextlib.suppress(SupersededError):
        job.close()
    assert restore(tmp_path, state_of(0)).state["serial"] == 1
    assert listing.NOTE not in os.listdir(tmp_path / "1")


def test_prune_leaves_a_step_that_was_committed_since_it_looked(tmp_path, either_commit):
    with manager(tmp_path, **ONE) as job, Suspension(2).holding() as suspension:
        job.save(2, state_of(2))
        assert suspension.reached.wait(60)
        with a_minute_later():
            pruning = Pruning(locate(tmp_path))
    (spare,) = pruning.spares
    pruning.delete(spare)
    assert restore(tmp_path, state_of(0)).step == 2


@pytest.mark.parametrize("late", ["commit_success.txt", "_MANIFEST.json"])
@pytest.mark.parametrize("is_cleared", [False, True], ids=["before the next launch", "after it"])
def test_an_upload_that_arrives_late_makes_no_step(bucket, monkeypatch, late, is_cleared):
    def time_out(self, step, guard):
        delayed.append((self.staging(step) / "_MANIFEST.json").read_bytes())
        raise TimeoutError

    delayed, run = [], locate(save(bucket, {1: state_of(1)}))
    job = manager(bucket, async_checkpointing=False)
    with monkeypatch.context() as patch:
        patch.setattr(commit.ByMarker, "commit", time_out)
        with pytest.raises(checkpointing.StorageError), job:
            job.save(2, state_of(2))
    if is_cleared:
        manager(bucket).close()
    (run / "2" / late).write_bytes(delayed[0])
    assert steps_in(bucket) == [1]
    assert checkpointing.load(bucket)["serial"] == 1


@pytest.mark.parametrize("call", ["stat", "listdir"])
def test_a_look_that_fails_deletes_nothing(tmp_path, monkeypatch, caplog, call):
    def stale(path, **more):
        if str(path).startswith(f"{tmp_path}/0"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, **more)

    real = getattr(os, call)
    with manager(tmp_path, async_checkpointing=False, **ONE) as job:
        job.save(0, state_of(0))
        with monkeypatch.context() as patch:
            patch.setattr(os, call, stale)
            job.save(1, state_of(1))
        assert steps_in(tmp_path) == [0, 1]
        assert "Stale file handle" in caplog.text
        job.save(2, state_of(2))
    assert steps_in(tmp_path) == [2]


def test_a_pin_counts_until_the_step_is_retired(tmp_path, monkeypatch):
    def pin_meanwhile(self):
        record(self)
        pins.pin(locate(tmp_path / "0"))

    record = Launch._record_removal
    monkeypatch.setattr(Launch, "_record_removal", pin_meanwhile)
    assert steps_in(save(tmp_path, {0: state_of(0), 1: state_of(1)}, **ONE)) == [0, 1]


def test_every_pin_that_is_released_is_noticed_in_its_turn(tmp_path):
    with manager(tmp_path, async_checkpointing=False, **ONE) as job:
        for step in range(13):
            job.save(step, state_of(step))
            pins.pin(locate(tmp_path / str(step)))
        for step in range(1, 13):
            pins.unpin(locate(tmp_path / str(step)))
        for step in range(13, 16):
            job.save(step, state_of(step))
    assert steps_in(tmp_path) == [0, 15]


def test_retention_that_has_stalled_does_nothing_when_it_wakes(tmp_path, monkeypatch):
    def stall(*arguments):
        view = look(*arguments)
        if 1 in view.history.steps and not stalled:
            stalled.append(threading.current_thread())
            assert woken.wait(60)
        return view

    def retain(*arguments):
        try:
            real_retain(*arguments)
        finally:
            threading.current_thread() in stalled and woken.is_set() and over.set()

    look, real_retain = launch.View, Launch.retain
    stalled, woken, over = [], threading.Event(), threading.Event()
    monkeypatch.setattr(launch, "View", stall)
    monkeypatch.setattr(Launch, "retain", retain)
    with manager(tmp_path, async_checkpointing=False, checkpoint_timeout_seconds=2, **ONE) as job:
        job.save(0, state_of(0))
        job.save(1, state_of(1))
        job.rewind(0)
        woken.set()
        assert over.wait(60)
    assert steps_in(tmp_path) == [0]


def test_a_rollback_to_the_only_step_that_would_stay_reads_it_first(tmp_path):
    save(tmp_path, {0: state_of(0), 1: state_of(1)})
    damage_value(tmp_path / "0", state_of(0)["w"])
    with manager(tmp_path) as job, pytest.raises(DamageError, match="Nothing was changed"):
        job.rewind(0)
    assert steps_in(tmp_path) == [0, 1]


def test_a_run_whose_steps_were_all_overtaken_does_not_start_afresh(tmp_path):
    with manager(tmp_path, async_checkpointing=False, **ONE) as older:
        older.save(1, state_of(1))
        newer = CheckpointManager(tmp_path)
        newer.restore(1)
        older.save(2, state_of(2))
    with Suspension(3).holding() as suspension:
        suspension.error = OSError("The disk has failed.")
        assert newer.save(3, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state_of(3))))
        assert suspension.reached.wait(60)
    with pytest.raises(checkpointing.StorageError):
        newer.close()
    with pytest.raises(UsageError, match="was set aside as overtaken"):
        restore(tmp_path, state_of(0))
    assert checkpointing.undo_rewind(tmp_path) == [2]


def test_runs_that_share_a_local_folder_keep_their_steps_even_if_one_is_a_copy(tmp_path):
    def train(name, steps):
        local = {"local_checkpoint_period": 1, "local_checkpoint_directory": tmp_path / "local"}
        with manager(tmp_path / name, checkpoint_period=10, enable_emergency_checkpoint=True, **local) as job:
            restored = job.restore({"by": ""})
            for step in steps:
                job.save(step, {"by": name})
        return restored and (restored.step, restored.state["by"])

    assert train("first", range(3)) is train("second", range(5)) is None
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert train("copy", range(3, 7)) == (2, "first")
    assert [train(name, []) for name in ("first", "second", "copy")] == [
        (2, "first"),
        (4, "second"),
        (6, "copy"),
    ]


@pytest.mark.parametrize(("flags", "left"), [({"max_num_checkpoints_to_keep": 3}, 2), ({}, 8)])
def test_with_retention_set_aside_is_bounded_but_for_its_pins(tmp_path, either_commit, flags, left):
    with manager(tmp_path, **flags) as job:
        job.save(0, state_of(0))
        for serial in range(4):
            job.save(1, state_of(serial))
            job.save(2, state_of(serial))
            job.hold(*[1] * (serial == 0))
            job.rewind(0)
            job.restore()
        job.save(3, state_of(3))
    aside = [x.location for x in listing.set_aside_in(locate(tmp_path))]
    assert (len(aside), sum(map(pins.is_pinned, aside))) == (left, 1)


def test_threads_do_not_grow_with_the_steps_to_delete(tmp_path, monkeypatch):
    def erase(*arguments):
        erasing.add(threading.get_ident())
        assert all_retired.wait(60)
        real(*arguments)

    save(tmp_path, {step: {"w": step} for step in range(40)})
    real, erasing, all_retired = commit.Commit.erase, set(), threading.Event()
    monkeypatch.setattr(commit.Commit, "erase", erase)
    with manager(tmp_path, async_checkpointing=False, **ONE) as job:
        job.restore()
        job.save(40, {"w": 40})
        all_retired.set()
    assert (len(erasing), sorted(os.listdir(tmp_path))) == (1, ["40", "_launches"])
