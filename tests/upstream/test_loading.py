"""What may be loaded into Google's MaxText. These need only its config's names."""

import types

import jax
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import MismatchError, UsageError, open_checkpoint
from MaxText.convert import layouts
from MaxText.upstream import flags, stored_state
from MaxText.upstream.data_position import DataPosition
from tests.ckpt.tool import FIXTURES
from tests.convert import ours
from tests.model import small

STEP = FIXTURES / "unscanned/checkpoints/20"


def theirs(**changes):
    defaults = {
        "model_name": "default",
        "rope_type": "default",
        "rope_use_scale": True,
        "rope_max_timescale": 10_000,
        "normalization_layer_epsilon": 1e-5,
        "logits_via_embedding": False,
        "grain_use_elastic_iterator": False,
        "expansion_factor_real_data": -1,
    }
    return types.SimpleNamespace(**defaults | changes)


def saved(folder, **changes):
    config = small.config(**changes)
    return open_checkpoint(ours.save(folder, {"params": small.params(config)}, config))


def test_leaves_that_would_be_dropped_or_start_afresh_are_named():
    source, target = open_checkpoint(STEP), checkpointing.describe(STEP)
    stored_state.require_same_leaves(source, target)
    stored_state.require_same_leaves(source, {"params": target["params"]}, weights_only=True)
    with pytest.raises(MismatchError, match="ema is not stored"):
        stored_state.require_same_leaves(source, target | {"ema": 1})
    del target["params"]["params"]["decoder"]["layers_1"]
    for weights_only in (True, False):
        with pytest.raises(MismatchError, match=r"(?s)layers_1/mlp.* left out.*allow_partial_restore"):
            stored_state.require_same_leaves(source, target, weights_only)


@pytest.mark.parametrize("kind", ["hf", "tfds", "c4_mlperf", "olmo_grain", "grain"])
def test_the_data_starts_again_only_on_request(tmp_path, kind):
    source = saved(tmp_path) if kind == "grain" else open_checkpoint(STEP)
    with pytest.raises(MismatchError, match="allow_fresh_data=true"):
        DataPosition(theirs(dataset_type=kind), None, None).to_load(source)
    assert DataPosition(theirs(dataset_type=kind), None, None, allow_fresh=True).to_load(source) == {}


def test_data_that_needs_no_stored_position_goes_on():
    source = open_checkpoint(STEP)
    for kind in ("synthetic", "olmo_grain"):
        assert (
            DataPosition(theirs(dataset_type=kind), None, None, newest=source.location).to_load(source) == {}
        )


def test_the_allowances_are_our_flags():
    rest, own = flags.split({"allow_fresh_data": True, "steps": 1}, ["steps"])
    assert (rest, flags.own(own)) == ({"steps": 1}, flags.Own(allow_fresh_data=True))
    with pytest.raises(UsageError, match="allow_partial_restore=maybe"):
        flags.split({"allow_partial_restore": "maybe"}, [])


@pytest.mark.parametrize("llama3", [{"rope_type": "llama3.1"}, {"model_name": "llama3.1-8b"}])
def test_llama3_weights_are_reordered_or_refused(tmp_path, llama3):
    config = theirs(**llama3)
    assert stored_state.needs_interleaving(saved(tmp_path / "a", rope_type="llama3.1"), config)
    assert not stored_state.needs_interleaving(open_checkpoint(STEP), config)
    with pytest.raises(MismatchError, match="rope_scaling_factor=32"):
        stored_state.needs_interleaving(
            saved(tmp_path / "b", rope_type="llama3.1", rope_scaling_factor=32), config
        )
    with pytest.raises(MismatchError, match="without our trainer's config"):
        stored_state.needs_interleaving(open_checkpoint(ours.save(tmp_path / "c", {"w": 1})), config)


def test_interleaving_moves_queries_and_keys_alone():
    state = {"a": {name: {"kernel": jax.numpy.arange(6.0)} for name in ("query", "key", "value")}}
    found = jax.tree.map(np.ndarray.tolist, jax.device_get(layouts.reorder_heads(layouts.interleave, state)))[
        "a"
    ]
    assert found["query"] == found["key"] == {"kernel": [0, 3, 1, 4, 2, 5]}
    assert found["value"] == {"kernel": [0, 1, 2, 3, 4, 5]}


@pytest.mark.parametrize(("flag", "value"), [("rope_type", "llama3.1"), ("rope_max_timescale", 5e5)])
def test_a_forgotten_setting_is_refused_and_a_typed_one_obeyed(tmp_path, monkeypatch, flag, value):
    source = saved(tmp_path, **{flag: value})
    with pytest.raises(MismatchError, match=f"{flag}={value}"):
        stored_state.needs_interleaving(source, theirs())
    monkeypatch.setattr("sys.argv", ["upstream", f"{flag}={getattr(theirs(), flag)}"])
    assert not stored_state.needs_interleaving(source, theirs())


def test_a_fork_is_not_handed_llama3_weights_in_our_order(tmp_path):
    saved(tmp_path, rope_type="llama3.1")
    template = checkpointing.describe(tmp_path)
    with pytest.raises(MismatchError, match="pairs"):
        checkpointing.load_params_from_path(tmp_path, template["params"])
    with pytest.raises(MismatchError, match="pairs"):
        checkpointing.load_state_if_possible(None, None, "", tmp_path, template)
