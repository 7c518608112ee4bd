"""Second copies of a local step, on three real processes without replicas."""

import logging
import shutil

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from MaxText.checkpointing.tiers.mirror import receivers
from tests.checkpointing.tiers.test_local_on_hosts import Warnings, meddle
from tests.support.scenarios import Scenarios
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


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=12), st.integers(2, 3))
def test_copies_go_to_another_slice_or_else_another_machine_or_else_another_process(machines, copies):
    levels = [[each[0] for each in machines], machines, range(len(machines))]
    level = next((x for x in levels if len(set(x)) >= copies), levels[-1])
    for process, others in enumerate(receivers(levels, copies)):
        assert len({level[x] for x in (process, *others)}) == len(others) + 1 == min(copies, len(machines))


def values_at(step):
    return {
        "rows": finite_noise((96, 256), seed=step),
        "columns": noise((7, 48), jax.numpy.bfloat16, seed=step + 100),
        "everywhere": finite_noise((5,), seed=step + 200),
    }


def state_at(step):
    mesh, specs = mesh_of((6,)), {"rows": ["x"], "columns": [None, "x"], "everywhere": []}
    state = {name: place(value, mesh, *specs[name]) for name, value in values_at(step).items()}
    return state | {"host": np.full(3, step), "name": "x"}


def tiered(folder, **options):
    defaults = {
        "checkpoint_period": 10,
        "local_checkpoint_copies": 2,
        "checkpoint_storage_concurrent_gb": 2**-13,
    }
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1}
    return manager(
        folder / "run", local_checkpoint_directory=f"{folder}/{{process}}", **tier | defaults | options
    )


def resume_and_train(folder, steps, **options):
    """Returns the step that it has resumed from."""
    with tiered(folder, **options) as saver:
        if restored := saver.restore(state_at(0), position := Position()):
            assert position.state == [restored.step, jax.process_index()]
            assert restored.state["host"].tolist() == [restored.step] * 3
            for name, value in values_at(restored.step).items():
                assert_holds(restored.state[name], value)
        for step in steps:
            saver.save(step, state_at(step), Position([step, jax.process_index()]))
    return restored and restored.step


@scenario
def any_one_disk_can_be_lost_again_and_again_but_not_two(folder):
    resume_and_train(folder, [10, 11])
    for host in range(3):
        meddle(f"lose {host}", lambda host=host: shutil.rmtree(folder / str(host)))
        assert resume_and_train(folder, [12 + host]) == 11 + host
    meddle("lose two", lambda: [shutil.rmtree(folder / host) for host in "01"])
    assert resume_and_train(folder, []) == 10


@scenario
def with_three_copies_two_disks_can_be_lost(folder):
    resume_and_train(folder, [10, 11], local_checkpoint_copies=3)
    meddle("lose two of three", lambda: [shutil.rmtree(folder / host) for host in "02"])
    assert resume_and_train(folder, []) == 11


@scenario
def with_one_copy_a_lost_disk_falls_back_to_the_durable_step(folder):
    resume_and_train(folder, [10, 11], local_checkpoint_copies=1)
    meddle("lose the only one", lambda: shutil.rmtree(folder / "1"))
    assert resume_and_train(folder, []) == 10


@scenario
def a_damaged_chunk_is_taken_from_its_copy_also_where_files_are_reused(folder):
    resume_and_train(folder, [10, 11, 12, 13], checkpoint_reuse_unchanged=True)
    meddle("damage", lambda: damage_value(folder / "0", values_at(13)["rows"][0]))
    assert resume_and_train(folder, []) == 13


@scenario
def a_lost_file_of_many_chunks_is_one_warning(folder):
    resume_and_train(folder, [10, 11])
    meddle("file", lambda: max(files_in(folder / "0"), key=lambda file: file.stat().st_size).unlink())
    Warnings.text = ""
    assert resume_and_train(folder, []) == 11
    assert Warnings.text.count("is missing") == (jax.process_index() == 0)


test_copies = scenario.test(__file__, processes=3, devices=2)

if __name__ == "__main__":
    logging.getLogger("maxtext").addHandler(Warnings())
    scenario.main()
