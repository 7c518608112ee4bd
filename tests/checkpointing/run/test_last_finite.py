"""However a run saves, states that have turned NaN do not push its last finite step out."""

import pathlib

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import orbax
from MaxText.checkpointing.arrays import finite, tree
from tests.support.states import manager


@pytest.mark.parametrize("dtype", sorted(tree.DTYPES))
def test_a_flaw_is_what_numpy_says_of_every_bit_pattern(dtype):
    dtype = np.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact) or "float4" in dtype.name:
        assert finite.flaw_in(np.ones(3, dtype)) is None
        return
    with np.errstate(all="ignore"):
        if dtype.itemsize == 1:
            values = np.arange(256, dtype=np.uint8).view(dtype)
        else:
            most = jnp.finfo(dtype).max
            values = np.array([0, -0.0, most, -most, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    for value in values:
        expected = "nan" if np.isnan(value) else "inf" if np.isinf(value) else None
        assert finite.flaw_in(np.array([1, value, 1], dtype)) == expected, value.tobytes()


def state(step):
    return {"w": jnp.full(8, 1.0 + step if step < 3 else np.nan), "mask": jnp.full(2, -np.inf)}


def by_the_library(run, steps, **options):
    with manager(run, max_num_checkpoints_to_keep=2, **options) as saver:
        saver.restore()
        for step in steps:
            saver.save(step, state(step))


def with_reuse(run, steps):
    by_the_library(run, steps, checkpoint_reuse_unchanged=True)


def by_v0(run, steps, library=orbax.CheckpointManager):
    with library(run, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as saver:
        for step in steps:
            saver.save(step, args=ocp.args.StandardSave(state(step)))


def by_v1(run, steps):
    policy = ocp.v1.training.preservation_policies.LatestN(2)
    with orbax.Checkpointer(run, preservation_policy=policy) as saver:
        for step in steps:
            saver.save(step, state(step))


def steps_in(folder):
    return sorted(int(x.name.partition(".")[0]) for x in pathlib.Path(folder).glob("[0-9]*"))


@pytest.mark.parametrize("train", [by_the_library, with_reuse, by_v0, by_v1])
def test_the_last_finite_step_stays_and_a_mask_keeps_none(tmp_path, train):
    train(tmp_path, range(3))
    assert steps_in(tmp_path) == [1, 2]
    train(tmp_path, range(3, 6))
    train(tmp_path, range(6, 9))
    assert steps_in(tmp_path) == [2, 7, 8]
    assert checkpointing.open_checkpoint(tmp_path).manifest.not_finite == {"mask": "inf", "w": "nan"}


def test_a_step_that_does_not_say_is_read(tmp_path):
    by_v0(tmp_path, [2, 3], ocp.CheckpointManager)
    by_v0(tmp_path, [4, 5, 6])
    assert steps_in(tmp_path) == [2, 5, 6]


def test_the_step_goes_once_the_run_is_finite_again_and_a_new_mask_keeps_none(tmp_path):
    with manager(tmp_path, max_num_checkpoints_to_keep=1) as saver:
        for step, value in enumerate([1.0, np.inf, np.nan]):
            saver.save(step, {"w": value})
        saver.wait_until_finished()
        assert saver.all_steps() == [0, 2]
        saver.save(3, {"w": 2.0, "mask": -np.inf})
    assert steps_in(tmp_path) == [3]


def test_the_local_tier_keeps_its_last_finite_step_for_its_owner_alone(tmp_path):
    local = tmp_path / "local"
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1, "checkpoint_period": 100}
    for steps, expected in ((range(3), [2]), (range(3, 5), [2, 4]), (range(5, 8), [2, 7])):
        by_the_library(tmp_path / "run", steps, local_checkpoint_directory=str(local), **tier)
        assert steps_in(local) == expected
    assert {x.stat().st_mode & 0o777 for x in (local, *local.iterdir())} == {0o700}
