import re

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from tests.ckpt.tool import FIXTURES, ckpt, ckpt_json, save
from tests.support import states


def saved(folder, state, config=None):
    with checkpointing.CheckpointManager(folder, config=config) as manager:
        manager.save(0, state, force=True)
    return folder


def test_the_same_bits_in_other_chunks_are_identical_and_one_other_bit_is_not(tmp_path):
    values, small = states.noise((104, 88)), {"checkpoint_storage_concurrent_gb": 5e-5}
    changed = values.copy()
    changed[0, 0] = 0.0  # was -0.0
    by_columns = {
        step: {"w": states.place(x, states.mesh_of((8,)), None, "x")}
        for step, x in enumerate((values, changed))
    }
    a, b = save(tmp_path / "a", {0: {"w": values}}, **small), save(tmp_path / "b", by_columns, **small)
    assert len({checkpointing.open_checkpoint(run).leaves["w"].chunk_shape for run in (a, b)}) == 2

    assert ckpt_json("diff", a, b / "0")["identical"]
    for pair in ((a, b / "1"), (b / "1", a)):
        found = ckpt_json("diff", *pair, status=1)["values"]
        assert found == {"w": {"elements": 104 * 88, "differing": 1, "max_abs": 0, "relative": 0}}


def test_config_structure_and_values_are_reported(tmp_path):
    w = np.array([3, 4, 0.1], np.float32)
    a = saved(tmp_path / "a", {"w": w, "cast": w, "grown": w, "old": 1, "tag": "x"}, {"rate": 1, "seed": 0})
    other = {"w": w * [1, 2, 1], "cast": w.astype(jnp.bfloat16), "grown": np.ones(4, np.float32), "tag": "y"}
    b = saved(tmp_path / "b", other | {"w": other["w"].astype(np.float32)}, {"rate": 2, "seed": 0})

    report = ckpt_json("diff", a, b, status=1)
    assert report["config"] == {"rate": {"a": 1, "b": 2}}
    assert report["structure"] == {
        "cast": {"a": "float32[3]", "b": "bfloat16[3]"},
        "grown": {"a": "float32[3]", "b": "float32[4]"},
        "old": {"a": "int64[]"},
    }
    assert report["values"]["w"] == pytest.approx(
        {"elements": 3, "differing": 1, "max_abs": 4, "relative": 4 / 25.01**0.5}
    )
    assert report["values"]["cast"]["differing"] == 1
    assert report["values"]["tag"] == {"a": "x", "b": "y"}
    printed = ckpt("diff", a, b).stdout
    for expected in (r"rate +1 +2", r"old +int64\[\] +\(absent\)", r"w +1 of 3 +4 +0.8", r'tag +"x" +"y"'):
        assert re.search(expected, printed), printed


def test_another_config_alone_is_shown_but_is_no_difference_of_the_state(tmp_path):
    a, b = (saved(tmp_path / name, {"w": np.ones(2)}, {"run_name": name}) for name in "ab")
    assert ckpt_json("diff", a, b)["config"] == {"run_name": {"a": "a", "b": "b"}}


def test_two_steps_of_maxtext_are_compared():
    run = FIXTURES / "scanned/checkpoints"
    report = ckpt_json("diff", run / "10", run / "20", status=1)
    assert (report["config"], report["structure"], report["values"]["step"]["max_abs"]) == (None, {}, 10)


def test_scanned_layers_are_compared_with_unscanned_ones(tmp_path):
    stack, small = np.arange(104 * 3 * 40, dtype=np.float32).reshape(104, 3, 40), 2e-5

    def apart(name, layers):
        decoder = {f"layers_{number}": {"w": layer} for number, layer in enumerate(layers)}
        return save(
            tmp_path / name, {0: {"mu": decoder | {"norm": 1}}}, checkpoint_storage_concurrent_gb=small
        )

    scanned = save(
        tmp_path / "a",
        {0: {"mu": {"layers": {"w": stack}, "norm": 1}}},
        checkpoint_storage_concurrent_gb=small,
    )
    layers = list(np.moveaxis(stack, 1, 0).copy())
    same, fewer = apart("same", layers), apart("fewer", layers[:2])
    assert [ckpt_json("diff", *pair)["unscanned"] for pair in ((scanned, same), (same, scanned))] == [
        "b",
        "a",
    ]
    assert ckpt_json("diff", scanned, fewer, status=1)["structure"] == {
        "mu/layers/w": {"a": "float32[104,3,40]", "b": "float32[104,2,40]"}
    }

    layers[2][-1, -1] += 2**20
    changed = apart("changed", layers)
    for pair, first in (((scanned, changed), stack), ((changed, scanned), np.stack(layers))):
        relative = 2**20 / np.linalg.norm(first.astype(np.float64))
        assert ckpt_json("diff", *pair, status=1)["values"]["mu/layers/w"] == pytest.approx(
            {"elements": stack.size, "differing": 1, "max_abs": 2**20, "relative": relative}
        )
