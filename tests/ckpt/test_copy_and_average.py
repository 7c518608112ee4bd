import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.convert import copying
from MaxText.runtime.storage import DiskLocation
from tests.ckpt.tool import FIXTURES, ckpt, ckpt_json, refusal, save
from tests.support import states
from tests.support.states import contents

SMALL_CHUNKS = {"checkpoint_storage_concurrent_gb": 5e-5}


def state_with(w):
    return {"params": {"w": w}, "opt_state": [np.ones(3, np.float32), np.int32(7)], "rate": 0.1}


def test_a_copy_is_the_same_step_and_a_run_resumes_from_it(tmp_path):
    state = {
        "w": states.place(states.noise((104, 88)), states.mesh_of((2, 4)), "x", "y"),
        "ragged": states.noise((1021, 3), jnp.bfloat16),
        "odd": [jax.random.key(3), jnp.asarray(1.5), 2**70, "text", None, np.zeros((0, 2)), True],
    }
    items = {"ema": {"w": np.ones(2)}, "one": np.arange(3), "notes": {"a": 1}}
    items["code"] = checkpointing.Files({"a/b.txt": b"hi"})
    with states.manager(tmp_path / "run", **SMALL_CHUNKS) as manager:
        manager.save(4, state, states.Position({"row": (1, 2)}), {"loss": 2}, {"note": 1}, items=items)
        manager.add_metrics(4, {"accuracy": 0.5})
        original = manager.restore()
    assert ckpt_json("copy", tmp_path / "run", tmp_path / "backup/4")["config"] is None
    shutil.rmtree(tmp_path / "run")

    with states.manager(tmp_path / "backup") as manager:
        copy = manager.restore(None, position := states.Position())
        assert manager.infos()[4].metrics == {"loss": 2, "accuracy": 0.5}
        assert manager.run_id == original.manifest.run_id
    states.assert_same(copy.state, original.state)
    assert copy.state["w"].sharding == state["w"].sharding
    assert (position.state, copy.metadata) == ({"row": (1, 2)}, {"note": 1})
    states.assert_same(copy.items, original.items)
    assert copy.items.keys() >= items.keys()
    assert not ckpt_json("verify", tmp_path / "backup")["damaged"]


@pytest.mark.parametrize("source", ["maxtext/scanned/checkpoints/20", "format_1/1"])
def test_an_older_or_foreign_step_gains_checksums_and_stays_what_it_was(tmp_path, source):
    source, out = FIXTURES.parent / source, tmp_path / "copy"
    ckpt_json("copy", source, out)
    assert ckpt_json("diff", source, out)["identical"]
    [report] = ckpt_json("verify", out)["steps"]
    assert (report["state"], report["checksums"], report["doubts"]) == ("good", True, [])
    before, after = map(checkpointing.open_checkpoint, (source, out))
    assert before.data_states()
    for fact in (lambda x: x.step, lambda x: x.has_orbax_layout, lambda x: x.data_states()):
        assert fact(after) == fact(before)


def test_params_only_in_another_type_is_rounded_once_and_stock_orbax_reads_it(tmp_path):
    w = np.random.default_rng(0).normal(size=(104, 88)).astype(np.float32)
    run = save(tmp_path / "run", {3: state_with(w)}, **SMALL_CHUNKS)
    report = ckpt_json("copy", run, tmp_path / "slim", "--params-only", "--dtype", "bfloat16")
    assert report["bytes"] == w.nbytes / 2
    expected = {"params": {"w": w.astype(jnp.bfloat16)}}
    states.assert_same(checkpointing.load(tmp_path / "slim"), expected)
    states.assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "slim/items"), expected)
    assert checkpointing.open_checkpoint(tmp_path / "slim").data_states() is None


def test_a_type_changes_arrays_of_floats_only(tmp_path):
    ckpt_json("copy", save(tmp_path, {3: state_with(np.ones(2))}), tmp_path / "out", "--dtype", "float16")
    half = np.ones(3, np.float16)
    expected = {"params": {"w": half[:2]}, "opt_state": [half, np.int32(7)], "rate": 0.1}
    template = checkpointing.describe(tmp_path / "out")
    assert [x.dtype for x in jax.tree.leaves(template)] == [
        np.asarray(x).dtype for x in jax.tree.leaves(expected)
    ]


def test_what_cannot_be_copied_is_refused_and_leaves_nothing(tmp_path):
    run = save(
        tmp_path / "run", {1: {"w": np.full(300, 1e6, np.float32)}, 2: {"w": (w := states.noise((300,)))}}
    )
    states.damage_value(run / "2", w)
    before, out = contents(tmp_path), tmp_path / "out"
    assert "no `params` at the top of its state, only: w" in refusal("copy", run / "1", out, "--params-only")
    assert "too large for float16" in refusal("copy", run / "1", out, "--dtype", "float16")
    assert "2 is damaged: w (chunk" in refusal("copy", run / "2", out)
    assert "is step 1" in refusal("copy", run / "1", tmp_path / "5")
    for taken in (run, run / "1", run / "1/_MANIFEST.json"):
        assert "nothing is overwritten" in refusal("copy", run / "1", taken)
    assert (contents(tmp_path), list(tmp_path.iterdir())) == (before, [run])


def test_a_disk_without_room_is_named_before_anything_is_read(tmp_path, monkeypatch):
    run = save(tmp_path / "run", {1: {"w": np.ones(1024)}})
    monkeypatch.setattr(DiskLocation, "free_bytes", lambda _: 1024)
    assert "needs 8" in refusal("copy", run, tmp_path / "out")


@pytest.mark.parametrize("part", ["/d/", "/iter/process_0"])
def test_a_copy_that_does_not_read_back_never_counts(tmp_path, monkeypatch, part):
    run, create = save(tmp_path / "run", {1: {"w": np.ones(300)}}), DiskLocation.create

    def faulty(file, parts):
        create(file, parts)
        if part in file.path:
            states.flip_bit(tmp_path / file.path)

    monkeypatch.setattr(DiskLocation, "create", faulty)
    result = ckpt("copy", run, tmp_path / "out")
    assert (result.returncode, "does not read back" in result.stderr) == (1, True), result.stderr
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("renames", [True, False])
@pytest.mark.parametrize("killed", [True, False])
def test_an_interrupted_copy_is_no_checkpoint_and_the_next_clears_it(tmp_path, monkeypatch, renames, killed):
    def interrupt(*_):
        raise KeyboardInterrupt

    run, out = save(tmp_path / "run", {1: {"w": np.ones(300)}}), tmp_path / "to/out"
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: renames)
    with monkeypatch.context() as patch:
        patch.setattr(copying, "_verify", interrupt)
        if killed:
            patch.setattr(DiskLocation, "remove_files", lambda *_: None)
            patch.setattr(DiskLocation, "remove", lambda *_: None)
        assert ckpt("copy", run, out).returncode == 130
    assert any(path.name != "_UNFINISHED" for path in contents(out.parent)) == killed
    refusal("inspect", out)
    ckpt_json("copy", run, out)
    assert list(out.parent.iterdir()) == [out]
    assert ckpt_json("diff", run, out)["identical"]


def test_an_average_is_the_mean_rounded_once_whatever_the_chunks(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 104, 88)).astype(jnp.bfloat16)
    placed = [values[0], states.place(values[1], states.mesh_of((8,)), None, "x"), values[2]]
    steps = []
    for step, (w, cap) in enumerate(zip(placed, (5e-5, 2e-5, 1e-4), strict=True)):
        state = state_with(w) | {"params": {"w": w, "count": np.arange(2)}}
        steps.append(save(tmp_path, {step: state}, checkpoint_storage_concurrent_gb=cap) / str(step))
    assert len({checkpointing.open_checkpoint(x).leaves["params.w"].chunk_shape for x in steps}) == 3

    mean = values.astype(np.float64).mean(axis=0)
    for dtype, flags in ((jnp.bfloat16, ()), (np.float32, ("--dtype", "float32"))):
        ckpt_json("average", *reversed(steps), out := tmp_path / np.dtype(dtype).name / "mean", *flags)
        expected = {"params": {"w": mean.astype(dtype), "count": np.arange(2)}}
        states.assert_same(checkpointing.load(out), expected)
    assert ckpt_json("inspect", out)["metadata"] == {"average_of": list(map(str, steps))}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.array([1, n], np.int8),
        lambda n: np.array([1, n], jnp.float8_e4m3fn),
        lambda n: np.array([True, n == 1]),
        lambda n: n,
        lambda n: 2**70 + n,
        jax.random.key,
        str,
    ],
)
def test_what_has_no_mean_must_be_the_same_in_every_step(tmp_path, make):
    by_step = {
        step: {"params": {"codes": make(step // 3), "scale": np.full(2, 1.0 * step)}} for step in (1, 2, 3)
    }
    run = save(tmp_path / "run", by_step)
    assert "params/codes" in refusal("average", run / "1", run / "2", run / "3", tmp_path / "mean")
    ckpt_json("average", run / "1", run / "2", tmp_path / "mean")
    assert checkpointing.load(tmp_path / "mean")["params"]["scale"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_a_cast_turns_nothing_into_zeros_but_the_odd_weight(tmp_path, stored):
    stray = np.array([1e-10, 0, -0.0, *[0.02] * 2000], stored)
    run = save(
        tmp_path / "run",
        {1: {"params": {"w": stray}, "nu": stray}, 2: {"params": {"w": stray[:50]}}},
    )
    half = (tmp_path / "out", "--dtype", "float16")
    assert "nu holds values such as 1e-10, which are zero in float16" in refusal("copy", run / "1", *half)
    assert "params/w holds values" in refusal("copy", run / "2", *half)
    assert "params/w holds values" in refusal("average", run / "2", run / "2", *half)
    ckpt_json("copy", run / "1", *half, "--params-only")


def test_a_mean_may_round_to_zero_in_its_own_type(tmp_path):
    run = save(tmp_path, {step: {"w": np.array([6e-8 * step], np.float16)} for step in (0, 1)})
    ckpt_json("average", run / "0", run / "1", tmp_path / "mean")
    assert not checkpointing.load(tmp_path / "mean")["w"].any()


def test_steps_of_different_models_are_not_averaged(tmp_path):
    def saved(name, w, **config):
        checkpointing.save(
            tmp_path / name, {"w": w}, config={"rope_max_timescale": 1e4, "seed": name} | config
        )
        return tmp_path / name

    a, out = saved("a", np.ones(2)), tmp_path / "out"
    assert "w: float64[2] and float64[3]" in refusal("average", a, saved("b", np.ones(3)), out)
    assert "rope_max_timescale: 10000.0 and 5" in refusal(
        "average", a, saved("c", np.ones(2), rope_max_timescale=5), out
    )
    assert "scanned layers" in refusal("average", FIXTURES / "scanned", FIXTURES / "unscanned", out)
    assert "at least two steps" in refusal("average", a, tmp_path / "b")
    assert not out.exists()
    ckpt_json("average", a, saved("d", np.zeros(2)), out)
    assert checkpointing.load(out)["w"].tolist() == [0.5, 0.5]


@pytest.mark.slow
def test_neither_holds_a_whole_array(tmp_path):
    w = np.ones((2048, 4096), np.float32)
    run = save(tmp_path / "run", {1: {"w": w}, 2: {"w": w + 1}}, checkpoint_storage_concurrent_gb=2**-9)
    ckpt_json("copy", run, tmp_path / "imports are done")
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Verifying has a bound of its own, above this size.
            patch.setattr(copying, "_verify", lambda *_: None)
            ckpt_json("copy", run, tmp_path / "copy", "--dtype", "bfloat16")
            ckpt_json("average", run / "1", run / "2", tmp_path / "mean")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes / 2


@pytest.mark.slow
def test_copies_go_into_a_bucket_within_it_and_out_again(tmp_path, any_bucket):
    run = save(tmp_path / "run", {1: state_with(states.noise((600,)))})
    for source, out in (
        (run, f"{any_bucket}/a/1"),
        (f"{any_bucket}/a", f"{any_bucket}/b"),
        (f"{any_bucket}/b", tmp_path / "c"),
    ):
        ckpt_json("copy", source, out)
    assert ckpt_json("diff", run, tmp_path / "c")["identical"]
    assert checkpointing.open_checkpoint(tmp_path / "c").data_states() == [{"row": 1}]
