import types

import jax
import pytest

from MaxText.checkpointing import UsageError
from MaxText.upstream import data_position, flags

# Google's defaults for the flags that matter here.
THEIRS = {
    "enable_checkpointing": True,
    "checkpoint_period": 10_000,
    "enable_autocheckpoint": False,
    "enable_continuous_checkpointing": False,
    "async_checkpointing_timeout_secs": None,
    "enable_emergency_checkpoint": False,
    "local_checkpoint_directory": "",
    "local_checkpoint_period": 0,
    "dataset_type": "grain",
    "grain_use_elastic_iterator": False,
    "expansion_factor_real_data": -1.0,
}


def config(**changes):
    return types.SimpleNamespace(**THEIRS | changes)


def test_only_the_flags_that_maxtext_lacks_are_taken_from_it():
    keys = {"checkpoint_period": 5, "checkpoint_keep_period": 10, "checkpoint_period_seconds": "None"}
    theirs, ours = flags.split(keys | {"typo": 1, "read_only": True, "elastic_enabled": False}, THEIRS)
    assert ours == {"checkpoint_keep_period": 10, "checkpoint_period_seconds": None}
    assert theirs == {"checkpoint_period": 5, "typo": 1, "read_only": True, "elastic_enabled": False}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_single_controller", True),
        ("colocated_python_checkpointing", "true"),
        ("colocated_python_data_input", True),
        ("elastic_enabled", 1),
        ("enable_multi_tier_checkpointing", True),
        ("use_replicator_service", True),
        ("checkpoint_todelete_subdir", "trash"),
        ("checkpoint_restore_mode", "fastest"),
        ("max_rollbacks", -1),
        ("rollback_skip_batches", "some"),
        ("step_timeout_seconds", -5),
    ],
)
def test_a_flag_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=name):
        flags.split({name: value}, THEIRS)


def test_pathways_as_the_backend_is_refused(monkeypatch):
    flags.refuse_pathways_backend()
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values={"jax_platforms": "proxy"}))
    with pytest.raises(UsageError, match="JAX_PLATFORMS=proxy"):
        flags.refuse_pathways_backend()


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ({}, {}, {"enable_autocheckpoint": False, "checkpoint_timeout_seconds": 600}),
        ({"local_checkpoint_period": 5}, {}, {"local_checkpoint_period": 0}),
        (
            {"enable_continuous_checkpointing": True},
            {},
            {"checkpoint_period": 0, "checkpoint_timeout_seconds": 3600},
        ),
        ({"async_checkpointing_timeout_secs": 9}, {}, {"checkpoint_timeout_seconds": 9}),
        (
            {"async_checkpointing_timeout_secs": 9},
            {"checkpoint_timeout_seconds": 7},
            {"checkpoint_timeout_seconds": 7},
        ),
    ],
)
def test_maxtexts_flags_mean_what_they_do_there(theirs, ours, expected):
    options = flags.options(config(**theirs), ours)
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("theirs", "ours", "name"),
    [({"checkpoint_period": 0}, {}, "checkpoint_period"), ({}, {"checkpoint_keep_best": 2}, "keep_best")],
)
def test_what_maxtexts_loop_cannot_do_is_refused(theirs, ours, name):
    with pytest.raises(UsageError, match=name):
        flags.options(config(**theirs), ours)


@pytest.mark.parametrize("flag", [{"grain_use_elastic_iterator": True}, {"expansion_factor_real_data": 2.0}])
def test_a_local_tier_that_would_lose_the_data_position_is_refused(flag):
    data_position.check(config(**flag))
    data_position.check(config(enable_emergency_checkpoint=True))
    with pytest.raises(UsageError, match=next(iter(flag))):
        data_position.check(config(enable_emergency_checkpoint=True, **flag))


def test_rollbacks_are_refused_for_data_that_cannot_go_back():
    data_position.check(config(), rolls_back=True)
    with pytest.raises(UsageError, match="dataset_type=hf cannot go back"):
        data_position.check(config(dataset_type="hf"), rolls_back=True)
