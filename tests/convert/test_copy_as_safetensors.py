"""`copy --format safetensors`, with the format's own library as the reader."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from MaxText import checkpointing
from MaxText.checkpointing.format.safetensors import TYPES
from MaxText.runtime.storage import DiskLocation, gs
from tests.ckpt.tool import ckpt, ckpt_json, refusal, save
from tests.support import states

AS_SAFETENSORS = ("--format", "safetensors")
INDEX = "model.safetensors.index.json"


def bits(tree):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in jax.tree.map(np.asarray, tree).items()}


def test_any_tree_is_written_under_its_own_names_whatever_its_chunks(tmp_path):
    w, cube = states.noise((104, 88)), states.noise((3, 16, 1021), np.float16)
    mesh = states.mesh_of((2, 4))
    state = {
        "a": np.array([True, False, True]),
        "params": {"w": states.place(w, mesh, "x", "y"), "cube": states.place(cube, mesh, None, "y")},
        "odd": [jax.random.key(3), 7, np.zeros((0, 2)), None, "text"],
    }
    run = save(tmp_path / "run", {3: state}, checkpoint_storage_concurrent_gb=5e-5)
    expected = {"a": state["a"], "params.w": w, "params.cube": cube, "odd.1": 7, "odd.2": state["odd"][2]}
    expected["odd.0"] = jax.random.key_data(state["odd"][0])

    ckpt_json("copy", run, one := tmp_path / "one", *AS_SAFETENSORS)
    assert [file.name for file in one.iterdir()] == ["model.safetensors"]
    assert bits(safetensors.numpy.load_file(one / "model.safetensors")) == bits(expected)
    with safetensors.safe_open(one / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "/odd/4": "text"}

    ckpt_json("copy", run, several := tmp_path / "several", *AS_SAFETENSORS, "--file-mib", "0")
    homes = json.loads((several / INDEX).read_text())["weight_map"]
    assert {file.name for file in several.iterdir()} == {INDEX, *homes.values()}
    found = {name: safetensors.numpy.load_file(several / file)[name] for name, file in homes.items()}
    assert bits(found) == bits(expected)


def test_every_type_of_the_format_comes_back(tmp_path):
    rng = np.random.default_rng(0)
    state = {}
    for code, dtype in TYPES.items():
        most = {"BOOL": 2, "F4": 16}.get(code, 256)
        state[code] = rng.integers(most, size=(6, 1021 * np.dtype(dtype).itemsize), dtype=np.uint8).view(
            dtype
        )
    run = save(tmp_path / "run", {1: state}, checkpoint_storage_concurrent_gb=1e-6)
    ckpt_json("copy", run, tmp_path / "out", *AS_SAFETENSORS)
    assert bits(checkpointing.load(tmp_path / "out")) == bits(state)
    theirs = safetensors.deserialize((tmp_path / "out/model.safetensors").read_bytes())
    assert {name: entry["dtype"] for name, entry in theirs} == {code: code for code in TYPES}


def test_parameters_are_chosen_cast_and_averaged_as_for_a_step(tmp_path):
    run = save(tmp_path / "run", {n: {"params": {"w": np.full(3, n / 3)}, "mu": np.ones(3)} for n in (1, 2)})
    ckpt_json("copy", run, tmp_path / "slim", *AS_SAFETENSORS, "--params-only", "--dtype", "bfloat16")
    assert bits(checkpointing.load(tmp_path / "slim")) == bits({"params.w": np.full(3, 2 / 3, jnp.bfloat16)})
    ckpt_json("average", run / "1", run / "2", tmp_path / "mean", *AS_SAFETENSORS)
    assert bits(checkpointing.load(tmp_path / "mean")) == bits({"params.w": np.full(3, 0.5)})


def test_what_the_format_cannot_hold_is_named_and_nothing_is_overwritten(tmp_path):
    state = {"q": np.ones(2, jnp.int4), "f": np.ones(3, jnp.float4_e2m1fn), "__metadata__": 1}
    run, out = save(tmp_path / "run", {1: state, 2: {"w": np.ones(2)}}), tmp_path / "out"
    said = refusal("copy", run / "1", out, *AS_SAFETENSORS)
    assert all(text in said for text in ("q is int4", "f has an odd number", "__metadata__ has the name"))
    assert not out.exists()
    ckpt_json("copy", run, out, *AS_SAFETENSORS)
    before = states.contents(tmp_path)
    for taken in (out, out / "model.safetensors", run):
        assert "not an empty folder" in refusal("copy", run, taken, *AS_SAFETENSORS)
    assert states.contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["interrupted", "killed", "flipped"])
def test_a_copy_that_does_not_end_well_does_not_load_and_the_next_one_does(tmp_path, monkeypatch, fault):
    run, out = save(tmp_path / "run", {1: {"a": np.ones(300), "b": np.ones(300)}}), tmp_path / "out"
    create = DiskLocation.create

    def faulty(file, parts):
        create(file, parts)
        if file.name.endswith(".safetensors"):
            if fault != "flipped":
                raise KeyboardInterrupt
            states.flip_bit(out / file.name)

    with monkeypatch.context() as patch:
        patch.setattr(DiskLocation, "create", faulty)
        if fault == "killed":
            patch.setattr(DiskLocation, "remove_file", lambda *_: None)
        result = ckpt("copy", run, out, *AS_SAFETENSORS, "--file-mib", "0")
    assert result.returncode == (1 if fault == "flipped" else 130)
    assert any(out.iterdir()) == (fault == "killed")
    refusal("inspect", out)
    ckpt_json("copy", run, out, *AS_SAFETENSORS)
    assert [file.name for file in out.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("spec", [("x", None), (None, "x")])
def test_no_whole_tensor_is_held(tmp_path, spec):
    w = np.arange(2**23, dtype=np.float32).reshape(256, -1)
    state = {"w": states.place(w, states.mesh_of((8,)), *spec)}
    run = save(tmp_path / "run", {1: state}, checkpoint_storage_concurrent_gb=2**-9)
    ckpt_json("copy", save(tmp_path / "tiny", {1: {"w": 1}}), tmp_path / "imports are done", *AS_SAFETENSORS)
    tracemalloc.start()
    try:
        ckpt_json("copy", run, tmp_path / "out", *AS_SAFETENSORS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes / 2
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["w"], w)


@pytest.mark.slow
def test_a_large_file_streams_into_a_bucket(tmp_path, any_bucket, monkeypatch):
    monkeypatch.setattr(gs, "_MOST_HELD_BYTES", 2**18)
    state = {"w": states.noise((1021, 300))}
    run = save(tmp_path / "run", {1: state}, checkpoint_storage_concurrent_gb=1e-3)
    ckpt_json("copy", run, f"{any_bucket}/out", *AS_SAFETENSORS)
    assert bits(checkpointing.load(f"{any_bucket}/out")) == bits(state)
