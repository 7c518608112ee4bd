"""Eight processes with eight devices each, and XLA's CPU collectives off."""

import jax
import pytest

from MaxText import checkpointing
from tests.support.scenarios import Scenarios
from tests.support.states import abstract, assert_holds, manager, mesh_of, noise, place, restore, save

scenario = Scenarios()


@scenario
def saving_validation_and_direct_restore_need_no_collectives(folder):
    values, mesh = noise((128, 64)), mesh_of((2, 32))
    keys = jax.random.wrap_key_data(place(noise((64, 2), "uint32"), mesh, "y"))
    save(folder, {"w": place(values, mesh, "y"), "k": keys}, checkpoint_sharding_validation="full")
    restored = restore(folder, {"w": abstract(values, mesh_of((64,)), None, "x"), "k": keys}).state
    assert_holds(restored["w"], values)
    assert_holds(jax.random.key_data(restored["k"]), noise((64, 2), "uint32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Multiprocess computations"):
        restored["w"].sum()


@scenario
def the_modes_that_need_them_say_so(folder):
    for mode in ("single_slice", "striped"):
        with pytest.raises(checkpointing.UsageError, match=f"{mode} needs collectives"):
            manager(folder, checkpoint_restore_mode=mode)


test_without_collectives = scenario.test(__file__, processes=8, devices=8)

if __name__ == "__main__":
    jax.config.update("jax_cpu_collectives_implementation", None)
    scenario.main()
