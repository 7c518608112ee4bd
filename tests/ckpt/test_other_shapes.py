"""The commands on a step with several trees, as Tunix writes it, and on safetensors."""

import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from MaxText import checkpointing
from MaxText.checkpointing import orbax
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, refusal
from tests.support.states import assert_same, contents


def tree(value):
    return {"mlp": {"w": np.full((2, 3), value, np.float32)}}


def save(folder, step, writer=orbax.Checkpointer, **trees):
    with writer(folder) as saver:
        saver.save_checkpointables(step, trees, force=True)
    return folder / str(step)


@pytest.fixture(params=[orbax.Checkpointer, ocp.v1.training.Checkpointer], ids=["ours", "stock"])
def steps(request, tmp_path):
    return [
        save(tmp_path / "run", n, request.param, model_params=tree(n), optimizer_state=tree(10 * n))
        for n in (1, 3)
    ]


def test_inspect_diff_and_verify_cover_all_trees(steps):
    paths = ["model_params/mlp/w", "optimizer_state/mlp/w"]
    assert sorted(leaf["path"] for leaf in ckpt_json("inspect", steps[0])["leaves"]) == paths
    found = ckpt_json("inspect", steps[0], "--stats")["statistics"]
    assert [found[path]["mean"] for path in paths] == [1, 10]
    assert list(ckpt_json("inspect", steps[0], "--stats", "optimizer_state")["statistics"]) == paths[1:]
    assert ckpt_json("diff", steps[0], steps[0])["compared"] == 2
    found = ckpt_json("diff", *steps, status=1)["values"]
    assert [found[path]["max_abs"] for path in paths] == [2, 20]
    assert ckpt_json("verify", steps[0])["steps"][0]["arrays"] == 2


def test_copy_and_average_take_one_tree_or_all(steps, tmp_path):
    cases = [
        (["copy", steps[0]], ["--params-only"], 1),
        (["copy", steps[0] / "model_params"], ["--params-only"], 1),
        (["copy", steps[0]], ["--item", "optimizer_state"], 10),
        (["average", *steps], [], 2),
        (["average", *steps], ["--item", "optimizer_state"], 20),
    ]
    for number, (command, options, value) in enumerate(cases):
        ckpt_json(*command, out := tmp_path / f"out-{number}x", *options)
        assert_same(checkpointing.load(out), tree(value))
    report = ckpt_json("diff", steps[0], tmp_path / "out-0x", status=1)
    assert (list(report["structure"]), report["compared"]) == (["optimizer_state/mlp/w"], 1)
    ckpt_json("copy", steps[0], tmp_path / "whole")
    assert ckpt_json("diff", steps[0], tmp_path / "whole")["compared"] == 2
    shutil.rmtree(steps[0] / "optimizer_state")
    ckpt_json("copy", steps[0], tmp_path / "thin", "--params-only")


def test_a_tree_is_never_guessed(tmp_path):
    step, out = save(tmp_path / "run", 1, actor=tree(1), critic=tree(2)), tmp_path / "out"
    for command in (
        ["copy", step, out, "--params-only"],
        ["average", step, step, out],
        ["export", step, out],
    ):
        assert "Name one with --item: actor, critic" in refusal(*command)
    assert "has no tree ema" in refusal("copy", step, out, "--item", "ema")
    ckpt_json("copy", step, out, "--params-only", "--item", "critic")
    assert_same(checkpointing.load(out), tree(2))


def test_a_tree_beside_the_state_is_not_taken_for_its_branch(tmp_path):
    for name, value in (("a", 2), ("b", 3)):
        checkpointing.save(tmp_path / name, {"ema": tree(1)}, items={"ema": tree(value)})
    assert len(ckpt_json("inspect", tmp_path / "a")["leaves"]) == 2
    assert len(ckpt_json("diff", tmp_path / "a", tmp_path / "b", status=1)["values"]) == 1


def test_export_takes_a_tree_that_is_the_parameters(tmp_path):
    weights = jax.device_get(checkpointing.load(FIXTURES / "scanned")["params"])
    as_nnx = jax.tree.map(lambda array: {"value": array}, weights["params"])
    step = save(tmp_path / "run", 1, model_params=as_nnx, ema=weights, optimizer_state=tree(0))
    ckpt_json("export", FIXTURES / "scanned", tmp_path / "expected", *UNSTATED)
    for name, options in (("nnx", []), ("ema", ["--item", "ema"])):
        ckpt_json("export", step, tmp_path / name, *UNSTATED, *options)
        assert list(contents(tmp_path / name).values()) == list(contents(tmp_path / "expected").values())


def test_the_commands_take_safetensors(tmp_path):
    one, three = (tmp_path / f"{name}.safetensors" for name in ("one", "three"))
    for file, value in ((one, 1), (three, 3)):
        safetensors.numpy.save_file({"mlp.w": tree(value)["mlp"]["w"]}, file)
    checkpointing.save(step := tmp_path / "step", tree(1))
    assert ckpt_json("inspect", three, "--stats", "mlp")["statistics"]["mlp.w"]["mean"] == 3
    assert "mlp.w  float32[2,3]" in ckpt("inspect", one).stdout
    assert ckpt_json("diff", one, step)["compared"] == 1
    assert ckpt_json("diff", step, three, status=1)["values"]["mlp/w"]["max_abs"] == 2
    ckpt_json("average", step, three, tmp_path / "mean")
    assert_same(checkpointing.load(tmp_path / "mean", tree(0)), tree(2))
    ckpt_json("copy", one, tmp_path / "copy", "--params-only", "--dtype", "float16")
    assert_same(
        ocp.v1.load(tmp_path / "copy", checkpointable_name="items"), {"mlp.w": np.ones((2, 3), np.float16)}
    )

    assert "no checksums" in ckpt("verify", one).stdout
    one.write_bytes(one.read_bytes()[:-1])
    assert (
        "does not hold all of mlp.w" in ckpt_json("verify", one, status=1)["steps"][0]["damage"][0]["problem"]
    )
