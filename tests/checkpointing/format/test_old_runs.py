"""Runs that earlier releases of Orbax and Flax wrote. tests/fixtures/old_runs/write.py made them."""

import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from MaxText import checkpointing
from MaxText.checkpointing import orbax
from MaxText.checkpointing.restoring.verify import Verification
from MaxText.runtime.storage import locate
from tests.fixtures.old_runs import write
from tests.support.states import assert_same, contents, files_in, manager, restore

FIXTURES = pathlib.Path(write.__file__).parent
RUNS = [f"orbax-{release}/{run}" for release in write.RELEASES for run in ("default", "items", "flax")]
RUNS.append("orbax-0.6.4/flax_file")
WITHOUT_INDEX = "orbax-0.2.3/items"


def expected(run):
    return write.state() | ({"name": "old"} if run.endswith("default") else {})


def blank(run):
    return jax.tree.map(lambda leaf: leaf * 0, expected(run))


def copy(run, folder):
    for file in files_in(FIXTURES / run):
        (locate(folder) / file.relative_to(FIXTURES / run).as_posix()).write_bytes(file.read_bytes())
    return folder


@pytest.mark.parametrize("run", RUNS)
def test_an_old_run_is_resumed_exactly_and_goes_on(tmp_path, run):
    with manager(copy(run, tmp_path), max_num_checkpoints_to_keep=1) as resumed:
        restored = resumed.restore(blank(run))
        assert restored.step == 100
        assert_same(restored.state, expected(run))
        assert restored.state["params"]["w"].sharding == expected(run)["params"]["w"].sharding
        assert resumed.save(101, restored.state)
    assert restore(tmp_path, blank(run)).step == 101
    assert not Verification(restored.location).run()
    as_stored = checkpointing.load(restored.location)
    for got, want in zip(jax.tree.leaves(as_stored), jax.tree.leaves(expected(run)), strict=True):
        assert (np.asarray(got).dtype, np.asarray(got).tobytes()) == (
            np.asarray(want).dtype,
            np.asarray(want).tobytes(),
        )


@pytest.mark.parametrize("release", write.RELEASES)
def test_the_program_that_wrote_an_old_run_resumes_it_on_the_stand_in(tmp_path, release):
    options = ocp.CheckpointManagerOptions(
        step_prefix="model", step_format_fixed_length=6, best_fn=lambda metrics: metrics["loss"]
    )
    with orbax.CheckpointManager(copy(f"orbax-{release}/items", tmp_path / "a"), options=options) as old:
        assert (old.best_step(), old.metrics(100)) == (100, {"loss": 0.25})
        args = ocp.args.Composite(state=ocp.args.StandardRestore(blank("")), notes=ocp.args.JsonRestore())
        restored = old.restore(100, args=args)
        assert_same(dict(restored), {"state": expected(""), "notes": {"epoch": 3}})
        assert set(old.restore(100)) == {"state", "notes", "metrics"}
    with orbax.CheckpointManager(copy(f"orbax-{release}/default", tmp_path / "b")) as old:
        restored = old.restore(None, args=ocp.args.StandardRestore(blank("default")))
        assert_same(restored, expected("default"))


def test_flaxs_file_keeps_every_kind_of_leaf_and_arrays_that_it_has_split(tmp_path, monkeypatch):
    state = {
        "split": np.arange(600, dtype=np.int16).reshape(20, 30),
        "plain": [True, 2**63 + 1, 1 + 2j, np.float16(3), np.zeros((0, 2)), np.array(4, np.int8), "text"],
    }
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 256)
    monkeypatch.setattr("MaxText.checkpointing.format.stock.old_layouts._MOST_CHUNK_BYTES", 50)
    (tmp_path / "checkpoint_7").write_bytes(serialization.to_bytes(state))
    restored = checkpointing.load(tmp_path)
    assert restored["plain"].pop("1") == state["plain"][1]
    assert_same(restored["split"], state["split"])
    assert_same(list(restored["plain"].values()), state["plain"][:1] + state["plain"][2:])


@pytest.mark.parametrize(
    ("run", "file"),
    [("orbax-0.4.3/default", "100/default/checkpoint"), ("orbax-0.6.4/flax_file", "checkpoint_100")],
)
def test_a_msgpack_file_that_is_cut_short_is_damage(tmp_path, run, file):
    file = copy(run, tmp_path) / file
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(checkpointing.DamageError, match=f"{file.name} cannot be understood"):
        restore(tmp_path, blank(run))


def in_msgpack(tree):
    def lay_out(step):
        (step / "state").mkdir(parents=True)
        (step / "state/checkpoint").write_bytes(msgpack.packb(tree))

    return lay_out


def bare_arrays(step):
    shutil.copytree(FIXTURES / WITHOUT_INDEX / "model_000100/state/params.w", step / "w")


def tensorflow(step):
    step.mkdir()
    (step / "checkpoint").write_text('model_checkpoint_path: "ckpt-2"\n')


def own_type_handler(step):
    copy("orbax-0.6.4/flax/checkpoint_100", step)
    metadata = json.loads((step / "_METADATA").read_text())
    metadata["tree_metadata"]["('rate',)"]["value_metadata"]["value_type"] = "Fraction"
    (step / "_METADATA").write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("lay_out", "reason"),
    [
        (in_msgpack({"w": {"driver": "zarr", "kvstore": {"driver": "file", "path": "w"}}}), "T5X"),
        (in_msgpack({"w": "//GDAPlaceholder:w"}), "arrays that span hosts"),
        (in_msgpack({"w": b"raw"}), "w is a bytes"),
        (bare_arrays, "no file that says which tree"),
        (tensorflow, "not a msgpack file"),
        (own_type_handler, "type handler for Fraction"),
    ],
)
def test_a_layout_that_we_do_not_read_is_named_and_never_called_damage(tmp_path, lay_out, reason):
    with manager(tmp_path) as older:
        older.save(1, {"w": jnp.ones(2)})
    lay_out(tmp_path / "2")
    before = contents(tmp_path / "2")
    with pytest.raises(
        checkpointing.UsageError, match=f"layout that cannot be read here: .*{reason}"
    ) as caught:
        restore(tmp_path, {"w": jnp.ones(2)})
    assert not isinstance(caught.value, checkpointing.DamageError)
    assert "damage" not in str(caught.value).replace(str(tmp_path), "")
    assert contents(tmp_path / "2") == before


@pytest.mark.slow
@pytest.mark.parametrize("run", [WITHOUT_INDEX, "orbax-0.4.3/default", "orbax-0.6.4/flax", RUNS[-1]])
def test_an_old_run_that_was_copied_into_a_bucket_is_resumed(any_bucket, run):
    assert_same(restore(copy(run, any_bucket), blank(run)).state, expected(run))


@pytest.mark.slow
def test_a_step_in_a_bucket_with_no_marker_and_absent_chunks_stops_the_launch(bucket):
    step = locate(copy(WITHOUT_INDEX, bucket)) / "model_000100"
    (step / "state/params.w/1.0").remove_file()
    with pytest.raises(checkpointing.DamageError, match="params/w"):
        restore(bucket, blank(""))
