"""Training and evaluation steps: the same numbers however the work is split."""

import functools

import jax
import numpy as np
import pytest

from MaxText import model
from MaxText.model.optimizer import learning_rate_schedule
from MaxText.runtime.errors import UsageError
from tests.model import small

pytestmark = pytest.mark.slow

ONE_DEVICE = (1, 1, 1)
TOKENS_IN_BATCH = 54

make_train_step = functools.cache(model.make_train_step)


def fresh_state(config, mesh):
    shardings = jax.tree.map(lambda leaf: leaf.sharding, model.abstract_params(config, mesh))
    return model.create_state(config, mesh, jax.device_put(small.params(config), shardings))


def train(shape, steps=4, batch=None, **changes):
    """The final state, and each metric's values step by step."""
    config, mesh = small.config(**changes), small.mesh(*shape)
    state, history = fresh_state(config, mesh), []
    batch = jax.device_put(batch or small.batch(), model.batch_sharding(mesh))
    for _ in range(steps):
        state, metrics = make_train_step(config, mesh)(state, batch)
        assert all(value.is_fully_replicated for value in metrics.values())
        history.append(jax.device_get(metrics))
    return state, {name.removeprefix("learning/"): [step[name] for step in history] for name in history[0]}


def reference_loss(params):
    batch = small.batch()
    logits = model.logits(
        small.config(), params, batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"]
    )
    likelihoods = jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["targets"], 64)
    return -likelihoods[batch["targets_segmentation"] > 0].sum() / TOKENS_IN_BATCH


def norm(arrays):
    return np.sqrt(sum(np.square(array).sum() for array in arrays))


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        pytest.param((1, 2, 1), {"remat_policy": "minimal"}, id="2 devices"),
        pytest.param((2, 2, 2), {"remat_policy": "full"}, id="8 devices"),
        pytest.param((2, 4, 1), {"gradient_accumulation_steps": 4}, id="microbatches, one of them empty"),
    ],
)
def test_splitting_the_work_changes_no_metric(shape, changes, capfd):
    (_, expected), (_, found) = train(ONE_DEVICE), train(shape, **changes)
    assert expected["loss"][-1] < expected["loss"][0] - 0.1
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, rtol=0, err_msg=name)
    assert "rematerialization" not in capfd.readouterr().err  # the compiler's complaint about a poor sharding


def test_steps_are_clipped_adamw_on_the_mean_loss_of_the_real_tokens():
    b1, b2, eps, eps_root, decay, threshold, rate = 0.5, 0.7, 1e-3, 1e-5, 0.3, 0.05, 0.02
    flags = {
        "adam_b1": b1,
        "adam_b2": b2,
        "adam_eps": eps,
        "adam_eps_root": eps_root,
        "adam_weight_decay": decay,
    }
    flags |= {"gradient_clipping_threshold": threshold, "learning_rate": rate, "warmup_steps_fraction": 0.1}
    state, found = train(ONE_DEVICE, steps=3, **flags)

    params, structure = jax.tree.flatten(small.params(small.config()))
    means, squares = [0] * len(params), [0] * len(params)
    differentiate = jax.jit(jax.value_and_grad(lambda leaves: reference_loss(structure.unflatten(leaves))))
    for step, step_rate in enumerate([0, rate / 2, rate]):
        loss, grads = jax.device_get(differentiate(params))
        assert norm(grads) > threshold
        for i, grad in enumerate(grad * threshold / norm(grads) for grad in grads):
            means[i], squares[i] = b1 * means[i] + (1 - b1) * grad, b2 * squares[i] + (1 - b2) * grad**2
            mean, square = means[i] / (1 - b1 ** (step + 1)), squares[i] / (1 - b2 ** (step + 1))
            params[i] = params[i] - step_rate * (
                mean / (np.sqrt(square + eps_root) + eps) + decay * params[i]
            )
        expected = {"loss": float(loss), "grad_norm": norm(grads), "param_norm": norm(params)}
        expected |= {"current_learning_rate": step_rate, "total_weights": TOKENS_IN_BATCH}
        assert {name: values[step] for name, values in found.items()} == pytest.approx(expected, rel=1e-5)
    assert state["step"] == 3
    for array, expected_array in zip(jax.tree.leaves(state["params"]), params, strict=True):
        np.testing.assert_allclose(array, expected_array, atol=1e-6)


def test_a_batch_of_padding_has_no_loss_and_leaves_the_state_finite():
    state, metrics = train(ONE_DEVICE, steps=1, batch=jax.tree.map(np.zeros_like, small.batch()))
    assert metrics["loss"] == metrics["grad_norm"] == metrics["total_weights"] == [0]
    assert all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(state)))


def test_the_old_state_is_donated():
    config, mesh = small.config(), small.mesh(*ONE_DEVICE)
    state, _ = train(ONE_DEVICE, steps=1)
    make_train_step(config, mesh)(state, jax.device_put(small.batch(), model.batch_sharding(mesh)))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def test_bfloat16_weights_learn_and_stay_bfloat16():
    flags = {"dtype": "bfloat16", "weight_dtype": "bfloat16", "scan_layers": False}
    state, metrics = train(ONE_DEVICE, gradient_clipping_threshold=0, **flags)
    assert metrics["loss"][-1] < metrics["loss"][0] - 0.1
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {"bfloat16"}


def test_evaluation_sums_the_loss_that_training_averages():
    config, mesh = small.config(gradient_accumulation_steps=2), small.mesh(2, 2, 2)
    batch = jax.device_put(small.batch(), model.batch_sharding(mesh))
    loss_sum, weight = model.make_eval_step(config, mesh)(fresh_state(config, mesh)["params"], batch)
    assert weight == TOKENS_IN_BATCH
    assert float(loss_sum) / TOKENS_IN_BATCH == pytest.approx(train(ONE_DEVICE)[1]["loss"][0], abs=1e-5)


@pytest.mark.parametrize(
    ("length", "warmup", "rates"),
    [
        (5, 0.4, [0, 0.5, 1, 0.6, 0.2, 0, 0]),
        (3, 0, [1, 0.6, 0.2, 0, 0, 0, 0]),
        (2, 1, [0, 0.5, 0, 0, 0, 0, 0]),
        (1, 0.1, [1, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_the_rate_rises_follows_a_cosine_and_ends_with_the_schedule(length, warmup, rates):
    config = small.config(
        learning_rate=1.0,
        learning_rate_schedule_steps=length,
        warmup_steps_fraction=warmup,
        learning_rate_final_fraction=0.2,
    )
    np.testing.assert_allclose(learning_rate_schedule(config)(np.arange(7)), rates, atol=1e-6)


def test_frozen_parameters_keep_their_bits_and_have_no_moments_while_the_others_train_as_usual(monkeypatch):
    start = small.params(small.config())
    start["params"]["decoder"]["decoder_norm"]["scale"][:2] = -0.0, 1e-42
    monkeypatch.setattr(small, "params", lambda config: jax.tree.map(np.copy, start))
    unclipped = {"steps": 1, "gradient_clipping_threshold": 0}
    state, metrics = train((1, 2, 2), trainable_parameters_mask=("mlp/wi_", "embedding$"), **unclipped)
    everything, all_metrics = train((1, 2, 2), **unclipped)
    before, usual = small.by_path(start), small.by_path(everything["params"])
    trained = [path for path in before if "wi_" in path or "embedder" in path]
    for path, value in small.by_path(state["params"]).items():
        if path in trained:
            np.testing.assert_allclose(value, usual[path], atol=1e-5)
        else:
            assert np.asarray(value).tobytes() == before[path].tobytes(), path
    adam = "inner_states/trainable/inner_state"  # as MaxText stores it
    moments = {f"{adam}/0/{moment}/{path}" for moment in ("mu", "nu") for path in trained}
    assert small.by_path(state["opt_state"]).keys() == moments | {f"{adam}/0/count", f"{adam}/2/count"}
    assert 0 < metrics["grad_norm"][0] < all_metrics["grad_norm"][0]


def test_a_mask_that_matches_nothing_is_refused_with_the_paths():
    config = small.config(trainable_parameters_mask=("layers_0",))
    with pytest.raises(
        UsageError, match=r"(?s)matches no parameter.*scan_layers=false.*layers/mlp/wo/kernel"
    ):
        model.abstract_state(config, small.mesh(1, 1, 1))
