"""What a run keeps from launch to launch, and which launches it refuses."""

import dataclasses
import logging
import pathlib
import shutil

import pytest

from MaxText import checkpointing
from MaxText.checkpointing.format.manifest import Manifest
from MaxText.runtime.errors import MismatchError
from tests.ckpt.tool import ckpt_json

DERIVED = {"learning_rate_schedule_steps": None, "global_batch_size": None}


def saved(run):
    return checkpointing.open_checkpoint(run.checkpoints).manifest.config


def refusal(run):
    assert isinstance(run.error, MismatchError), run.error
    assert run.events == []
    return str(run.error)


def as_formats_1_and_2_stored_it(run):
    """They have no record of the origin, and no global batch unless it was set."""
    for file in pathlib.Path(run.checkpoints).glob("*/_MANIFEST.json"):
        manifest = Manifest.decode(file.read_bytes(), file)
        del manifest.metadata["started_from"]
        config = manifest.config | {"global_batch_size": None}
        file.write_bytes(dataclasses.replace(manifest, config=config).encode())


def test_a_derived_schedule_stays_and_only_its_own_flag_stretches_it(train):
    shutil.rmtree(f"{train(steps=10, **DERIVED).checkpoints}/9")
    assert "ends after 10 steps, but steps=11" in refusal(train(steps=11, **DERIVED))
    assert "ends after 10" in refusal(train(steps=11, learning_rate_schedule_steps=-1))
    train(steps=11, learning_rate_schedule_steps=20, global_batch_size=None)
    run = train(steps=13, **DERIVED)
    assert (run.error, run.steps()[-1], saved(run)["learning_rate_schedule_steps"]) == (None, 12, 20)
    (note,) = ckpt_json("report", run.checkpoints)["launches"][-2]["alarms"]
    assert note.endswith("checkpoints/8: learning_rate_schedule_steps 10 -> 20.")


@pytest.mark.parametrize("is_old", [False, True])
def test_the_global_batch_stays_on_other_devices(train, is_old):
    run = train(steps=2, devices=8, global_batch_size=None, per_device_batch_size=2)
    if is_old:
        as_formats_1_and_2_stored_it(run)
    assert "make 4. Set global_batch_size" in refusal(
        train(devices=4, global_batch_size=None, per_device_batch_size=1)
    )
    for steps, flags, rows in [
        (3, {"devices": 2}, 16),
        (4, {"devices": 3}, 16),
        (5, {"devices": 5, "global_batch_size": 16}, 16),
        (6, {"devices": 4, "per_device_batch_size": 4}, 16),
        (7, {"devices": 4, "per_device_batch_size": 8}, 32),
    ]:
        run = train(steps=steps, **{"global_batch_size": None} | flags)
        assert (run.error, run.steps()[-1], saved(run)["global_batch_size"]) == (None, steps - 1, rows)


def test_a_resume_takes_forgotten_flags_and_refuses_another_model_or_seed(train, caplog):
    caplog.set_level(logging.INFO)
    flags = {"rope_max_timescale": 5e5, "adam_b2": 0.5, "init_weights_seed": 3, "base_mlp_dim": 16}
    train(steps=2, trainable_parameters_mask="[mlp, decoder_norm]", **flags)
    run = train(steps=3, base_mlp_dim=None)
    assert run.error is None
    assert saved(run).items() >= (flags | {"trainable_parameters_mask": ["mlp", "decoder_norm"]}).items()
    assert "checkpoints/1: base_mlp_dim=16, rope_max_timescale=500000.0" in caplog.text
    assert "500000.0 then, 10000.0 now" in refusal(train(**flags | {"rope_max_timescale": 10_000}))
    assert "init_weights_seed=3 then, 0 now" in refusal(train(**flags | {"init_weights_seed": 0}))


def test_a_change_to_a_preset_stays_under_that_preset(train):
    train(steps=1, model_name="tiny", vocab_size=384)
    run = train(steps=2, model_name="tiny")
    assert (run.error, saved(run)["vocab_size"]) == (None, 384)


@pytest.mark.parametrize(("flag", "rate"), [("load_parameters_path", 3e-4), ("load_full_state_path", 0.01)])
def test_fine_tuning_takes_the_flags_that_are_not_set_and_obeys_the_others(train, tmp_path, flag, rate):
    base = train(steps=2, rope_max_timescale=5e5, normalization_layer_epsilon=1e-3)
    run = train(
        folder=tmp_path / "b",
        normalization_layer_epsilon=1e-4,
        learning_rate=None,
        **{flag: base.checkpoints},
    )
    wanted = {"rope_max_timescale": 5e5, "normalization_layer_epsilon": 1e-4, "learning_rate": rate}
    assert saved(run).items() >= wanted.items()


@pytest.mark.parametrize("is_old", [False, True])
def test_another_origin_is_refused_but_it_may_move_on_move_away_or_be_left_out(train, tmp_path, is_old):
    def tune(path, steps=9):
        return train(load_parameters_path=path, steps=steps)

    one, other = (train(folder=tmp_path / str(x), init_weights_seed=x, steps=1).checkpoints for x in (1, 2))
    run = tune(one, 1)
    if is_old:
        as_formats_1_and_2_stored_it(run)
    assert "holds other weights" in refusal(tune(other))
    assert "cannot be read" in refusal(tune(tmp_path / "nowhere"))
    assert f"began from load_parameters_path={one}" in refusal(train(load_full_state_path=one))
    train(folder=tmp_path / "1", steps=2)
    moved = shutil.move(one, tmp_path / "moved")
    for steps, path in enumerate([one, moved, None, f"{moved}/0"], 2):
        assert (tune(path, steps).error, run.steps()[-1]) == (None, steps - 1)
    shutil.rmtree(moved)
    assert "holds other weights" in refusal(tune(shutil.move(other, moved) / "0"))
    train(folder=tmp_path / "3", steps=1)
    assert "its own initial weights" in refusal(train(folder=tmp_path / "3", load_parameters_path=moved))


@pytest.mark.parametrize("has_durable_step", [False, True])
def test_a_local_step_decides_when_it_is_the_newest(train, tmp_path, has_durable_step):
    flags = {
        "enable_emergency_checkpoint": True,
        "local_checkpoint_directory": tmp_path / "local",
        "local_checkpoint_period": 1,
        "checkpoint_period": 0,
        "save_checkpoint_on_start": has_durable_step,
        "save_checkpoint_on_completion": False,
        **DERIVED,
    }
    train(steps=2, rope_max_timescale=5e5, base_mlp_dim=16, **flags)
    train(steps=3, base_mlp_dim=16, **flags | {"learning_rate_schedule_steps": 9, "global_batch_size": 64})
    assert "another model" in refusal(train(steps=4, base_mlp_dim=None, rope_max_timescale=7, **flags))
    run = train(steps=4, base_mlp_dim=None, **flags | {"save_checkpoint_on_completion": True})
    assert (run.error, run.events[0]) == (None, ("dispatch", 3))
    wanted = {"rope_max_timescale": 5e5, "learning_rate_schedule_steps": 9, "global_batch_size": 64}
    assert saved(run).items() >= wanted.items()


def test_a_rollback_keeps_the_launchs_config_and_the_origin(train, tmp_path):
    one, other = (train(folder=tmp_path / str(x), init_weights_seed=x, steps=1).checkpoints for x in (1, 2))
    train(steps=5, load_parameters_path=one, rope_max_timescale=5e5)
    train(steps=6, adam_b2=0.5)
    losses = iter([float("nan")])
    run = train(steps=8, loss=lambda step: next(losses, 1.0), max_rollbacks=1)
    assert (run.error, run.events[-1]) == (None, ("record", 7))
    assert ("dispatch", 5) in run.events
    assert saved(run).items() >= {"rope_max_timescale": 5e5, "adam_b2": 0.5}.items()
    assert "holds other weights" in refusal(train(load_parameters_path=other))
