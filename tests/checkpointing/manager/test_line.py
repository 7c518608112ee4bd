"""Which steps count after a program has gone back or was cut off, who owns the run, and what readers see."""

import shutil

import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import Options, StorageError, SupersededError, UsageError
from MaxText.checkpointing.orbax import Checkpointer, CheckpointManager
from MaxText.checkpointing.run import view
from tests.checkpointing.manager.front_ends import Suspension, state_of
from tests.ckpt.tool import save
from tests.support.states import Counter, manager, restore


def tiered(folder, **flags):
    local = {"local_checkpoint_period": 1, "local_checkpoint_directory": folder / "local"}
    return {"checkpoint_period": 10, "enable_emergency_checkpoint": True, **local, **flags}


def test_after_going_back_the_number_of_the_last_local_step_is_saved_anew(tmp_path):
    with manager(tmp_path / "run", **tiered(tmp_path, local_checkpoint_period=5)) as job:
        for attempt, first in [(1, 10), (2, 11)]:
            for step in range(first, 16):
                job.save(step, {"attempt": attempt})
            job.restore(step=10)
    restored = restore(tmp_path / "run", None, **tiered(tmp_path))
    assert (restored.step, restored.state) == (15, {"attempt": 2})


def test_after_an_older_step_was_restored_a_save_of_the_newest_is_not_skipped_in_silence(tmp_path):
    with manager(tmp_path) as job:
        job.save(10, {"attempt": 1})
        job.save(20, {"attempt": 1})
        job.restore(step=10)
        with pytest.raises(UsageError, match="already goes up to step 20"):
            job.save(20, {"attempt": 2})


@pytest.mark.parametrize("kills", [1, 2])
def test_a_durable_save_that_was_cut_off_is_made_up_for_and_kept_in_its_place(tmp_path, kills):
    flags = tiered(tmp_path, checkpoint_keep_period=10, max_num_checkpoints_to_keep=1)
    for step in (10, 12)[:kills]:
        job = manager(tmp_path / "run", **flags)
        job.restore()
        with Suspension(step).holding() as suspension:
            suspension.error = OSError("The disk has failed.")
            assert job.save(step, state_of(step))
            job.save(step + 1, state_of(step + 1))
            assert suspension.reached.wait(60)
        with pytest.raises(StorageError):
            job.close()
    with manager(tmp_path / "run", **flags) as job:
        assert job.restore().step == step + 1
        for later in range(step + 2, 21):
            job.save(later, state_of(later))
    assert job.all_steps() == [step + 2, 20]


def test_local_steps_count_after_retention_has_dropped_the_newest_step_and_a_rewind_was_undone(tmp_path):
    def opened():
        best = ocp.v1.training.preservation_policies.BestN(get_metric_fn=lambda x: -x["loss"], n=2)
        return Checkpointer(tmp_path / "run", preservation_policy=best, flags=Options(**tiered(tmp_path)))

    with opened() as job:
        for step in (0, 10, 20, 21):
            job.save_async(step, state_of(step), metrics={"loss": step})
            job.wait()
    assert (
        list(checkpointing.rewind(tmp_path / "run", 0)) == checkpointing.undo_rewind(tmp_path / "run") == [10]
    )
    with opened() as job:
        assert job.resume({"state": state_of(0)})[0] == 21


def test_a_copy_of_a_step_skips_what_its_run_does(tmp_path):
    with manager(tmp_path / "run") as job:
        for step in range(4):
            job.save(step, {"w": step}, Counter(step + 1))
    checkpointing.rewind(tmp_path / "run", 2, skip=5)
    shutil.copytree(tmp_path / "run/1", tmp_path / "copy/1")
    seen = []
    for step in (2, 3, 4):
        with manager(tmp_path / "copy", max_num_checkpoints_to_keep=1) as job:
            job.restore({"w": 0}, batches := Counter(0))
            seen.append(next(batches))
            job.save(step, {"w": step}, batches)
    assert seen == [2, 8, 9]


@pytest.mark.parametrize("has_saved", [False, True], ids=["before its first save", "after it was closed"])
def test_a_stand_in_cannot_take_the_run_from_a_job_that_began_later(tmp_path, has_saved):
    with CheckpointManager(tmp_path) as older:
        has_saved and older.save(0, args=ocp.args.StandardSave(state_of(0)))
    with manager(tmp_path) as newer:
        with pytest.raises(SupersededError):
            older.save(5, args=ocp.args.StandardSave(state_of(5)))
        assert newer.save(1, state_of(1))


@pytest.mark.parametrize(
    "ask", [lambda x: x.latest_step(), lambda x: x.restore().step], ids=["list", "restore"]
)
def test_a_reader_finds_the_step_that_has_just_replaced_the_only_one(tmp_path, monkeypatch, ask):
    def save_meanwhile(*arguments):
        monkeypatch.undo()
        job.save(2, state_of(2))
        job.wait_until_finished()
        return view.recorded(*arguments)

    with manager(tmp_path, max_num_checkpoints_to_keep=1, async_checkpointing=False) as job:
        job.save(1, state_of(1))
        monkeypatch.setattr(view, "recorded", save_meanwhile)
        assert ask(manager(tmp_path, read_only=True)) == 2


def test_a_score_that_the_trainer_could_not_read_is_refused(tmp_path):
    with CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(best_fn=float)) as job:
        job.save(0, args=ocp.args.StandardSave(state_of(0)), metrics=0.5)
        job.wait_until_finished()
        with pytest.raises(UsageError, match="are not a dict"):
            manager(tmp_path, read_only=True).add_metrics(0, {"accuracy": 1})
        assert job.save(1, args=ocp.args.StandardSave(state_of(1)), metrics=0.25)


def test_any_path_like_object_names_a_folder(tmp_path):
    class Named:
        def __init__(self, name):
            self.name = name

        def __fspath__(self):
            return str(tmp_path / self.name)

    run, flags = (
        Named("run"),
        tiered(tmp_path, checkpoint_period=1, local_checkpoint_directory=Named("local")),
    )
    save(run, {0: state_of(0), 1: state_of(1)}, **flags)
    assert list(checkpointing.rewind(run, 0)) == checkpointing.undo_rewind(run) == [1]
    checkpointing.save(Named("alone"), checkpointing.load(run))
    assert list(checkpointing.open_checkpoint(Named("alone")).leaves) == ["serial", "w"]
    with CheckpointManager(run) as old, Checkpointer(run) as new:
        assert old.latest_step() == new.latest.step == 1
    assert any((tmp_path / "local").iterdir())
