"""`install()`, in processes of their own, since it cannot be taken back."""

import contextlib
import logging
import os
import stat

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import CheckpointManager, args
from orbax.checkpoint.experimental.v1 import load as load_imported_before

from MaxText import checkpointing
from MaxText.checkpointing import orbax as ours
from MaxText.checkpointing.orbax import installing
from MaxText.runtime.storage import DiskLocation
from tests.support.scenarios import Scenarios, barrier
from tests.support.states import assert_same, damage_value, finite_noise, mesh_of, place

scenario = Scenarios()


def tree(seed=0):
    return {
        "w": place(finite_noise((64,), seed), mesh_of((2, 2)), "x"),
        "nested": {"count": seed, "host": np.arange(3) + seed},
    }


def as_stock():
    return installing._leaving_to_orbax()


class Warnings(logging.Handler):
    def __enter__(self):
        self.lines = []
        logging.getLogger("maxtext").addHandler(self)
        return self.lines

    def emit(self, record):
        self.lines += [record.getMessage()] * (record.levelno == logging.WARNING)

    def __exit__(self, *_):
        logging.getLogger("maxtext").removeHandler(self)


def is_ours(folder):
    return (folder / "_MANIFEST.json").exists() or (folder / "_TREE.json").exists()


def damage(folder, seed):
    if jax.process_index() == 0:
        damage_value(folder, finite_noise((64,), seed)[:16])
    barrier(f"damaged {folder}")


def same(got, seed):
    assert_same(got["nested"], tree(seed)["nested"])
    assert all(
        np.array_equal(x.data, finite_noise((64,), seed)[x.index]) for x in got["w"].addressable_shards
    )


@scenario
def a_subclass_reads_private_names_and_its_overrides_are_called(folder):
    class Own(CheckpointManager):
        def all_steps(self, read=False):
            return [info.step for info in self._checkpoints]

        def reached_preemption(self, step):
            return step == 3

    modes = ocp.options.FileOptions(path_permission_mode=0o700)
    options = ocp.CheckpointManagerOptions(save_interval_steps=4, step_prefix="ckpt", file_options=modes)
    with Warnings() as warned, Own(folder, options=options) as manager:
        for step in range(6):
            manager.save(step, args=args.StandardSave(tree(step)))
        assert (manager.all_steps(), manager._options.step_prefix) == ([0, 3, 4], "ckpt")
        assert isinstance(manager, ocp.CheckpointManager)
        assert manager._default_item.get() is True
        assert not hasattr(manager, "_checkpointer")
    assert is_ours(folder / "ckpt_4")
    assert not warned
    assert {stat.S_IMODE(os.stat(x).st_mode) for x in (folder, folder / "ckpt_4")} == {0o700}


@scenario
def what_cannot_be_served_stays_on_orbax_with_one_warning(folder):
    class Own(CheckpointManager):
        def _get_old_steps_to_remove(self):
            return [info.step for info in self._checkpoints][:-1]

    with Warnings() as warned:
        for step in (1, 2):
            with Own(folder) as manager:
                manager.save(step, args=args.StandardSave(tree(step)))
        with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as plain:
            plain.save(folder / "notes", args.JsonSave({"a": 1}))
            assert plain.restore(folder / "notes") == {"a": 1}
    assert (manager.all_steps(), is_ours(folder / "2")) == ([2], False)
    assert [line.split()[1] for line in warned] == ["Own", "Checkpointer"]
    assert "overrides _get_old_steps_to_remove" in warned[0]


@scenario
def a_bare_tree_is_checked_replaced_by_force_and_read_by_stock_orbax(folder):
    for renames in (True, False):
        path = folder / f"by {renames}/checkpoint_3"
        with pytest.MonkeyPatch.context() as patch, ocp.StandardCheckpointer() as checkpointer:
            patch.setattr(DiskLocation, "renames_folders", lambda _: renames)  # noqa: B023
            checkpointer.save(path, tree(1))
            with pytest.raises(ValueError, match="already exists"):
                checkpointer.save(path, tree(2))
            checkpointer.save(path, tree(2), force=True, custom_metadata={"second": True})
            same(checkpointer.restore(path, tree()), 2)
            assert checkpointer.metadata(path).custom_metadata == {"second": True}
            with pytest.raises(FileNotFoundError):
                checkpointer.restore(path.parent / "absent", tree())
        assert is_ours(path)
        assert os.listdir(path.parent) == [path.name]
        with as_stock(), ocp.StandardCheckpointer() as stock:
            same(stock.restore(path, tree()), 2)
        same(checkpointing.load(path, tree()), 2)
        barrier(f"read {path}")
        damage(path, 2)
        with pytest.raises(checkpointing.DamageError):
            ocp.PyTreeCheckpointer().restore(path)


@scenario
def the_older_calls_and_composite_handlers_work(folder):
    with as_stock():
        ocp.PyTreeCheckpointer().save(folder / "stock", tree(4))
    same(ocp.PyTreeCheckpointer().restore(folder / "stock"), 4)
    with ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(folder / "both", args.Composite(a=args.StandardSave(tree(5)), b=args.JsonSave([1])))
    assert is_ours(folder / "both")
    for how in (as_stock(), contextlib.nullcontext()):
        with how, ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            wanted = args.Composite(a=args.StandardRestore(tree()), b=args.JsonRestore())
            found = checkpointer.restore(folder / "both", wanted)
        same(found.a, 5)
        assert found.b == [1]


@scenario
def v1_is_served_however_it_was_imported(folder):
    ocp.v1.save(folder / "one", tree(1))
    with pytest.raises(ValueError, match="already exists"):
        ocp.v1.save(folder / "one", tree(2))
    ocp.v1.save_async(folder / "one", tree(2), overwrite=True).result()
    with ocp.v1.training.Checkpointer(folder / "run") as checkpointer:
        checkpointer.save(7, tree(7))
        same(checkpointer.load(abstract_state=tree()), 7)
        assert checkpointer._manager.reached_preemption(7) is False
    assert is_ours(folder / "one")
    assert is_ours(folder / "run/7")
    with as_stock():
        same(ocp.v1.load(folder / "one", tree()), 2)
    damage(folder / "one", 2)
    with pytest.raises(checkpointing.DamageError):
        load_imported_before(folder / "one", tree())


test = scenario.test(__file__, processes=2, devices=2)

if __name__ == "__main__":
    ours.install()
    scenario.main()
