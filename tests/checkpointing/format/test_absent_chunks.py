"""Old Orbax steps that lack a chunk, through every way in."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

from MaxText import checkpointing
from MaxText.checkpointing import orbax
from MaxText.runtime.storage import locate
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, refusal
from tests.model import small
from tests.support.states import contents, files_in, restore

ARRAY = "params.params.token_embedder.embedding"


@pytest.fixture(scope="module")
def state():
    return {"params": jax.device_get(small.params(small.config())), "other": np.ones(2)}


def old_run(run, state, use_zarr3, use_ocdbt=False):
    """Steps 1 and 2, from before Orbax said that it stores every chunk. Step 2 loses one."""
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    tree = run / "1/default"
    ocp.Checkpointer(handler).save(tree, state)
    metadata = json.loads((tree / "_METADATA").read_text())
    del metadata["store_array_data_equal_to_fill_value"]
    (tree / "_METADATA").write_text(json.dumps(metadata))
    shutil.copytree(run / "1", run / "2")
    files = f"file://{run}/2/default/"
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files} if use_ocdbt else files).result()
    key = f"{ARRAY}/{'c/0/0' if use_zarr3 else '0.0'}"
    assert key in store
    del store[key]
    return run


def table(state):
    return state["params"]["params"]["token_embedder"]["embedding"]


def assert_every_way_in_refuses(run, state, out, words):
    def by_stand_in(args):
        with orbax.CheckpointManager(run, options=ocp.CheckpointManagerOptions(read_only=True)) as manager:
            manager.restore(2, args=args)

    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), state)
    transforms = {"other": ocp.Transform(original_key="other")}  # which Orbax's own handler applies
    for read in (
        lambda: checkpointing.load(run),
        lambda: restore(run, state, checkpoint_fallback=False),
        lambda: orbax.load(run / "2", state),
        lambda: by_stand_in(ocp.args.StandardRestore(state)),
        lambda: by_stand_in(ocp.args.PyTreeRestore(state, as_numpy, transforms=transforms)),
    ):
        with pytest.raises(checkpointing.UsageError, match=words):
            read()
    for command in (
        ("inspect", run, "--stats"),
        ("diff", run / "1", run / "2"),
        ("copy", run, out / "copy"),
        ("average", run / "1", run / "2", out / "mean"),
        ("export", run, out / "model", *UNSTATED),
    ):
        assert words in refusal(*command)
    assert not contents(out)


@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_it_is_damage_where_every_chunk_was_written(tmp_path, state, use_ocdbt):
    run = old_run(tmp_path / "run", state, use_zarr3=False, use_ocdbt=use_ocdbt)
    (run / "2/default/absent_chunks_are_zeros").touch()
    assert_every_way_in_refuses(run, state, tmp_path / "out", "token_embedder/embedding")
    assert [step["state"] for step in ckpt_json("verify", run, status=1)["steps"]] == ["good", "damaged"]
    assert restore(run, state).step == 1


def test_where_it_may_be_zeros_it_is_refused_until_the_user_says_so(tmp_path, state):
    run = old_run(tmp_path / "run", state, use_zarr3=True)
    marker = run / "2/default/absent_chunks_are_zeros"
    assert_every_way_in_refuses(run, state, tmp_path / "out", str(marker))
    assert [step["state"] for step in ckpt_json("verify", run, status=1)["steps"]] == ["good", "doubtful"]
    with pytest.raises(checkpointing.UsageError, match=marker.name):
        restore(run, state)
    assert checkpointing.load(run, {"other": np.zeros(2)}, partial=True)["other"].all()

    marker.touch()
    assert not table(restore(run, state).state).any()
    ckpt_json("copy", run, tmp_path / "copy")
    ckpt_json("average", tmp_path / "copy", run / "1", tmp_path / "mean")
    assert "Chunks are absent from" in ckpt("verify", tmp_path / "mean").stdout


def test_what_a_finished_index_lacks_was_zeros(tmp_path, state):
    assert not table(checkpointing.load(old_run(tmp_path, state, use_zarr3=True, use_ocdbt=True))).any()


@pytest.mark.slow
def test_an_index_in_a_bucket_with_no_marker_may_be_unfinished(tmp_path, state, bucket):
    old_run(tmp_path / "run", state, use_zarr3=True, use_ocdbt=True)
    for file in files_in(tmp_path / "run"):
        if file.name not in ("commit_success.txt", "_CHECKPOINT_METADATA"):
            (locate(bucket) / file.relative_to(tmp_path / "run").as_posix()).write_bytes(file.read_bytes())
    assert table(checkpointing.load(f"{bucket}/1")).any()
    with pytest.raises(checkpointing.UsageError, match="absent_chunks_are_zeros"):
        checkpointing.load(f"{bucket}/2")


def test_a_copy_keeps_format_1s_doubt_about_files_of_one_size(tmp_path):
    step = shutil.copytree(FIXTURES.parent / "format_1/1", tmp_path / "1")
    [file] = (step / "items/d").iterdir()
    shutil.copy(file, file.with_name("0" * 32))
    ckpt_json("copy", step, tmp_path / "copy")
    assert "changed places" in ckpt("verify", tmp_path / "copy").stdout
