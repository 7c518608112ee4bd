"""MaxText's checkpoints, and either arrangement of the layers, loaded as the trainer loads them."""

import dataclasses
import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing, model
from MaxText.checkpointing.format.stock.checkpoint import StockCheckpoint
from MaxText.runtime.log import logger
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, copy_of_maxtext_run
from tests.convert import llama, ours
from tests.model import small
from tests.support import states
from tests.support.processes import QUICK, run_job
from tests.support.states import contents


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def unscanned(arrays):
    """From the arrays of a scanned state by path, those of the unscanned one."""
    return {
        path.replace("/layers/", f"/layers_{layer}/"): array[:, layer] if "/layers/" in path else array
        for path, array in arrays.items()
        for layer in range(2)
    }


def stored_arrays(path):
    stored = checkpointing.open_checkpoint(path)
    wanted = (leaf for leaf in stored.leaves.values() if leaf.has_chunks and leaf.keys[0] != "nnx_aux")
    return {leaf.path: stored.read(leaf) for leaf in wanted}


def assert_holds(state, template, expected):
    arrays, wanted = small.by_path(state), small.by_path(template)
    assert jax.tree.structure(state) == jax.tree.structure(template)
    assert arrays.keys() == expected.keys()
    for path, array in arrays.items():
        states.assert_holds(array, expected[path])
        assert array.sharding.is_equivalent_to(wanted[path].sharding, array.ndim), path


@pytest.mark.parametrize("name", ["scanned", "unscanned"])
@pytest.mark.parametrize("scan_layers", [True, False])
@pytest.mark.slow
def test_maxtexts_parameters_give_maxtexts_logits(name, scan_layers):
    stored = json.loads((FIXTURES / name / "config.json").read_text())["resolved"]
    flags = (
        f"base_num_kv_heads={stored['num_kv_heads']}",
        f"logits_via_embedding={stored['logits_via_embedding']}",
    )
    config = ours.fixture_config(f"scan_layers={scan_layers}", *flags)
    tokens, expected = ours.reference(name)
    params = ours.load_params(config, FIXTURES / name / "checkpoints/20/items")
    np.testing.assert_allclose(ours.logits(config, params, tokens), expected, atol=1e-5)


@pytest.mark.slow
def test_maxtexts_step_and_moments_carry_over_and_its_random_keys_are_mentioned(log):
    config, mesh = ours.fixture_config("scan_layers=false"), small.mesh(2, 2, 2)
    state = ours.load_state(config, FIXTURES / "scanned", mesh)
    assert int(state["step"]) == int(state["opt_state"][0].count) == 21
    assert_holds(state, model.abstract_state(config, mesh), unscanned(stored_arrays(FIXTURES / "scanned")))
    assert "random keys (nnx_aux) are left behind" in log.text


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_every_bit_survives_unscanning_and_scanning_on_other_meshes(tmp_path, weight_dtype):
    scanned, mesh = small.config(weight_dtype=weight_dtype), small.mesh(1, 4, 2)
    template = model.abstract_state(scanned, mesh)
    seeds = iter(range(100))
    noise = jax.tree.map(lambda leaf: states.noise(leaf.shape, leaf.dtype, next(seeds)), template)
    ours.save(tmp_path / "scanned", noise)

    apart, other_mesh = dataclasses.replace(scanned, scan_layers=False), small.mesh(2, 1, 4)
    state = ours.load_state(apart, tmp_path / "scanned", other_mesh)
    assert_holds(state, model.abstract_state(apart, other_mesh), unscanned(small.by_path(noise)))
    state = ours.load_state(scanned, ours.save(tmp_path / "apart", state), mesh)
    assert_holds(state, template, small.by_path(noise))


@pytest.mark.slow
def test_parameters_alone_are_read_and_cast(monkeypatch):
    read, read_chunks = set(), StockCheckpoint.read_chunks
    expected = unscanned(stored_arrays(FIXTURES / "scanned"))
    monkeypatch.setattr(
        StockCheckpoint,
        "read_chunks",
        lambda self, chunks, *_: read.update(leaf.keys[0] for leaf, _ in chunks) or read_chunks(self, chunks),
    )
    config, mesh = ours.fixture_config("weight_dtype=bfloat16", "scan_layers=false"), small.mesh(1, 4, 2)
    assert_holds(
        {"params": ours.load_params(config, FIXTURES / "scanned", mesh)},
        {"params": model.abstract_params(config, mesh)},
        {path: array.astype(jnp.bfloat16) for path, array in expected.items() if path.startswith("params/")},
    )
    assert read == {"params"}


@pytest.mark.parametrize(
    ("flag", "line"),
    [
        ("base_mlp_dim=48", r"layers/mlp/wi_0/kernel +stored float32\[32,2,64\] +wanted float32\[32,2,48\]"),
        ("base_num_decoder_layers=3", r"wi_0/kernel +stored float32\[32,2,64\] +wanted float32\[32,3,64\]"),
        ("logits_via_embedding=true", r"logits_dense/kernel +stored float32\[32,256\] +not wanted"),
        ("weight_dtype=bfloat16", r"decoder_norm/scale +stored float32\[32\] +wanted bfloat16\[32\]"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_in_the_stored_layout(flag, line):
    with pytest.raises(checkpointing.MismatchError, match=line):
        ours.load_state(
            ours.fixture_config(flag, "scan_layers=false"), FIXTURES / "scanned", small.mesh(1, 1, 1)
        )


def test_flags_that_no_shape_shows_are_compared_too(tmp_path, log):
    config = small.config()
    ours.save(tmp_path, {"params": small.params(config)}, config)
    ours.load_params(dataclasses.replace(config, rope_max_timescale=5.0), tmp_path)
    assert "made for rope_max_timescale=10000.0 (now 5.0)" in log.text


def test_our_parameters_lie_where_maxtext_looks_for_them(tmp_path):
    """MaxText restores `{"params": ...}` from STEP/items with stock Orbax, and skips the rest."""
    config = ours.fixture_config()
    ours.save(tmp_path, ours.load_state(config, FIXTURES / "scanned", small.mesh(1, 2, 1)), config)
    template = {"params": checkpointing.describe(FIXTURES / "scanned")["params"]}
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), template)
    found = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)).restore(
        tmp_path / "0/items",
        args=ocp.args.PyTreeRestore(template, restore_args=as_numpy, partial_restore=True),
    )
    expected = stored_arrays(FIXTURES / "scanned")
    assert len(small.by_path(found)) == 12
    assert all(np.array_equal(array, expected[path]) for path, array in small.by_path(found).items())


@pytest.mark.slow
def test_maxtexts_llama3_pairing_is_reordered_on_load_and_on_export(tmp_path):
    ckpt("export", FIXTURES / "scanned", tmp_path / "plain", *UNSTATED)
    ckpt("export", FIXTURES / "scanned", tmp_path / "llama3", *UNSTATED[::2], "rope_type=llama3.1")
    their_config, reordered = llama.read(tmp_path / "llama3")
    expected = llama.logits(their_config, llama.read(tmp_path / "plain")[1], interleaved=True)
    np.testing.assert_allclose(llama.logits(their_config, reordered), expected, atol=1e-9)

    config = ours.fixture_config("rope_type=llama3.1")
    state = ours.load_state(config, FIXTURES / "scanned", small.mesh(1, 2, 2))
    np.testing.assert_allclose(ours.logits(config, state["params"]), expected, atol=2e-5)
    moment = "opt_state/0/nu/params/decoder/layers/self_attention/key/kernel"
    states.assert_holds(
        small.by_path(state)[moment],
        stored_arrays(FIXTURES / "scanned")[moment][..., [0, 2, 4, 6, 1, 3, 5, 7]],
    )


def test_llama3_weights_of_unknown_pairing_are_refused(tmp_path):
    config = small.config(rope_type="llama3.1")
    with pytest.raises(checkpointing.MismatchError, match="saved without this trainer's config"):
        ours.load_params(config, ours.save(tmp_path, {"params": small.params(config)}))


def test_items_copied_out_of_our_step_keep_their_llama3_pairing(tmp_path):
    config = small.config(rope_type="llama3.1")
    params = small.params(config)
    run = ours.save(tmp_path / "run", {"params": params}, config)
    alone = shutil.copytree(run / "0/items", tmp_path / "elsewhere/items")
    for path in (alone, alone.parent, shutil.copytree(alone, tmp_path / "renamed")):
        states.assert_same(jax.device_get(ours.load_params(config, path)), jax.device_get(params))

    for name, source in (("whole", run), ("alone", alone)):
        ckpt_json("export", source, tmp_path / name)
    states.assert_same(llama.read(tmp_path / "alone"), llama.read(tmp_path / "whole"))


def test_items_copied_out_of_format_1_say_too_little_and_are_refused(tmp_path):
    alone = shutil.copytree(FIXTURES.parent / "format_1/1/items", tmp_path / "items")
    with pytest.raises(checkpointing.MismatchError, match="Name the whole step"):
        ours.load_params(small.config(rope_type="llama3.1"), alone)


def train(tmp_path, *flags, processes=1):
    common = f"base_output_directory={tmp_path} jax_cache_dir= enable_tensorboard=false max_target_length=8"
    arguments = ["-m", "MaxText.train", "base.yml", *ours.FIXTURE_FLAGS.split(), *common.split(), *flags]
    return run_job(arguments, processes=processes, env=QUICK)[0]


@pytest.mark.slow
def test_two_processes_continue_maxtexts_run_unscanned_and_keep_its_steps(tmp_path):
    run = copy_of_maxtext_run(tmp_path)
    before = {step: contents(run / step) for step in ("10", "20")}
    flags = (
        f"checkpoint_dir={run} scan_layers=false steps=23 checkpoint_period=1 max_num_checkpoints_to_keep=1"
    )
    metrics = tmp_path / "metrics.jsonl"
    arguments = (*flags.split(), f"metrics_file={metrics}", "learning_rate=0", "allow_fresh_data=true")
    result = train(tmp_path, *arguments, processes=2)

    assert result.returncode == 0, result.stderr
    assert "Starting the data afresh" in result.stderr
    lines = map(json.loads, metrics.read_text().splitlines())
    assert [line["step"] for line in lines if "learning/loss" in line] == [21, 22]
    assert sorted(path.name for path in run.glob("[0-9]*")) == ["10", "20", "22"]
    assert {step: contents(run / step) for step in before} == before
    now, then = stored_arrays(run / "22"), unscanned(stored_arrays(run / "20"))
    assert all(np.array_equal(now[path], then[path]) for path in then if path.startswith("params/"))
    assert now["opt_state/0/count"] == 23


@pytest.mark.slow
def test_maxtexts_data_position_stops_the_run_unless_fresh_data_is_asked_for(tmp_path):
    result = train(
        tmp_path, f"load_full_state_path={FIXTURES}/scanned/checkpoints/20/items", "scan_layers=false"
    )
    assert (result.returncode, "allow_fresh_data=true" in result.stderr) == (2, True), result.stderr
