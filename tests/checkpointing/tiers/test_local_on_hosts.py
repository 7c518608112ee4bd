"""The local tier on four real processes in two slices that are replicas of each other."""

import logging
import os
import shutil
import threading

import jax
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing.run import SharedRun
from tests.support.scenarios import Scenarios, barrier
from tests.support.states import (
    Position,
    assert_holds,
    damage_value,
    files_in,
    finite_noise,
    manager,
    mesh_of,
    noise,
    place,
)

scenario = Scenarios()


def values_at(step):
    return finite_noise((64, 256), seed=step)


def state_at(step, mesh_shape=(2, 2)):
    mesh = mesh_of(mesh_shape)
    return {
        "w": place(values_at(step), mesh, "y"),
        "count": place(np.array(step, np.int32), mesh),
        "name": "x",
    }


def tiered(folder, local="{process}", run="run", **options):
    defaults = {"checkpoint_period": 10, "num_slices": 2, "checkpoint_storage_concurrent_gb": 2**-13}
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1}
    return manager(
        folder / run, local_checkpoint_directory=f"{folder}/local/{local}", **tier | defaults | options
    )


def train(folder, steps, **options):
    with tiered(folder, **options) as saver:
        saver.restore(state_at(0), Position())
        for step in steps:
            saver.save(step, state_at(step), Position([step, jax.process_index()]))


def meddle(name, action):
    barrier(f"before {name}")
    if jax.process_index() == 0:
        action()
    barrier(f"after {name}")


class Warnings(logging.Handler):
    text = ""

    def emit(self, record):
        Warnings.text += record.getMessage() + "\n"


def assert_warned(text):
    assert text in Warnings.text or jax.process_index() > 0, Warnings.text
    Warnings.text = ""


def assert_resumes(folder, step, mesh_shape=(2, 2), **options):
    with tiered(folder, **options) as restorer:
        restored = restorer.restore(state_at(0, mesh_shape), position := Position())
    assert (restored.step, position.state) == (step, [step, jax.process_index()])
    assert_holds(restored.state["w"], values_at(step))
    assert restored.state["count"] == step


def without_durable_arrays(folder):
    for file in files_in(folder / "run/10/items"):
        file.unlink()


@scenario
def whatever_one_slice_loses_the_other_supplies(folder):
    train(folder, range(10, 14))
    local = folder / "local"
    meddle("arrays", lambda: without_durable_arrays(folder))
    assert [name.split(".")[0] for name in os.listdir(local / str(jax.process_index()))] == ["13"]
    assert_resumes(folder, 13)

    def swap():
        for source, target in [("0", "spare"), ("3", "0"), ("spare", "3")]:
            (local / source).rename(local / target)

    meddle("swap", swap)
    assert_resumes(folder, 13, mesh_shape=(1, 4))
    assert_warned("held by one slice only")
    meddle("swap back", swap)
    meddle(
        "chunks",
        lambda: [damage_value(local / host, values_at(13)[row]) for host, row in [("0", 0), ("2", 16)]],
    )
    assert_resumes(folder, 13)
    meddle("host", lambda: shutil.rmtree(local / "1"))
    assert_resumes(folder, 13, checkpoint_restore_mode="single_slice")


@scenario
def a_lost_slice_costs_nothing_and_a_piece_that_is_nowhere_falls_back(folder):
    train(folder, range(10, 13), checkpoint_compression=True)
    meddle("slice", lambda: [shutil.rmtree(folder / "local" / host) for host in "01"])
    assert_resumes(folder, 12)
    meddle("third", lambda: shutil.rmtree(folder / "local/2"))
    assert_resumes(folder, 10)
    assert_warned("no host has an intact copy of all of")


@scenario
def what_process_0_gave_outlives_its_disk(folder):
    me = jax.process_index()

    def files_of(process):
        large = noise((2**23,), np.uint8, seed=process // 2).tobytes()  # twice what gRPC takes by default
        return checkpointing.Files(
            {"by": b"%d" % process, "same": b"", f"only{process}": b"", "large": large}
        )

    with tiered(folder) as saver:
        for step in (10, 11):
            items = {"note": files_of(me)}
            saver.save(step, state_at(step), metrics={"loss": me}, metadata=[me], items=items)
    meddle("host", lambda: shutil.rmtree(folder / "local/0"))
    with tiered(folder) as restorer:
        found = restorer.restore(state_at(0), items={"note": None})
    assert (found.step, found.metadata, found.manifest.metrics) == (11, [0], {"loss": 0})
    assert found.items == {"note": files_of(0)}


@scenario
def files_that_are_too_large_for_the_coordinator_are_refused_on_all(folder):
    files = checkpointing.Files({"large": bytes((64 * 2**20 + 1) * (jax.process_index() == 0))})
    with tiered(folder, async_checkpointing=False) as saver:
        with pytest.raises(checkpointing.UsageError, match=r"note/large .* the local tier holds at most 64"):
            saver.save(11, state_at(11), items={"note": files})
        saver.save(12, state_at(12))
    with tiered(folder) as restorer:
        assert restorer.restore(state_at(0)).step == 12


@scenario
def processes_can_share_a_folder(folder):
    host = f"host{jax.process_index() // 2}"
    train(folder, range(10, 13), local=host)
    assert len(os.listdir(folder / "local" / host)) == 2
    meddle("shared", lambda: shutil.rmtree(folder / "local/host0"))
    assert_resumes(folder, 12, local=host)


@scenario
def another_runs_steps_and_a_newer_durable_step_are_respected(folder):
    train(folder, range(10, 14))
    with tiered(folder, run="other") as other:
        assert other.restore(state_at(0)) is None
    with manager(folder / "run") as plain:
        plain.save(20, state_at(20), Position([20, jax.process_index()]))
    assert_resumes(folder, 20)


@scenario
def a_future_that_was_rewound_or_abandoned_is_never_used(folder):
    train(folder, range(10, 14))
    meddle("keep", lambda: shutil.move(folder / "local", folder / "abandoned"))
    train(folder, [11])
    meddle("bring back", lambda: shutil.copytree(folder / "abandoned", folder / "local", dirs_exist_ok=True))
    assert_resumes(folder, 11)
    meddle("rewind", lambda: checkpointing.rewind(folder / "run", 10))
    assert_resumes(folder, 10)
    train(folder, [20, 21], async_checkpointing=False)
    meddle("by hand", lambda: shutil.rmtree(folder / "run/20"))
    assert_resumes(folder, 10)


@scenario
def a_failed_disk_costs_a_warning_and_the_last_whole_step_stays(folder):
    with tiered(folder, async_checkpointing=False) as saver:
        for step in range(10, 15):
            if step == 12:
                meddle("break", lambda: (shutil.rmtree(folder / "local/3"), (folder / "local/3").touch()))
            saver.save(step, state_at(step), Position([step, jax.process_index()]))
    assert_warned("Step 14 was not saved locally on process 3")
    assert sorted(name.split(".")[0] for name in os.listdir(folder / "local/0")) == ["11", "14"]
    assert_resumes(folder, 14)


@scenario
def a_slow_durable_save_does_not_hold_up_local_ones(folder):
    released, save = threading.Event(), SharedRun.write
    with pytest.MonkeyPatch.context() as patch, tiered(folder) as saver:
        patch.setattr(SharedRun, "write", lambda *args: released.wait() and save(*args))
        for step in range(10, 15):
            saver.save(step, state_at(step))
        assert any(
            name.startswith(("13.", "14.")) for name in os.listdir(folder / f"local/{jax.process_index()}")
        )
        assert saver.all_steps() == []
        released.set()
    assert saver.all_steps() == [10]


test_the_local_tier = scenario.test(__file__, processes=4, devices=1)

if __name__ == "__main__":
    logging.getLogger("maxtext").addHandler(Warnings())
    scenario.main()
