"""`checkpoint_reuse_unchanged`: little is written, and no step depends on another."""

import errno
import itertools
import os
import shutil

import jax
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.arrays.checksums import checksum
from MaxText.checkpointing.directory import pins
from MaxText.checkpointing.format.manifest import Item, ItemKind
from MaxText.checkpointing.restoring.verify import Verification
from MaxText.checkpointing.saving.items import Declared
from MaxText.runtime.storage import locate
from tests.support.scenarios import Scenarios
from tests.support.states import (
    abstract,
    assert_holds,
    assert_same,
    bytes_written,
    damage_value,
    files_in,
    finite_noise,
    manager,
    mesh_of,
    noise,
    place,
    restore,
)

FROZEN = [noise((100_000,), seed=number) for number in range(10)]
BYTES = 4_040_000
REUSE = {"checkpoint_reuse_unchanged": True, "async_checkpointing": False}


def state_at(step):
    """Each frozen array has a small one beside it that trains."""
    layers = enumerate(FROZEN)
    return {f"layer{n}": {"base": base, "lora": finite_noise((1000,), seed=(step, n))} for n, base in layers}


def shares_written(folder, steps, state_at=state_at, written=bytes_written, **options):
    """Resumes, saves the steps, and returns how much of the state each save wrote."""
    shares = []
    with manager(folder, **REUSE | options) as saver:
        saver.restore(state_at(0))
        for step in steps:
            before = written()
            saver.save(step, state_at(step))
            shares.append((written() - before) / BYTES)
    return shares


def whole_saves(shares):
    assert all(share < 0.05 or share > 0.95 for share in shares), shares
    return [number for number, share in enumerate(shares) if share > 0.95]


def inodes(step):
    return {file.stat().st_ino for file in files_in(step)}


def size_of(step):
    return sum(locate(step).files().values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_checkpoints_to_keep": 2},
        {"checkpoint_storage_use_ocdbt": False},
        {"checkpoint_compression": True},
        {"checkpoint_storage_concurrent_gb": 0.005},  # many files
    ],
    ids=str,
)
def test_after_two_whole_steps_little_is_written_even_across_a_resume(tmp_path, options):
    shares = shares_written(tmp_path, range(5), **options) + shares_written(tmp_path, range(5, 8), **options)
    assert whole_saves(shares) == [0, 1]
    assert not inodes(tmp_path / "7") & inodes(tmp_path / "6")
    assert size_of(tmp_path / "7") < 1.03 * BYTES
    for step in (7, 6):
        assert_same(checkpointing.load(tmp_path / str(step), state_at(0)), state_at(step))
        assert Verification(locate(tmp_path) / str(step)).run() == []


def test_on_a_bucket_the_server_copies(any_bucket, monkeypatch):
    kind, sizes = type(locate(any_bucket)), []

    def create(file, parts, create=kind.create):
        sizes.append(len(data := b"".join(parts)))
        create(file, [data])

    monkeypatch.setattr(kind, "create", create)
    options = {"written": lambda: sum(sizes), "max_num_checkpoints_to_keep": 2}
    shares = shares_written(any_bucket, range(3), **options) + shares_written(any_bucket, [3], **options)
    assert whole_saves(shares) == [0, 1]
    assert locate(any_bucket).children() == ["2", "3", "_launches"]
    for step in (2, 3):
        assert_same(checkpointing.load(f"{any_bucket}/{step}", state_at(0)), state_at(step))


@pytest.mark.parametrize(
    ("options", "whole"),
    [({"max_num_checkpoints_to_keep": 1}, [0]), ({"checkpoint_keep_period": 4}, [0, 1])],
    ids=str,
)
def test_whatever_is_kept_the_two_newest_steps_share_nothing(tmp_path, options, whole):
    shares = []
    for step in range(7):
        shares += shares_written(tmp_path, [step], **options)
        newest, *older = sorted((x for x in tmp_path.iterdir() if x.name.isdigit()), reverse=True)
        assert not (older and inodes(newest) & inodes(older[0]))
    assert whole_saves(shares) == whole


@pytest.mark.parametrize("how", ["rewind", "delete"])
def test_the_two_steps_that_have_become_the_newest_share_nothing(tmp_path, how):
    def shared():
        older, newer = ({x.stat().st_ino for x in files_in(tmp_path / step)} for step in ("0", "2"))
        return older & newer

    shares_written(tmp_path, range(3))
    assert shared()
    if how == "rewind":
        shares_written(tmp_path, [3])
        shutil.rmtree(tmp_path / "1")
        checkpointing.rewind(tmp_path, 2)
    else:
        with manager(tmp_path) as saver:
            saver.delete(1)
    assert not shared()
    assert_same(restore(tmp_path, state_at(0)).state, state_at(2))


def test_a_new_step_outlives_a_purge_of_old_files(tmp_path):
    shares_written(tmp_path, range(2))
    for file in files_in(tmp_path):
        os.utime(file, (0, 0))
    assert shares_written(tmp_path, [2])[0] < 0.05
    assert all(file.stat().st_mtime for file in files_in(tmp_path / "2"))


def test_an_error_before_the_step_is_begun_reaches_a_users_own_handler(tmp_path, monkeypatch):
    class Note:
        """As an Orbax handler does, it waits for its folder."""

        def start_saving(self, folder, begun):
            self.told = begun.exception(60)
            return lambda: None

        def finalize(self, folder):
            pass

    def stale(step):
        raise OSError(errno.ESTALE, "Stale file handle")

    with manager(tmp_path, max_num_checkpoints_to_keep=1, **REUSE) as saver:
        saver.save(0, state_at(0))
        monkeypatch.setattr(pins, "is_pinned", stale)
        with pytest.raises(checkpointing.StorageError, match="Stale file handle"):
            saver.save(1, state_at(1), items={"note": Declared(Item(ItemKind.FILES), note := Note())})
    assert isinstance(note.told, checkpointing.StorageError)


def test_a_pinned_step_counts_as_a_fallback(tmp_path):
    shares_written(tmp_path, range(2), max_num_checkpoints_to_keep=1)
    (tmp_path / "1" / pins.FILE).touch()
    shares_written(tmp_path, [2], max_num_checkpoints_to_keep=1)
    assert_same(checkpointing.load(tmp_path / "1", state_at(0)), state_at(1))
    assert not inodes(tmp_path / "1") & inodes(tmp_path / "2")


@pytest.mark.parametrize("resumes_from", ["local", "durable"])
def test_the_local_tier_reuses_too(tmp_path, resumes_from):
    local = {
        "enable_emergency_checkpoint": True,
        "local_checkpoint_directory": str(tmp_path / "local"),
        "local_checkpoint_period": 2,
        "checkpoint_period": 5,
        "save_checkpoint_on_start": False,
    }
    steps = [0, 2, 4, 5] if resumes_from == "durable" else [0, 2, 4]
    shares = shares_written(tmp_path / "run", steps, **local)[:3]
    shares += shares_written(tmp_path / "run", [6, 8], **local)
    assert whole_saves(shares) == [0]
    assert len(list((tmp_path / "local").iterdir())) == 1
    assert_same(restore(tmp_path / "run", state_at(0), **local).state, state_at(8))


@pytest.mark.slow
@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_stock_orbax_reads_a_step_whose_sources_are_gone(tmp_path, use_ocdbt):
    import orbax.checkpoint as ocp

    shares = shares_written(tmp_path / "run", range(5), checkpoint_storage_use_ocdbt=use_ocdbt)
    assert whole_saves(shares) == [0, 1]
    shutil.copytree(tmp_path / "run/4", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "copy/items"), state_at(4))


def with_same_crc(array):
    """Adds a multiple of CRC-32C's polynomial."""
    changed = array.copy()
    changed.view(np.uint8)[40:45] ^= np.frombuffer((0x105EC76F1).to_bytes(5, "little"), np.uint8)
    assert checksum(changed) == checksum(array)
    return changed


def with_one_bit(array):
    changed = array.copy()
    changed.view(np.uint32)[0] ^= 1 << 31  # -0.0 becomes 0.0, which compares equal
    return changed


@pytest.mark.parametrize(
    "change",
    [with_one_bit, with_same_crc, lambda x: x.view(np.int32), lambda x: x.reshape(2, -1), lambda x: "text"],
)
@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_no_change_is_missed(tmp_path, change, use_ocdbt):
    with manager(tmp_path, **REUSE, checkpoint_storage_use_ocdbt=use_ocdbt) as saver:
        states = [state_at(step) for step in range(6)]
        states[3]["layer4"]["base"] = change(FROZEN[4])
        states[4]["added"] = noise((5,))  # which renumbers all chunks
        for step, state in enumerate(states):
            saver.save(step, state)
    for step, state in enumerate(states):
        assert_same(checkpointing.load(tmp_path / str(step), state), state)


def test_arrays_that_begin_or_cease_to_change_leave_no_dead_weight(tmp_path):
    def thawing(step):
        """Every other base trains from step 4 to step 7."""
        state = state_at(step)
        for number in range(0, 10, 2) if step >= 4 else ():
            state[f"layer{number}"]["base"] = noise((100_000,), seed=(min(step, 7), number))
        return state

    shares = shares_written(tmp_path, range(13), thawing)
    assert max(shares[6:8]) < 0.55
    assert max(shares[-2:]) < 0.05
    assert max(size_of(tmp_path / str(step)) for step in range(13)) < 1.03 * BYTES
    assert_same(restore(tmp_path, thawing(0)).state, thawing(12))


def test_a_rotten_file_leaves_the_previous_step_and_is_not_passed_on_after_the_resume(tmp_path, caplog):
    shares_written(tmp_path, range(5))
    damage_value(tmp_path / "4", FROZEN[3])
    with manager(tmp_path, **REUSE) as saver:
        assert_same(saver.restore(state_at(0)).state, state_at(3))
        saver.save(4, state_at(4))
    assert "is damaged (its checksum does not match), so its arrays are written anew" in caplog.text
    assert_same(checkpointing.load(tmp_path / "4", state_at(0)), state_at(4))


@pytest.mark.parametrize(("harm", "within"), [("rot", 16), ("cut", 2), ("lose", 2), ("table", 2)])
def test_a_running_job_notices_damage_to_what_it_reuses(tmp_path, harm, within):
    with manager(tmp_path, **REUSE, max_num_checkpoints_to_keep=2) as saver:
        for step in range(4):
            saver.save(step, state_at(step))
        largest = max(files_in(tmp_path / "3"), key=os.path.getsize)
        {
            "rot": lambda: damage_value(tmp_path / "3", FROZEN[3]),
            "cut": lambda: os.truncate(largest, BYTES - 100_000),
            "lose": largest.unlink,
            "table": (tmp_path / "3/items/_CHUNKS").unlink,
        }[harm]()
        for step in range(4, 4 + within):
            saver.save(step, state_at(step))
    for good in (step - 1, step):
        assert_same(checkpointing.load(tmp_path / str(good), state_at(0)), state_at(good))


def test_without_links_or_with_other_settings_all_is_written(tmp_path, monkeypatch, caplog):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    steps = itertools.count()
    for other in ({"checkpoint_compression": True}, {"checkpoint_reuse_unchanged": False}, {}):
        assert whole_saves(shares_written(tmp_path, itertools.islice(steps, 2), **other)) == [0, 1]
    assert whole_saves(shares_written(tmp_path, [6], checkpoint_storage_use_ocdbt=False)) == [0]
    monkeypatch.setattr(os, "link", refuse)
    assert whole_saves(shares_written(tmp_path, [7, 8, 9])) == [0, 1, 2]
    assert caplog.text.count("could not be linked or copied (Function not implemented)") == 1
    for step in range(10):
        assert_same(checkpointing.load(tmp_path / str(step), state_at(0)), state_at(step))


scenarios = Scenarios()


@scenarios
def each_host_reuses_its_own_files_and_another_mesh_starts_anew(folder):
    def spread(mesh, *spec):
        def state(step):
            return {"base": place(base, mesh, *spec), "lora": place(finite_noise((2500,), seed=step), mesh)}

        return state

    base, mesh = noise((1000, 1000)), mesh_of((2, 2))
    shares = shares_written(folder, range(4), spread(mesh, "x", "y"))
    shares += shares_written(folder, [4], spread(mesh, "x", "y"))
    shares += shares_written(folder, range(5, 8), spread(mesh, None, "x"))
    assert [share > 0.45 for share in shares] == [True, True, False, False, False, True, True, False], shares
    assert max(share for share in shares if share < 0.45) < 0.025
    for step in (4, 7):
        template = {"base": abstract(base, mesh, "y"), "lora": jax.ShapeDtypeStruct((2500,), np.float32)}
        loaded = checkpointing.load(folder / str(step), template)
        assert_holds(loaded["base"], base)
        assert_holds(loaded["lora"], finite_noise((2500,), seed=step))


test_on_two_hosts = pytest.mark.slow(scenarios.test(__file__, processes=2, devices=2))

if __name__ == "__main__":
    scenarios.main()
