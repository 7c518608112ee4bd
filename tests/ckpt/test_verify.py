import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText.checkpointing.restoring import verify
from tests.ckpt.tool import FIXTURES, ckpt, ckpt_json, copy_of_maxtext_run, save
from tests.support import states
from tests.support.states import flip_bit

STATE = {name: states.noise((32, 64), seed=seed) for seed, name in enumerate("abc")}
IN_FOUR_CHUNKS = {"checkpoint_storage_concurrent_gb": 16 * 2048 / 2**30}


def spoil(step, values):
    """Flips a bit of these values, wherever they are stored, and returns the file's path in the step."""
    [file] = [file for file in step.rglob("*") if file.is_file() and values.tobytes() in file.read_bytes()]
    flip_bit(file, file.read_bytes().index(values.tobytes()))
    return file.relative_to(step).as_posix()


def damage(path):
    [step] = ckpt_json("verify", path, status=1)["steps"]
    return {(found["file"], found["leaf"]) for found in step["damage"]}


@pytest.mark.parametrize(
    "options", [{}, {"checkpoint_storage_use_ocdbt": False, "checkpoint_compression": True}]
)
def test_a_sound_step_is_good_however_it_is_named(tmp_path, options):
    save(tmp_path, {3: STATE}, **options)
    good = f"{tmp_path}/3 is good: every checksum matches (3 arrays, 24.0 KiB).\n"
    for path in (tmp_path, tmp_path / "3", tmp_path / "3/items"):
        result = ckpt("verify", path)
        assert (result.returncode, result.stdout) == (0, good)


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_every_damaged_file_and_leaf_is_named(tmp_path, use_ocdbt):
    step = save(tmp_path, {3: STATE}, checkpoint_storage_use_ocdbt=use_ocdbt, **IN_FOUR_CHUNKS) / "3"
    expected = {(spoil(step, STATE[name][row]), name) for name, row in (("a", 0), ("a", 31), ("c", 9))}
    flip_bit(step / "iter/metadata", 3)
    (step / "items/_sharding").unlink()
    (step / "commit_success.txt").unlink()
    expected |= {(file, None) for file in ("iter/metadata", "items/_sharding", "commit_success.txt")}

    assert damage(step) == expected
    printed = ckpt("verify", step).stdout
    assert all(file in printed for file, _ in expected)


def test_a_changed_or_missing_array_header_is_found_though_we_never_read_it(tmp_path):
    step = save(tmp_path, {3: STATE}, checkpoint_storage_use_ocdbt=False) / "3"
    header = step / "items/a/zarr.json"
    header.write_text(header.read_text().replace("float32", "int32"))
    (step / "items/b/zarr.json").unlink()
    assert damage(step) == {("items/a/zarr.json", "a"), ("items/b/zarr.json", "b")}


@pytest.mark.parametrize("harm", [lambda file: flip_bit(file, 20), lambda file: file.unlink()])
@pytest.mark.parametrize("pattern", ["items/d/*", "items/manifest.ocdbt"])
def test_a_damaged_index_is_blamed_for_the_leaves_below_it(tmp_path, pattern, harm):
    step = save(tmp_path, {3: STATE}) / "3"
    [file] = step.glob(pattern)
    harm(file)
    name = file.relative_to(step).as_posix()
    assert damage(step) - {(name, None)} == {(name, leaf) for leaf in STATE}


def test_a_truncated_data_file_is_named(tmp_path):
    step = save(tmp_path, {3: STATE}) / "3"
    name = spoil(step, STATE["b"])
    (step / name).write_bytes(b"short")
    assert (name, "b") in damage(step)


@pytest.mark.parametrize("harm", [lambda file: flip_bit(file, 200), lambda file: file.unlink()])
def test_a_damaged_manifest_does_not_hide_a_damaged_chunk(tmp_path, harm):
    step = save(tmp_path, {3: STATE}) / "3"
    harm(step / "_MANIFEST.json")
    assert damage(step) == {("_MANIFEST.json", None)}
    name = spoil(step, STATE["b"])
    assert damage(step) == {("_MANIFEST.json", None), (name, "b")}


def test_a_run_is_verified_step_by_step(tmp_path):
    save(tmp_path, dict.fromkeys((1, 2, 3), STATE))
    spoil(tmp_path / "1", STATE["a"])
    (tmp_path / "3").rename(tmp_path / "4")
    found = ckpt_json("verify", tmp_path, status=1)["steps"]
    assert [step["state"] for step in found] == ["damaged", "good", "damaged"]
    assert ckpt("verify", tmp_path).stdout.endswith("is that of step 3\n2 of 3 steps are damaged.\n")


def test_a_step_that_retention_deletes_meanwhile_is_not_damage(tmp_path, monkeypatch):
    run = verify.Verification.run
    monkeypatch.setattr(
        verify.Verification, "run", lambda self, *a: shutil.rmtree(self.location.path) or run(self, *a)
    )
    [step] = ckpt_json("verify", save(tmp_path, {1: STATE}))["steps"]
    assert step["state"] == "deleted"


def test_a_foreign_checkpoint_is_said_to_have_no_checksums_and_what_cannot_be_read_is_named(tmp_path):
    result = ckpt("verify", FIXTURES / "unscanned")
    assert (result.returncode, "no checksums to check" in result.stdout) == (0, True)

    step = copy_of_maxtext_run(tmp_path) / "20"
    largest = max(step.glob("items/ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)
    largest.unlink()
    (step / "iter/process_0-of-1.json").write_text("{")
    found = damage(step)
    assert {file for file, _ in found} == {largest.relative_to(step).as_posix(), "iter"}
    assert len(found) > 3


def test_a_lost_chunk_of_plain_zarr2_is_named(tmp_path):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    checkpointer.save(tmp_path / "tree", {"a": np.ones((2, 2)), "b": np.ones(3)})
    (tmp_path / "tree/a/0.0").unlink()
    assert damage(tmp_path / "tree") == {("a/0.0", "a")}
