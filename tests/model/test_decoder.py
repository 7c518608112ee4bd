"""The forward pass, against MaxText's own logits and against its definition."""

import json
import math
import pathlib

import jax
import numpy as np
import pytest
import tensorstore

from MaxText import model
from MaxText.model import rope
from tests.model import small

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures" / "maxtext"
TOKENS = small.batch()["inputs"][:2]

logits = jax.jit(model.logits, static_argnums=0)


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_the_state_and_the_logits_are_those_of_maxtext(layout):
    overrides = json.loads((FIXTURES / layout / "config.json").read_text())["overrides"]
    config = small.config(
        **{key: overrides[key] for key in overrides.keys() & small.config().to_dict().keys()}
    )
    items = FIXTURES / layout / "checkpoints" / "20" / "items"

    def read(path, wanted):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{items}/"}, "path": f"{name}/"}
        array = tensorstore.open({"driver": "zarr3", "kvstore": store}).result().read().result()
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype), name
        return array

    state = jax.tree.map_with_path(read, model.abstract_state(config, small.mesh(1, 1, 1)))
    stored = json.loads((items / "_METADATA").read_text())["tree_metadata"].values()
    paths = {"/".join(part["key"] for part in leaf["key_metadata"]) for leaf in stored}
    assert {path for path in paths if "nnx_aux" not in path} == {*small.by_path(state), "opt_state/1"}

    reference = np.load(FIXTURES / layout / "reference.npz")
    found = logits(config, state["params"], reference["tokens"])
    np.testing.assert_allclose(found, reference["logits"], atol=1e-5, rtol=0)


def test_a_packed_document_sees_neither_its_neighbour_nor_the_future():
    config, batch = small.config(), small.batch()
    params = small.params(config)
    packed = logits(config, params, batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"])
    alone = logits(config, params, batch["inputs"][:1, 5:9])
    np.testing.assert_allclose(packed[:1, 5:9], alone, atol=1e-5)
    assert np.isfinite(packed).all()


def test_neighbouring_query_heads_share_a_key_head():
    grouped, params = small.config(), small.params(small.config())
    expected = logits(grouped, params, TOKENS)
    for name in ("key", "value"):
        weights = params["params"]["decoder"]["layers"]["self_attention"][name]
        weights["kernel"] = np.repeat(weights["kernel"], 2, axis=2)
    np.testing.assert_allclose(logits(small.config(base_num_kv_heads=4), params, TOKENS), expected, atol=1e-5)


@pytest.mark.parametrize(("normalize", "scale"), [(False, 1), (True, 1 / 4)])
def test_tied_logits_use_the_embedding_as_their_kernel(normalize, scale):
    tied = small.config(logits_via_embedding=True, normalize_embedding_logits=normalize)
    params = small.params(tied)
    found = logits(tied, params, TOKENS)
    weights = params["params"]
    weights["decoder"]["logits_dense"] = {"kernel": scale * weights["token_embedder"]["embedding"].T}
    np.testing.assert_allclose(found, logits(small.config(), params, TOKENS), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"normalization_layer_epsilon": 0.01},
        {"rope_max_timescale": 100.0},
        {"rope_type": "llama3.1"},
        {"dtype": "bfloat16"},
    ],
    ids=str,
)
def test_a_flag_of_the_forward_pass_moves_the_logits(change):
    params = small.params(small.config())
    moved = logits(small.config(**change), params, TOKENS)
    assert moved.dtype == np.float32
    assert 1e-5 < np.abs(moved - logits(small.config(), params, TOKENS)).max() < 0.5


def test_llama_3_scaling_slows_long_wavelengths_and_blends_the_middle():
    flags = {"head_dim": 64, "rope_max_timescale": 500_000.0, "rope_original_max_position": 4096}
    flags |= {
        "rope_scaling_factor": 32.0,
        "rope_low_frequency_factor": 2.0,
        "rope_high_frequency_factor": 16.0,
    }

    def scaled(frequency):
        wavelength = 2 * math.pi / frequency
        if wavelength < 4096 / 16:
            return frequency
        if wavelength > 4096 / 2:
            return frequency / 32
        smooth = (4096 / wavelength - 2) / (16 - 2)
        return (1 - smooth) * frequency / 32 + smooth * frequency

    expected = [scaled(500_000 ** (-pair / 32)) for pair in range(32)]
    np.testing.assert_allclose(rope.frequencies(small.config(rope_type="llama3.1", **flags)), expected)


def test_each_remat_policy_keeps_more_than_the_one_before():
    def kept(policy):
        config = small.config(remat_policy=policy)
        backward = jax.eval_shape(
            lambda params: jax.vjp(lambda params: model.logits(config, params, TOKENS), params)[1],
            model.abstract_params(config),
        )
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    sizes = [kept(policy) for policy in ("full", "save_qkv_proj", "save_dot_except_mlp", "minimal", "none")]
    assert sizes == sorted(set(sizes))
