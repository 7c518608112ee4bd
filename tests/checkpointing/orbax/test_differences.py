"""Where the stand-ins differ from Orbax on purpose: the table in docs/from_orbax.md."""

import json
import os
import signal

import grain
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import args

from MaxText import checkpointing
from MaxText.checkpointing import Options
from MaxText.checkpointing.orbax import Checkpointer, CheckpointManager, load
from MaxText.checkpointing.run import requests
from MaxText.runtime.storage import locate
from tests.checkpointing.orbax.both import names_in
from tests.support.states import assert_same, damage_value, finite_noise, flip_bit

TARGET = {"w": jnp.zeros(256)}


def tree(step):
    return {"w": jnp.asarray(finite_noise((256,), seed=step))}


def save(folder, steps, library=CheckpointManager, **options):
    with library(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            assert manager.save(step, args=args.StandardSave(tree(step)))


def resume(folder, **options):
    with CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        return manager.latest_step(), manager.restore(None, args=args.StandardRestore(TARGET))


def test_a_damaged_step_is_an_error_and_the_next_start_finds_the_one_before(tmp_path):
    save(tmp_path, [1, 2])
    damage_value(tmp_path / "2", tree(2)["w"])
    with pytest.raises(checkpointing.DamageError, match="checksum does not match"):
        resume(tmp_path, read_only=True)
    assert names_in(tmp_path) == ["1", "2"]
    with pytest.raises(checkpointing.DamageError, match="the next start will find step 1"):
        resume(tmp_path)
    assert_same(resume(tmp_path), (1, tree(1)))


def test_an_evaluator_leaves_a_damaged_step_of_a_running_trainer_in_place(tmp_path):
    with checkpointing.CheckpointManager(tmp_path, Options(checkpoint_period=1)) as trainer:
        for step in (1, 2):
            trainer.save(step, None, items={"default": tree(step)})
        trainer.wait_until_finished()
        damage_value(tmp_path / "2", tree(2)["w"])
        with pytest.raises(checkpointing.DamageError, match="left in place"):
            resume(tmp_path)
        assert trainer.save(3, None, items={"default": tree(3)})
    assert names_in(tmp_path) == ["1", "2", "3"]


def test_what_orbaxs_own_handlers_read_is_checked_first(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        generator = args.NumpyRandomKeySave(np.random.RandomState(0).get_state())
        manager.save(0, args=args.Composite(tree=args.PyTreeSave(tree(0)), generator=generator))
        manager.wait_until_finished()
        damage_value(tmp_path / "0/tree", tree(0)["w"])
        renamed = args.PyTreeRestore(
            {"v": 0}, {"v": ocp.RestoreArgs()}, {"v": ocp.Transform(original_key="w")}
        )
        with pytest.raises(checkpointing.DamageError, match="checksum does not match"):
            manager.restore(0, args=args.Composite(tree=renamed))
        flip_bit(tmp_path / "0/generator/np_random_key_metadata/metadata")
        with pytest.raises(checkpointing.DamageError, match="np_random_key_metadata"):
            manager.restore(0, args=args.Composite(generator=args.NumpyRandomKeyRestore()))


def test_stocks_steps_are_deleted_as_orbax_would_unless_they_are_pinned(tmp_path):
    save(tmp_path, [1, 2, 3], ocp.CheckpointManager)
    with CheckpointManager(tmp_path) as manager:
        manager.delete(3)
    requests.pin(locate(tmp_path / "2"))
    save(tmp_path, [4, 5], max_to_keep=1)
    assert sorted(os.listdir(tmp_path)) == ["2", "5", "_launches"]


def test_steps_under_another_prefix_are_resumed_but_never_deleted(tmp_path):
    save(tmp_path, [1], step_prefix="best")
    assert_same(resume(tmp_path), (1, tree(1)))
    save(tmp_path, [2, 3], max_to_keep=1)
    assert names_in(tmp_path) == ["3", "best_1"]
    with pytest.raises(ValueError, match="best_1 is a checkpoint, but not named as this run's steps are"):
        resume(tmp_path, step_prefix="last")


class Failing(ocp.JsonCheckpointHandler):
    def finalize(self, directory):
        if json.loads((directory / "metadata").read_text())["fail"]:
            raise ZeroDivisionError("the handler's own")


def test_a_save_that_fails_raises_its_cause_and_deletes_nothing(tmp_path):
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(None, args.JsonSave, Failing())
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with CheckpointManager(tmp_path, options=options, handler_registry=registry) as manager:
        manager.save(1, args=args.JsonSave({"fail": False}))
        manager.save(2, args=args.JsonSave({"fail": True}))
        with pytest.raises(ZeroDivisionError, match="the handler's own"):
            manager.wait_until_finished()
        assert (manager.all_steps(), names_in(tmp_path)) == ([1], ["1"])
        assert manager.save(2, args=args.JsonSave({"fail": False}))
    assert names_in(tmp_path) == ["2"]


def test_cancel_waits_for_the_save(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, args=args.StandardSave(tree(1)))
        manager.cancel()
        assert names_in(tmp_path) == ["1"]


def test_a_newer_job_takes_the_folder_over(tmp_path):
    with CheckpointManager(tmp_path) as older:
        older.save(1, args=args.StandardSave(tree(1)))
        older.wait_until_finished()
        with checkpointing.CheckpointManager(tmp_path) as newer:
            newer.restore()
            with pytest.raises(checkpointing.SupersededError):  # noqa: PT012
                older.save(2, args=args.StandardSave(tree(2)))
                older.wait_until_finished()
    assert names_in(tmp_path) == ["1"]


class Backwards(ocp.step.NameFormat):
    def build_name(self, step):
        return f"{step}_steps"

    find_all = find_step = None


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("primary_host", {"multiprocessing_options": ocp.options.MultiprocessingOptions(primary_host=None)}),
        ("barrier_sync_fn", {"async_options": ocp.AsyncOptions(barrier_sync_fn=print)}),
        ("step_name_format", {"step_name_format": Backwards()}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, option):
    with pytest.raises(ValueError, match=f"Orbax's {name} cannot be honoured"):
        CheckpointManager(tmp_path / "run", options=ocp.CheckpointManagerOptions(**option))
    assert not (tmp_path / "run").exists()


def test_flags_decide_where_there_is_no_policy_and_a_signal_saves(tmp_path):
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with Checkpointer(tmp_path / "without") as checkpointer:
        checkpointer.save(0, tree(0))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    flags, saved = Options(checkpoint_period=3, max_num_checkpoints_to_keep=2), []
    with Checkpointer(tmp_path, flags=flags) as checkpointer:
        for step in range(20):
            if step == 7:
                os.kill(os.getpid(), signal.SIGTERM)
            saved += [step] * checkpointer.save(step, tree(step))
            if checkpointer.reached_preemption(step):
                break
        assert (saved, [each.step for each in checkpointer.checkpoints]) == ([0, 3, 6, 7], [6, 7])
    assert names_in(tmp_path) == ["6", "7"]


def test_resume_takes_the_newest_good_step_of_either_tier_with_grains_position(tmp_path):
    flags = Options(
        checkpoint_period=4,
        enable_emergency_checkpoint=True,
        local_checkpoint_directory=str(tmp_path / "local"),
        local_checkpoint_period=1,
    )

    def resumed():
        data = iter(grain.MapDataset.range(50).to_iter_dataset())
        with Checkpointer(tmp_path / "run", flags=flags) as checkpointer:
            found = checkpointer.resume(lambda source: {"state": TARGET, "data": data})
            for step in () if found else range(7):
                next(data)
                checkpointer.save_checkpointables_async(step, {"state": tree(step), "data": data})
        return found and (found[0], found[1]["state"], next(data))

    assert resumed() is None
    assert_same(resumed(), (6, tree(6), 7))
    (tmp_path / "local").rename(tmp_path / "lost")
    damage_value(tmp_path / "run/4", tree(4)["w"])
    assert_same(resumed(), (0, tree(0), 1))


def test_a_tree_is_loaded_by_its_own_folder_and_a_partial_load_names_what_it_lacks(tmp_path, caplog):
    save(tmp_path, [1])
    context = ocp.v1.Context()
    context.pytree.loading.partial_load = True
    with context:
        loaded = load(tmp_path / "1/default", {**TARGET, "new": 5}, checkpointable_name=None)
    assert_same(loaded, {**tree(1), "new": 5})
    assert "stay as the target has them:\n  new" in caplog.text


@pytest.mark.slow
def test_a_run_in_a_bucket(any_bucket):
    save(any_bucket, [1, 2], max_to_keep=1, step_prefix="model")
    assert_same(resume(any_bucket, step_prefix="model"), (2, tree(2)))
    with CheckpointManager(any_bucket) as manager:
        assert manager.all_steps() == [2]
