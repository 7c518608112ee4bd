import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from tests.ckpt.tool import FIXTURES, ckpt, ckpt_json, copy_of_maxtext_run, refusal, save
from tests.support import states
from tests.support.states import contents


def test_ls_tells_the_states_of_steps_apart(tmp_path):
    run = save(copy_of_maxtext_run(tmp_path), {step: {"w": np.ones(4)} for step in (24, 30, 39)})
    checkpointing.rewind(run, 30)
    (run / "30/_MANIFEST.json").write_text("{")
    (run / "50.orbax-checkpoint-tmp").mkdir()

    steps = ckpt_json("ls", tmp_path)["steps"]
    assert [(step["step"], step["state"], step["loss"]) for step in steps] == [
        (10, "good", None),
        (20, "good", None),
        (24, "good", 0.04),
        (30, "damaged", None),
        (50, "unfinished", None),
        (39, "set aside", 0.025),
    ]
    assert steps[2]["bytes"] == sum(map(len, contents(run / "24").values()))
    assert steps[1]["time"] == pytest.approx(1798175464.04)
    assert re.search(r"^ +24 +good +[\d.]+ KiB +\d+ s +0.0400$", ckpt("ls", run).stdout, re.MULTILINE)


def test_ls_names_the_job_that_is_writing(tmp_path):
    with states.manager(tmp_path):
        assert re.search(r"no steps yet.\nA job is writing here: launch", ckpt("ls", tmp_path).stdout)
    assert ckpt_json("ls", tmp_path)["writer"] is None


def test_inspect_shows_the_tree_mesh_config_and_position_without_the_arrays(tmp_path):
    state = {
        "w": states.place(np.ones((8, 512), np.float32), states.mesh_of((2, 4)), "x", "y"),
        "name": "run",
    }
    with checkpointing.CheckpointManager(tmp_path, config={"learning_rate": 0.5}) as manager:
        manager.save(7, state, states.Position({"row": 56}), metrics={"loss": float("nan")}, force=True)
    for file in tmp_path.glob("7/items/ocdbt.process_0/d/*"):
        file.unlink()

    printed = ckpt("inspect", tmp_path).stdout
    for expected in (
        r"w +float32\[8,512\] +16.0 KiB +P\('x', 'y'\)",
        "x=2 y=4",
        "rate=0.5",
        '"row": 56',
        '"run"',
    ):
        assert re.search(expected, printed), printed
    report = ckpt_json("inspect", tmp_path / "7/items")
    assert (report["step"], report["mesh"], report["metrics"]) == (7, {"x": 2, "y": 4}, {"loss": "NaN"})
    assert "7 is damaged" in refusal("inspect", tmp_path, "--stats", "w")


def test_inspect_reads_maxtext_and_stock_orbax(tmp_path):
    report = ckpt_json("inspect", FIXTURES / "scanned")
    assert (report["step"], report["foreign"], report["config"]) == (20, True, None)
    assert {leaf["path"]: leaf["type"] for leaf in report["leaves"]}[
        "params/params/token_embedder/embedding"
    ] == "float32[256,32]"
    assert "another input pipeline" in ckpt("inspect", FIXTURES / "scanned").stdout

    ocp.PyTreeCheckpointer().save(tmp_path / "tree", {"w": jnp.arange(5.0)})
    assert ckpt_json("inspect", tmp_path / "tree", "--stats")["statistics"]["w"]["mean"] == 2


def test_statistics_over_many_padded_chunks_are_numpys(tmp_path):
    values = np.random.default_rng(0).normal(1e6, 1, (101, 37))
    finite = values.ravel()[3:]
    values[0, :3] = np.nan, np.inf, -np.inf
    save(tmp_path, {1: {"a": {"w": values}, "b": values}}, checkpoint_storage_concurrent_gb=2e-5)
    assert checkpointing.open_checkpoint(tmp_path).leaves["a.w"].chunk_bytes < 2000

    expected = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()}
    expected |= {"zeros": 0, "nans": 1, "infinities": 2}
    for pattern in ("a", "a/w", "*/w"):
        found = ckpt_json("inspect", tmp_path, "--stats", pattern)["statistics"]
        assert found == {"a/w": pytest.approx(expected, rel=1e-9)}
    assert "matches 'c'" in refusal("inspect", tmp_path, "--stats", "c")


def test_statistics_and_diff_take_every_kind_of_leaf(tmp_path):
    state = {
        "int4": np.array([-3, 0, 3], jnp.int4),
        "bfloat16": jnp.array([-3, 0, 3], jnp.bfloat16),
        "complex": np.array([3 + 4j]),
        "bool": True,
        "empty": np.zeros((0, 2)),
        "key": jax.random.key(0),
        "none": None,
    }
    save(tmp_path, {1: state, 2: state})
    found = ckpt_json("inspect", tmp_path, "--stats")["statistics"]
    largest = {"int4": 3, "bfloat16": 3, "complex": 5, "bool": 1, "empty": "NaN", "key": 0}
    assert {path: each["max"] for path, each in found.items()} == largest
    assert re.search(r"int4 +-3 +3 +0 +2.44949 +1 +0 +0", ckpt("inspect", tmp_path, "--stats").stdout)
    assert ckpt_json("diff", tmp_path / "1", tmp_path / "2")["compared"] == 6
    assert not ckpt_json("verify", tmp_path)["damaged"]
