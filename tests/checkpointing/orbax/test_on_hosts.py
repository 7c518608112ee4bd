"""Orbax programs on two real processes."""

import os
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import args

from MaxText import checkpointing
from MaxText.checkpointing.orbax import Checkpointer, CheckpointManager
from tests.checkpointing.orbax import test_v0, test_v1
from tests.checkpointing.orbax.both import PAIRS, abstract, compare, names_in, seen, state
from tests.support.scenarios import Scenarios, barrier
from tests.support.states import damage_value, finite_noise

pytestmark = pytest.mark.slow
scenarios = Scenarios()
IN_TURNS = {name: pair for name, pair in PAIRS.items() if "then" in name}


@scenarios
def a_training_loop_with_items_of_all_kinds_sees_the_same(folder):
    def program(first, second, folder):
        options = ocp.CheckpointManagerOptions(max_to_keep=1, best_fn=lambda metrics: metrics["score"])
        everywhere = ocp.ArrayRestoreArgs(sharding=state()["params"]["half"].sharding)
        for library, step in ((first, 0), (second, 1), (first, 2)):
            with library.CheckpointManager(folder, options=options, metadata={"run": "a"}) as manager:
                if step:
                    wanted = args.Composite(
                        state=args.StandardRestore(abstract(state())),
                        notes=args.JsonRestore(),
                        text=test_v0.TextArgs(),
                        key=args.JaxRandomKeyRestore(everywhere),
                    )
                    yield (
                        manager.restore(manager.best_step(), args=wanted),
                        manager.metadata().custom_metadata,
                    )
                key = jax.jit(jax.random.key, out_shardings=everywhere.sharding)(step)
                items = args.Composite(
                    state=args.StandardSave(state(step)),
                    notes=args.JsonSave({"process": jax.process_index()}),
                    text=test_v0.TextArgs(str(step)),
                    key=args.JaxRandomKeySave(key),
                )
                yield manager.save(step, args=items, metrics={"score": step}), manager.all_steps()
            barrier(f"{folder}/{step}")
        yield names_in(folder)

    compare(program, folder, IN_TURNS)


@scenarios
def v1_checkpointables_see_the_same(folder):
    compare(test_v1.checkpointables_of_all_kinds, folder, IN_TURNS)


@scenarios
def numpy_leaves_that_differ_between_hosts_are_refused_by_name(folder):
    with CheckpointManager(folder) as manager:
        with pytest.raises(ValueError, match="own differs between hosts"):
            manager.save(0, args=args.StandardSave({"own": np.full(2, jax.process_index())}))
        assert manager.save(0, args=args.StandardSave({"own": np.full(2, 7)}))
        assert manager.restore(0)["own"].tolist() == [7, 7]


@scenarios
def damage_that_one_process_reads_is_an_error_on_both(folder):
    with CheckpointManager(folder) as manager:
        for step in (1, 2):
            manager.save(step, args=args.StandardSave(state(step)))
    if jax.process_index() == 0:
        damage_value(folder / "2", finite_noise((8, 8), seed=2)[7, 4:])
    barrier("damaged")
    with (
        CheckpointManager(folder) as manager,
        pytest.raises(checkpointing.DamageError, match="will find step 1"),
    ):
        manager.restore(2, args=args.StandardRestore(state()))
    barrier("set aside")
    with CheckpointManager(folder) as manager:
        assert seen(manager.restore(None, args=args.StandardRestore(state()))) == seen(state(1))


@scenarios
def sigterm_to_one_process_saves_on_both(folder):
    with Checkpointer(folder, flags=checkpointing.Options(save_checkpoint_on_start=False)) as checkpointer:
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        for step in range(1, 9_999):
            checkpointer.save_async(step, state(step))
            if checkpointer.reached_preemption(step):
                break
            barrier(f"step {step}")
    barrier("stopped")
    with ocp.v1.training.Checkpointer(folder) as stock:
        assert stock.latest.step == step
        assert seen(stock.load(step, abstract(state()))) == seen(state(step))


test = scenarios.test(__file__, processes=2, devices=2)

if __name__ == "__main__":
    scenarios.main()
