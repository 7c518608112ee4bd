"""The shapes, shardings and first values of the training state."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from MaxText import model, pyconfig
from tests.model import small

pytestmark = pytest.mark.slow

LAYERS = "params/decoder/layers"


@functools.cache
def created(shape, **changes):
    return model.create_state(small.config(**changes), small.mesh(*shape))


def preset(name):
    return pyconfig.initialize(["quickstart.yml", f"model_name={name}"], {})


@pytest.mark.parametrize(("name", "count"), [("smollm2-135m", 134_515_008), ("llama2-7b", 6_738_415_616)])
def test_presets_have_the_parameter_counts_of_their_models(name, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(model.abstract_params(preset(name)))) == count


@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 1, 8), (2, 2, 2)])
def test_every_array_of_the_quick_start_is_split_over_all_of_fsdp_and_tensor(shape):
    for path, leaf in small.by_path(model.abstract_state(preset("tiny"), small.mesh(*shape))).items():
        parts = leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))
        assert parts == (shape[1] * shape[2] if leaf.ndim else 1), path


def test_a_dimension_that_an_axis_does_not_divide_stays_whole():
    params = small.by_path(model.abstract_params(preset("smollm2-135m"), small.mesh(1, 4, 2)))
    assert params[f"{LAYERS}/self_attention/query/kernel"].sharding.spec == P("fsdp", None, None, None)
    assert params[f"{LAYERS}/mlp/wi_0/kernel"].sharding.spec == P("fsdp", None, "tensor")


@pytest.mark.parametrize(("rows", "microbatches", "each"), [(16, 1, 4), (13, 1, 4), (3, 1, 1), (10, 2, 4)])
def test_a_batch_is_padded_until_each_device_has_its_own_rows_of_each_microbatch(rows, microbatches, each):
    config = small.config(global_batch_size=rows, gradient_accumulation_steps=microbatches)
    tokens = model.abstract_batch(config, small.mesh(2, 2, 2))["inputs"]
    assert (len(tokens), tokens.sharding.shard_shape(tokens.shape)[0]) == (4 * each, each)


def test_the_state_is_born_as_its_template_says():
    template = small.by_path(model.abstract_state(small.config(), small.mesh(2, 2, 2)))
    state = small.by_path(created((2, 2, 2)))
    assert state.keys() == template.keys()
    for path, leaf in state.items():
        wanted = template[path]
        assert (leaf.shape, leaf.dtype, leaf.sharding) == (wanted.shape, wanted.dtype, wanted.sharding)
        assert np.any(leaf) == path.startswith("params"), path


def test_first_values_follow_the_seed_and_not_the_mesh():
    jax.tree.map(np.testing.assert_array_equal, created((1, 1, 1)), created((2, 2, 2)))
    first, other = (
        small.by_path(created((1, 1, 1), **seed)["params"]) for seed in ({}, {"init_weights_seed": 1})
    )
    gate, up = (f"{LAYERS}/mlp/{name}/kernel" for name in ("wi_0", "wi_1"))
    assert np.std(first[gate]) == pytest.approx(16**-0.5, rel=0.05)
    assert not np.allclose(first[gate], other[gate])
    assert not np.allclose(first[gate], first[up])


def test_unscanned_layers_start_as_the_slices_of_scanned_ones():
    stacks = created((2, 2, 2))["params"]["params"]["decoder"]["layers"]
    layer = created((2, 2, 2), scan_layers=False)["params"]["params"]["decoder"]["layers_1"]
    jax.tree.map(
        lambda stack, array: np.testing.assert_array_equal(np.array(stack)[:, 1], array), stacks, layer
    )


def test_given_parameters_are_taken_over_without_a_copy():
    params = created((2, 2, 2))["params"]
    state = model.create_state(small.config(init_weights_seed=1), small.mesh(2, 2, 2), params)
    assert state["params"] is params
    jax.tree.map(np.testing.assert_array_equal, state, created((2, 2, 2)))
