"""Damage gives the exact state or a detected fault, and then the newest good step."""

import dataclasses
import errno
import itertools
import json
import random
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import DamageError
from MaxText.checkpointing.arrays.checksums import checksum
from MaxText.checkpointing.format.native import read_manifest
from MaxText.checkpointing.format.range_reader import reading
from MaxText.runtime.storage import DiskLocation, locate, tensorstores
from tests.support.states import (
    Position,
    assert_same,
    contents,
    damage_value,
    files_in,
    flip_bit,
    manager,
    noise,
    restore,
    save,
)


def state_at(step):
    return {"big": noise((40, 40), seed=step), "small": jnp.full(2, step), "name": f"step {step}", "n": step}


def run_with_three_steps(folder, **options):
    with manager(folder, **options) as saver:
        for step in (1, 2, 3):
            saver.save(step, state_at(step), Position({"at": step}))


@pytest.mark.parametrize(
    "options", [{}, {"checkpoint_storage_use_ocdbt": False, "checkpoint_compression": True}], ids=str
)
def test_no_damage_to_any_file_gives_other_values(tmp_path, options):
    run_with_three_steps(tmp_path, **options)
    dice, harmless = random.Random(0), set()
    for file in files_in(tmp_path / "3"):
        good = file.read_bytes()
        for fault in ["delete", "empty", "truncate", "append", *["flip"] * 8]:
            if fault == "delete":
                file.unlink()
            elif fault == "flip":
                flip_bit(file, dice.randrange(len(good)), dice.randrange(8))
            else:
                file.write_bytes(
                    {"empty": b"", "truncate": good[: len(good) // 2], "append": good + b" "}[fault]
                )
            restored = restore(tmp_path, state_at(0), position := Position(), read_only=True)
            assert restored.step in (2, 3), (file, fault)
            assert_same(restored.state, state_at(restored.step))
            assert position.state == {"at": restored.step}
            if restored.step == 3:
                harmless.add(file.relative_to(tmp_path / "3").as_posix())
            file.write_bytes(good)
    # We do not read zarr.json, and OCDBT's data files hold some bytes that nothing points to.
    assert {name for name in harmless if "/d/" not in name and "zarr.json" not in name} == {
        "commit_success.txt"
    }


def test_a_damaged_step_is_set_aside_and_its_number_saved_again(tmp_path, caplog):
    run_with_three_steps(tmp_path)
    damage_value(tmp_path / "3", state_at(3)["big"])
    shutil.rmtree(tmp_path / "2/iter")
    damaged = sorted(contents(tmp_path / "3").values())
    with manager(tmp_path) as saver:
        assert saver.restore(state_at(0), Position()).step == 1
        assert saver.save(3, state_at(3))
    assert saver.all_steps() == [1, 3]
    second, third = sorted((tmp_path / "set_aside").iterdir())
    assert second.name.startswith("2.damaged.")
    assert sorted(contents(third).values()) == damaged
    assert "big (chunk big/c/0/0): its checksum does not match" in caplog.text
    assert f"Falling back to step 1 from the damaged step 3, which was set aside as {third}" in caplog.text


def test_if_no_step_is_good_every_start_stops_and_nothing_moves(tmp_path):
    run_with_three_steps(tmp_path)
    for step in "123":
        (tmp_path / step / "_MANIFEST.json").unlink()
    for _ in range(2):
        with pytest.raises(
            DamageError, match=r"(?s)Every step .* is damaged.*step 1: _MANIFEST.json is missing"
        ):
            restore(tmp_path, state_at(0))
    assert not (tmp_path / "set_aside").exists()


def test_without_fallback_or_with_an_exact_step_damage_stops_at_once(tmp_path):
    run_with_three_steps(tmp_path)
    flip_bit(tmp_path / "3/items/_strings.json")
    with pytest.raises(DamageError, match=r"Step 3 .* is damaged: items/_strings.json"):
        restore(tmp_path, state_at(0), checkpoint_fallback=False)
    with manager(tmp_path) as restorer, pytest.raises(DamageError):
        restorer.restore(state_at(0), step=3)
    assert not (tmp_path / "set_aside").exists()


@pytest.mark.parametrize("name", ["_MANIFEST.json", "items/ocdbt.process_0"])
def test_storage_that_fails_is_not_damage(tmp_path, name):
    run_with_three_steps(tmp_path)
    path = tmp_path / "3" / name
    path.rename(tmp_path / "away")
    path.symlink_to(path)  # "too many levels of symbolic links", which even root cannot get past
    with pytest.raises(checkpointing.StorageError):
        restore(tmp_path, state_at(0))
    assert not (tmp_path / "set_aside").exists()


@pytest.mark.parametrize("method", ["read_bytes", "read_into"])
@pytest.mark.parametrize("fault", ["flip", "ENODEV"])
def test_a_fault_in_transit_sets_no_step_aside(tmp_path, monkeypatch, method, fault):
    run_with_three_steps(tmp_path)
    read, spoiled = getattr(DiskLocation, method), set()

    def unreliable(file, *args):
        result = read(file, *args)
        if file in spoiled or not str(file).startswith(str(tmp_path / "3")):
            return result
        spoiled.add(file)
        if fault == "ENODEV":
            raise OSError(errno.ENODEV, "No such device")
        if method == "read_bytes":
            return result[:-1] + bytes([result[-1] ^ 1])
        args[1][0][0] ^= 1
        return result

    monkeypatch.setattr(DiskLocation, method, unreliable)
    assert_same(restore(tmp_path, state_at(0), Position()).state, state_at(3))
    assert spoiled


def test_a_later_releases_field_is_not_damage_and_an_edit_is(tmp_path):
    run_with_three_steps(tmp_path)
    file = tmp_path / "3/_MANIFEST.json"
    sealed = file.read_bytes()
    file.write_text(json.dumps({**json.loads(sealed), "note": "by hand"}, indent=2))
    assert restore(tmp_path, state_at(0), read_only=True).step == 2
    content = {**json.loads(sealed), "crc32c": "00000000", "from a later release": 1}
    content["leaves"][0]["new"] = content["items"]["items"]["new"] = 1
    blank = json.dumps(content).encode()
    file.write_bytes(blank.replace(b"00000000", b"%08x" % checksum(blank), 1))
    assert restore(tmp_path, state_at(0)).step == 3


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_data_file_that_holds_anothers_bytes_is_damage(tmp_path, use_ocdbt):
    options = {"checkpoint_storage_use_ocdbt": use_ocdbt, "checkpoint_storage_concurrent_gb": 2**-14}
    for step in (1, 2):
        save(tmp_path, [noise((2048,), seed=2 * step + leaf) for leaf in range(2)], step, **options)
    old, new = (
        [x for x in files_in(tmp_path / step) if {"c", "ocdbt.process_0"} & set(x.parts)] for step in "12"
    )
    assert len(new) > 1
    for file, other in itertools.product(new, old + new):
        good = file.read_bytes()
        if other != file:
            file.write_bytes(other.read_bytes())
            with pytest.raises(DamageError, match="belongs to another save, or to another place"):
                checkpointing.load(tmp_path)
            file.write_bytes(good)


def test_a_transient_read_error_is_retried_and_a_refusal_is_not():
    failures = [OSError(errno.ESTALE, "stale"), ValueError("UNKNOWN: no [os_error_code='5']")]

    def read():
        with tensorstores.os_errors():
            if failures:
                raise failures.pop()
        return "bytes"

    assert reading("a file", read) == "bytes"
    failures.append(PermissionError(errno.EACCES, "denied"))
    with pytest.raises(checkpointing.StorageError, match="denied"):
        reading("a file", read)


def test_a_model_that_does_not_fit_and_a_newer_format_set_nothing_aside(tmp_path):
    run_with_three_steps(tmp_path)
    with pytest.raises(checkpointing.MismatchError):
        restore(tmp_path, {"other": 1})
    file = tmp_path / "3/_MANIFEST.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 4}))
    with pytest.raises(
        checkpointing.UsageError, match="has format version 4, and this release reads up to version 3"
    ):
        restore(tmp_path, state_at(0))
    assert not (tmp_path / "set_aside").exists()


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"shape": (2**40, 2**40)}, "big claims to be float32"),
        ({"chunk_shape": (2**20, 2**20)}, "in chunks of"),
        ({"shape": (2**20, 2**20), "chunk_shape": (1, 1)}, "claims"),
        ({"dtype": "object"}, "claims"),
        ({"keys": ("../../2/items/big",)}, "not usable as a name"),
        ({"files": {"../2/iter/metadata": 0}}, "outside the step"),
        ({"files": {"/etc/hostname": 0}}, "outside the step"),
    ],
    ids=str,
)
def test_absurd_metadata_is_refused_even_with_a_good_checksum(tmp_path, claim, message):
    run_with_three_steps(tmp_path)
    manifest = read_manifest(locate(tmp_path / "3"))
    changes = claim if "files" in claim else {"leaves": [dataclasses.replace(manifest.leaves[0], **claim)]}
    (tmp_path / "3/_MANIFEST.json").write_bytes(dataclasses.replace(manifest, **changes).encode())
    with pytest.raises(DamageError, match=message):
        checkpointing.describe(tmp_path / "3")


def test_a_step_under_the_wrong_number_is_not_resumed(tmp_path):
    run_with_three_steps(tmp_path)
    (tmp_path / "1").rename(tmp_path / "9")
    restored = restore(tmp_path, state_at(0))
    assert restored.step == 3
    assert np.array_equal(restored.state["small"], [3, 3])


def test_a_restore_that_fails_leaves_the_iterator_where_it_was(tmp_path):
    run_with_three_steps(tmp_path)
    damage_value(tmp_path / "3", state_at(3)["big"])
    with pytest.raises(DamageError):
        restore(tmp_path, state_at(0), position := Position("fresh"), checkpoint_fallback=False)
    assert position.state == "fresh"
