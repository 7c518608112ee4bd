"""Nothing in a run's folder is deleted, moved or stopped on a guess, and no run starts afresh on one."""

import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import DamageError, MismatchError, SupersededError, UsageError
from MaxText.checkpointing.directory import listing
from tests.support.states import contents, files_in, manager, restore, save

STATE = {"w": jnp.arange(4.0)}


def saved(folder, steps, **options):
    with manager(folder, **options) as saver:
        for step in steps:
            saver.save(step, STATE)


def purge(folder):
    for file in files_in(folder):
        file.unlink()


def write(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("theirs")


@pytest.mark.parametrize(
    ("arrange", "named"),
    [
        (lambda run: (run / "100").symlink_to(run / "unmounted"), "100 is a link to nowhere"),
        (lambda run: (saved(run, [100]), purge(run / "100")), "step 100: it holds no files|100 is empty"),
        (lambda run: (saved(run, [100]), purge(run)), "100 is empty; a cleaner"),
        (lambda run: write(run / "checkpoint-500/model.safetensors"), "checkpoint-500 is in a format"),
        (lambda run: write(run / "ckpt_7.pt"), "ckpt_7.pt is in a format"),
        (lambda run: saved(run / "checkpoints", [3]), "checkpoints holds steps; name that folder"),
        (lambda run: checkpointing.save(run / "latest", STATE), "latest is a checkpoint, but not named"),
        (lambda run: (run.rmdir(), checkpointing.save(run, STATE)), "is itself a checkpoint"),
    ],
    ids=["link", "purged", "all purged", "safetensors", "torch", "parent", "latest", "a step"],
)
@pytest.mark.parametrize("read_only", [False, True])
def test_what_looks_like_a_checkpoint_is_no_fresh_start(tmp_path, arrange, named, read_only):
    (run := tmp_path / "run").mkdir()
    arrange(run)
    before = {path: data for path, data in contents(run).items() if "_launches" not in path.parts}
    with pytest.raises(UsageError, match=named):
        restore(run, STATE, read_only=read_only)
    assert before.items() <= contents(run).items()


def test_what_else_people_keep_in_a_folder_is_no_obstacle(tmp_path):
    for name in ("config.yml", "logs/0.txt", "tensorboard/events.1", "samples_100/a.txt", "2024/notes.txt"):
        write(tmp_path / name)
    assert restore(tmp_path, STATE) is None


def test_a_purged_step_is_damage_and_a_link_to_nowhere_stops_the_launch(tmp_path, caplog):
    saved(tmp_path, [1, 2])
    purge(tmp_path / "2")
    with pytest.raises(DamageError, match=r"Step 2 .* a cleaner may have purged"):
        restore(tmp_path, STATE, checkpoint_fallback=False)
    assert restore(tmp_path, STATE).step == 1
    assert "Falling back to step 1 from the damaged step 2" in caplog.text
    (tmp_path / "3").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match="3 is a link to nowhere, and would be the newest step"):
        restore(tmp_path, STATE)


def test_a_reader_warns_of_a_folder_that_is_not_there_and_then_sees_its_first_step(tmp_path, caplog):
    with manager(tmp_path / "run", read_only=True) as reader:
        assert "run does not exist" in caplog.text
        with manager(tmp_path / "run") as saver:
            assert reader.restore(STATE) is None
            saver.save(0, STATE)
        assert reader.restore(STATE).step == 0


@pytest.mark.parametrize(
    ("metrics", "options", "kept", "best"),
    [
        (lambda x: {"loss": jnp.full(8, x)}, {}, [1, 3], 1),  # as pmap returns it
        (lambda x: {"loss": np.array([x])}, {}, [1, 3], 1),
        (lambda x: {"acc": x}, {"checkpoint_best_metric": "acc", "checkpoint_best_mode": "max"}, [2, 3], 2),
        (lambda x: {"eval_loss": x}, {}, [0, 1, 2, 3], None),
        (lambda x: {"loss": np.array([x, 0])}, {}, [0, 1, 2, 3], None),
        (lambda x: None, {}, [0, 1, 2, 3], None),
    ],
    ids=["copies", "one element", "highest", "another name", "several numbers", "none"],
)
def test_a_step_that_may_be_the_best_is_kept(tmp_path, metrics, options, kept, best):
    with manager(tmp_path, checkpoint_keep_best=1, **options) as saver:
        for step, value in enumerate([2.0, 1.0, 4.0, 3.0]):
            saver.save(step, STATE, metrics=metrics(value))
        saver.wait_until_finished()
        assert (saver.all_steps(), saver.best_step()) == (kept, best)


def test_a_metric_can_arrive_after_the_save_and_outlives_the_launch(tmp_path):
    for step, loss in enumerate([2.0, 1.0, 4.0, 3.0]):
        with manager(tmp_path, checkpoint_keep_best=1) as saver:
            saver.save(step, STATE, metrics={"tokens": step})
            saver.add_metrics(step, {"loss": jnp.float32(loss)})
    with manager(tmp_path, read_only=True) as reader:
        assert (reader.all_steps(), reader.best_step()) == ([1, 3], 1)
        assert reader.infos()[1].metrics == {"tokens": 1, "loss": 1.0}
        assert reader.restore(STATE, step=1).step == 1


def test_a_launch_that_does_not_fit_or_may_not_save_stops_nobody(tmp_path):
    with manager(tmp_path, async_checkpointing=False) as healthy:
        healthy.save(5, STATE)
        with pytest.raises(MismatchError):
            restore(tmp_path, {"w": jnp.zeros(5)})
        with pytest.raises(UsageError, match="already goes up to step 5"):
            save(tmp_path, STATE, step=0)
        assert healthy.save(6, STATE)
        assert restore(tmp_path, STATE).step == 6
        with pytest.raises(SupersededError):
            healthy.save(7, STATE)


def test_after_the_folder_was_removed_the_new_launch_wins(tmp_path):
    for step in range(3):  # so that the old job's number is the higher
        saved(tmp_path / "run", [step])
    with manager(tmp_path / "run", async_checkpointing=False) as old:
        old.save(10, STATE)
        shutil.rmtree(tmp_path / "run")
        with manager(tmp_path / "run") as new:
            new.save(0, STATE)
            with pytest.raises(SupersededError):
                old.save(11, STATE)
            new.save(1, STATE)
    assert new.all_steps() == [0, 1]


def test_a_launch_that_is_superseded_as_it_starts_leaves_its_successors_save_alone(tmp_path, monkeypatch):
    scan, successors = listing.sort_out, []

    def overtaken(*args, **kwargs):
        """The first launch sleeps between its claim and its look for leftovers."""
        if not successors and any("trial" not in name for name in os.listdir(tmp_path / "_launches")):
            successors.append(None)
            record = min(os.listdir(tmp_path / "_launches"))
            shutil.copy(tmp_path / "_launches" / record, tmp_path / f"_launches/00000009.{'f' * 16}")
            write(tmp_path / f"5{listing.OUR_TEMPORARY}{'f' * 16}/items/data")
            args = (os.listdir(tmp_path), *args[1:])
        return scan(*args, **kwargs)

    monkeypatch.setattr(listing, "sort_out", overtaken)
    with pytest.raises(SupersededError):
        manager(tmp_path)
    assert (tmp_path / f"5{listing.OUR_TEMPORARY}{'f' * 16}/items/data").exists()


def test_a_users_own_folder_is_never_moved_for_a_step(tmp_path, caplog):
    write(tmp_path / "10/notes.txt")
    with manager(tmp_path, async_checkpointing=False) as saver:
        assert "Step 10 will not be saved" in caplog.text
        with pytest.raises(UsageError, match="10 is not a step, and is not ours to move"):
            saver.save(10, STATE)
        assert saver.save(11, STATE)
    assert (tmp_path / "10/notes.txt").read_text() == "theirs"


def test_a_write_protected_step_is_kept_and_blocks_no_launch(tmp_path, caplog):
    saved(tmp_path, [1, 2])
    for path in (*(tmp_path / "1").rglob("*"), tmp_path / "1"):
        path.chmod(path.stat().st_mode & ~0o222)
    before = contents(tmp_path / "1")
    for step in (3, 4):
        saved(tmp_path, [step], max_num_checkpoints_to_keep=1)
    assert sorted(os.listdir(tmp_path)) == ["1", "4", "_launches"]
    assert contents(tmp_path / "1") == before
    assert "1 is write-protected, so it is kept" in caplog.text


def test_a_leftover_that_cannot_be_erased_blocks_no_launch(tmp_path, monkeypatch, caplog):
    write(tmp_path / f"1{listing.OUR_TEMPORARY}{'a' * 16}/items/protected")
    remove = os.remove

    def refusing(path, **options):  # root would not be refused
        if str(path).endswith("protected"):
            raise PermissionError(13, "Permission denied", path)
        remove(path, **options)

    monkeypatch.setattr(os, "remove", refusing)
    saved(tmp_path, [2])
    assert restore(tmp_path, STATE).step == 2
    assert "could not be deleted, and stays for now" in caplog.text
