"""The blockwise kernels against plain attention, and which kernel the flag chooses."""

import functools
import types

import jax
import numpy as np
import pytest

from MaxText import model
from MaxText.model.attention import attend, kernel_name
from MaxText.runtime.errors import UsageError
from tests.model import small

CPU, TPU = (types.SimpleNamespace(platform=name) for name in ("cpu", "tpu"))
H100, V100, MI300 = (
    types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=kind)
    for capability, kind in (("9.0", "H100"), ("7.0", "V100"), ("gfx942", "MI300"))
)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, (1, 2, 2)], ids=str)
def test_splash_gives_the_results_and_gradients_of_plain_attention_on_packed_rows(mesh):
    random, length = np.random.default_rng(0), 200  # not a multiple of a block
    *heads, weights = (random.normal(0, 0.5, (2, length, n, 8)).astype(np.float32) for n in (4, 2, 2, 4))
    segments = np.array([np.repeat([1, 2, 3, 0], [5, 140, 30, 25]), np.ones(length)], np.int32)

    @functools.partial(jax.jit, static_argnums=0)
    def results(kernel):
        config, devices = small.config(attention=kernel), mesh and small.mesh(*mesh)
        output, backward = jax.vjp(lambda *heads: attend(config, *heads, segments, devices), *heads)
        return output, *backward(weights)

    assert "pallas_call" in str(results.trace("flash").jaxpr)
    for found, wanted in zip(results("flash"), results("dot_product"), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.slow
def test_a_training_step_is_the_same_with_splash():
    def metrics(kernel):
        config, mesh = small.config(attention=kernel, remat_policy="full"), small.mesh(1, 2, 1)
        _, found = model.make_train_step(config, mesh)(model.create_state(config, mesh), small.batch())
        return jax.tree.map(float, found)

    assert metrics("flash") == pytest.approx(metrics("dot_product"), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "device", "kernel"),
    [
        ({}, CPU, "dot_product"),
        ({}, TPU, "splash"),
        ({}, H100, "cudnn"),
        ({}, V100, "dot_product"),
        ({}, MI300, "dot_product"),
        ({"dtype": "float32"}, H100, "dot_product"),
        ({"max_target_length": 64}, TPU, "dot_product"),
        ({"attention": "dot_product"}, H100, "dot_product"),
        ({"attention": "flash", "max_target_length": 64}, H100, "cudnn"),
        ({"attention": "cudnn_flash_te"}, H100, "cudnn"),
    ],
)
def test_the_flag_chooses_a_kernel_that_the_device_has(flags, device, kernel):
    assert kernel_name(small.config(**{"dtype": "bfloat16"} | flags), device) == kernel


@pytest.mark.parametrize(
    ("flags", "device", "reason"),
    [
        ({}, TPU, "needs a GPU, and this job runs on tpu"),
        ({}, V100, "A100 or newer, not V100"),
        ({"dtype": "float32"}, H100, "dtype=bfloat16"),
        ({"head_dim": 20}, H100, "multiple of 8"),
    ],
)
def test_cudnn_where_it_cannot_run_is_refused_with_the_reason(flags, device, reason):
    config = small.config(**{"dtype": "bfloat16", "attention": "cudnn_flash_jax"} | flags)
    with pytest.raises(UsageError, match=reason):
        kernel_name(config, device)
