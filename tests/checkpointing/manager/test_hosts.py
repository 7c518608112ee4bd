"""Four real processes with two devices each, in two slices."""

import itertools
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import jax_utils
from flax.training.train_state import TrainState
from jax.experimental import mesh_utils

from MaxText import checkpointing
from MaxText.checkpointing import Options, UsageError
from MaxText.checkpointing.format.native import NativeCheckpoint
from MaxText.checkpointing.restoring import exchange
from MaxText.runtime import private
from MaxText.runtime.errors import HangError
from MaxText.runtime.job.agreement import Channel
from tests.support.scenarios import Scenarios, barrier
from tests.support.states import (
    Position,
    abstract,
    array_bytes_read,
    assert_holds,
    assert_same,
    bytes_written,
    damage_value,
    manager,
    mesh_of,
    noise,
    place,
    restore,
    save,
)

scenario = Scenarios()
VALUES = {"f32": noise((512, 256)), "bf16": noise((64, 24), jnp.bfloat16), "odd": noise((8, 3), np.uint8)}
NBYTES = sum(value.nbytes for value in VALUES.values())


def me():
    return jax.process_index()


def gather(value):
    return Channel(60).run("comparing notes", lambda _: value, list)


def state_on(mesh, *spec, make=place):
    return {name: make(value, mesh, *spec) for name, value in VALUES.items()}


def assert_restored(state):
    for name, value in VALUES.items():
        assert_holds(state[name], value)


def replicated_slices():
    return state_on(mesh_of((2, 4)), "y")


@scenario
def replicas_share_the_writing_and_each_byte_is_written_once(folder):
    with manager(folder, checkpoint_storage_concurrent_gb=2**-12, async_checkpointing=False) as saver:
        before = bytes_written()
        saver.save(0, state_on(mesh_of((8,))))
    written = gather(bytes_written() - before)
    assert NBYTES < sum(written) < 1.05 * NBYTES
    assert min(written) > NBYTES / 5
    stock = ocp.PyTreeCheckpointer().restore(folder / "0/items")
    assert_restored(stock)


@scenario
def every_mode_restores_compressed_chunks(folder):
    values = np.arange(2**17, dtype=np.float32).reshape(512, 256)
    options = {"checkpoint_compression": True, "checkpoint_storage_concurrent_gb": 2**-10}
    save(folder, {"w": place(values, mesh_of((4, 2)), "x")}, **options)
    for mode in ("direct", "single_slice", "striped"):
        template, before = {"w": abstract(values, mesh_of((2, 4)), "y")}, array_bytes_read()
        restored = checkpointing.load(folder, template, Options(checkpoint_restore_mode=mode, num_slices=2))
        assert 0 < sum(gather(array_bytes_read() - before)) < values.nbytes / 2
        assert_holds(restored["w"], values)


@scenario
def every_mode_is_exact_on_any_mesh_and_reads_each_chunk_once(folder):
    save(folder, state_on(mesh_of((4, 2)), "x"), checkpoint_storage_concurrent_gb=2**-10)
    permuted = mesh_of((2, 4), devices=[jax.devices()[index] for index in (5, 0, 3, 6, 2, 7, 4, 1)])
    layouts = [
        (mesh_of((2, 4)), "y"),  # a replica a slice
        (mesh_of((4, 2)), "y"),  # more replicas than slices
        (mesh_of((4, 2)), "x"),  # a process holds two replicas
        (jax.sharding.Mesh(mesh_utils.create_device_mesh((2, 4)), ("x", "y")), "x"),
        (permuted, "y"),
        (mesh_of((8,)), "x"),  # one replica
        (mesh_of((8,)), None),
    ]
    for mode, slices in [("direct", 2), ("single_slice", 2), ("single_slice", 1), ("striped", 2)]:
        options = Options(
            checkpoint_restore_mode=mode, num_slices=slices, checkpoint_storage_concurrent_gb=2**-9
        )
        for mesh, axis in layouts[:: 3 if slices == 1 else 1]:
            template, before = state_on(mesh, axis, make=abstract), array_bytes_read()
            with jax.set_mesh(mesh):
                restored = checkpointing.load(folder, template, options)
            read = gather(array_bytes_read() - before)
            assert_restored(restored)
            assert restored["f32"].sharding == template["f32"].sharding
            if mode != "direct":
                assert NBYTES <= sum(read) <= 1.05 * NBYTES, (mode, read)
            if (mode, slices) == ("single_slice", 2):
                assert read[2:] == [0, 0]
            if mode == "striped":
                assert max(read) < NBYTES / 2


@scenario
def reading_overlaps_the_exchange_and_a_slow_reader_is_waited_for(folder):
    save(folder, replicated_slices(), checkpoint_storage_concurrent_gb=2**-12)
    events, read_chunks, run = [], NativeCheckpoint.read_chunks, exchange.Exchange.run
    exchanging, overlapped = threading.Event(), threading.Event()

    def slow_read(*args):
        time.sleep(0.8 if me() == 1 else 0.2)
        if exchanging.is_set():
            overlapped.set()
        return read_chunks(*args)

    def held_exchange(*args):
        """The first lasts until a read is seen beside it."""
        events.append("exchange")
        exchanging.set()
        if len(events) == 1 and me() < 2:
            overlapped.wait(10)
        exchanging.clear()
        return run(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativeCheckpoint, "read_chunks", slow_read)
        patch.setattr(exchange.Exchange, "run", held_exchange)
        options = {
            "num_slices": 2,
            "checkpoint_storage_concurrent_gb": 2**-10,
        }
        restored = restore(folder, replicated_slices(), enable_single_replica_ckpt_restoring=True, **options)
    assert_restored(restored.state)
    assert events.count("exchange") >= 3
    assert overlapped.is_set() == (me() < 2)


@scenario
def damage_that_one_reader_meets_makes_all_fall_back(folder):
    for mode in ("direct", "single_slice", "striped"):
        with manager(folder / mode) as saver:
            for step in (1, 2):
                saver.save(step, state_on(mesh_of((8,)), "x"), Position([step, me()]))
        if me() == 0:
            damage_value(folder / mode / "2", VALUES["f32"][400])
        barrier(mode)
        template = state_on(mesh_of((8,)), "x", make=abstract)
        with pytest.raises(checkpointing.DamageError, match=r"Process \d failed while restoring .* checksum"):
            checkpointing.load(folder / mode, template, Options(checkpoint_restore_mode=mode, num_slices=2))
        restored = restore(
            folder / mode, template, position := Position(), checkpoint_restore_mode=mode, num_slices=2
        )
        assert (restored.step, position.state) == (1, [1, me()])
        assert_restored(restored.state)
        assert not (folder / mode / "2").exists()


@scenario
def one_hosts_failure_is_raised_on_all_and_the_next_save_works(folder):
    def load():
        if me() == 2:
            raise OSError("the cable fell out")
        return np.zeros(2**20, np.uint8)

    class Broken(Position):
        def get_state(self):
            return 1 / (me() - 3)

    with manager(folder, checkpoint_storage_concurrent_gb=2**-10) as saver:
        saver.save(0, {"w": checkpointing.Deferred((2**20,), np.uint8, load)})
        with pytest.raises(
            checkpointing.StorageError, match="Process 2 failed while saving step 0: the cable fell out"
        ):
            saver.wait_until_finished()
        assert os.listdir(folder) == ["_launches"]
        with pytest.raises(checkpointing.CheckpointError, match=r"Process 3 failed .* ZeroDivisionError"):
            saver.save(0, replicated_slices(), Broken())
        assert saver.save(0, replicated_slices())
    assert saver.all_steps() == [0]


@scenario
def a_process_that_leaves_or_never_comes_is_named(folder):
    with pytest.raises(Exception, match="bad batch"), manager(folder) as saver:  # noqa: PT012
        if me() == 1:
            raise ValueError("bad batch")
        saver.save(0, replicated_slices())
    channel = Channel(timeout=1.5)
    if me() == 3:
        time.sleep(4)
    with pytest.raises(HangError, match=r"Process 3 did not answer for 1.5 s .* while dancing"):
        channel.run("dancing", lambda _: None)


@scenario
def a_folder_that_the_hosts_do_not_share_is_reported_at_the_start(folder):
    with pytest.raises(UsageError, match="is not shared: processes 2, 3 cannot see"):
        manager(folder / f"host{me() // 2}")


@scenario
def pmap_and_host_local_leaves_save_beside_global_ones(folder):
    fresh = TrainState.create(apply_fn=None, params={"w": jnp.arange(3.0)}, tx=optax.adam(0.1))
    step = jax.pmap(lambda state: state.apply_gradients(grads=jax.lax.pmean(state.params, "i")), "i")
    trained = step(checkpointing.to_pmap(fresh))
    local = {
        "replicated": trained,
        "unreplicated": jax_utils.unreplicate(trained),
        "dropped": checkpointing.from_pmap(trained),
        "strays": [jnp.ones(3), np.arange(4), 5, "six", jax.random.key(7)],
    }
    save(folder, {"local": local, **replicated_slices()})
    for mode in ("direct", "striped"):
        restored = restore(
            folder, {"local": local, **replicated_slices()}, checkpoint_restore_mode=mode
        ).state
        assert_same(restored["local"], local)
        assert_restored(restored)
    assert_same(
        step(restored["local"]["replicated"]), step(checkpointing.to_pmap(restored["local"]["dropped"]))
    )
    if me() == 2:  # a template for this host alone needs no other
        assert_same(checkpointing.load(folder, {"local": local}, partial=True)["local"], local)


@scenario
def host_local_values_that_differ_are_never_taken_from_process_0(folder):
    state = {"rank": me() // 3, "rng": np.full(2, me() % 2), "name": f"host {me() == 1}", "same": 1}
    with manager(folder, checkpoint_sharding_validation="skip") as saver, pytest.raises(UsageError) as caught:
        saver.save(0, state)
    lines = {line.split()[0]: line for line in str(caught.value).splitlines()[1:]}
    assert lines.keys() == {"rank", "rng", "name"}
    assert "on processes 0, 1, 2; host-local int64[] 1" in lines["rank"]
    assert lines["rng"].endswith("on processes 1, 3")


@scenario
def validation_names_trees_that_differ_and_replicas_that_diverge(folder):
    mesh = mesh_of((2, 4))
    uneven = {
        "w": abstract(VALUES["f32"], mesh, "x" if me() else "y"),
        **({"only": jnp.ones(1)} if me() == 3 else {}),
    }
    with pytest.raises(
        UsageError,
        match=r"(?s)w differs .* P\('y'\).* on process 0.*only differs .* nothing on processes 0, 1, 2",
    ):
        checkpointing.validate_sharding(uneven)
    rows = [jax.device_put(np.full(2, device == jax.devices()[5]), device) for device in jax.local_devices()]
    split = {"w": jax.make_array_from_single_device_arrays((2,), jax.NamedSharding(mesh, jax.P()), rows)}
    with pytest.raises(
        UsageError, match=rf"w: the replicas of shard \[0\] diverge: devices \[{jax.devices()[5].id}\]"
    ):
        save(folder, split, checkpoint_sharding_validation="full")
    save(folder, replicated_slices(), checkpoint_sharding_validation="full")


@scenario
def all_save_the_same_steps_by_the_clock_and_on_one_sigterm(folder):
    state, saved = replicated_slices(), []
    with manager(folder, checkpoint_period=0, checkpoint_period_seconds=0.1) as saver:
        for step in range(1, 100_000):
            time.sleep(0.002 * (1 + me()))  # nothing keeps the processes in step
            if len(saved) >= 3 and me() == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            if saver.save(step, state):
                saved.append(step)
            if saver.reached_preemption(step):
                break
    assert gather((step, saved)) == [[step, saved]] * 4
    assert saver.all_steps() == saved
    assert saved[-1] == step


@scenario
def all_put_off_the_same_saves(folder):
    release, saved = threading.Event(), []
    held = {"w": checkpointing.Deferred((1,), np.float64, lambda: np.ones(int(release.wait(200))))}
    with manager(folder, checkpoint_period=1000, checkpoint_put_off_when_busy=True) as saver:
        assert saver.save(0, held)
        assert not saver.save(1000, held)
        release.set()
        for step in itertools.count(1001):
            time.sleep(0.01 * (1 + me()))
            if saver.save(step, held):
                saved.append(step)
                break
    assert gather(saved) == [saved] * 4
    assert saver.all_steps() == [0, *saved]


@scenario
def a_step_that_saves_nothing_waits_for_no_other_host(folder):
    with manager(folder, checkpoint_period=1000, checkpoint_period_seconds=1000) as saver:
        for turn in range(4):  # one at a time, while the others are elsewhere
            if turn == me():
                assert not any(
                    saver.save(step, VALUES) or saver.reached_preemption(step) for step in range(1, 50)
                )
            barrier(f"turn {turn}")


@scenario
def a_plain_iterator_refuses_another_process_count(folder):
    save(folder, replicated_slices(), iterator=Position(me()))
    assert checkpointing.open_checkpoint(folder).data_states() == [0, 1, 2, 3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativeCheckpoint, "positions", lambda *_: [0, 1, 2])
        with pytest.raises(UsageError, match="saved by 3 processes, and this job has 4"):
            restore(folder, replicated_slices(), Position())


@scenario
def followers_all_pass_over_a_step_that_one_finds_damaged(folder):
    with manager(folder) as saver:
        for step in range(3):
            saver.save(step, {"w": np.full(2, step)}, force=True)

    def restore(self, template, step, real=checkpointing.CheckpointManager.restore):
        if (step, me()) == (1, 2):
            raise checkpointing.DamageError("Its share is damaged.")
        return real(self, template, step=step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointing.CheckpointManager, "restore", restore)
        steps = checkpointing.follow(folder, {"w": np.full(2, 0)}, every=True)
        assert [restored.state["w"][0] for restored in steps] == [0, 2]


@scenario
def one_process_alone_may_read_and_score_another_run(folder):
    with manager(folder / "teacher") as saver:
        saver.save(7, {"w": np.arange(3)})
    if jax.process_index() == 1:
        with manager(folder / "teacher", read_only=True) as reader:
            assert list(reader.restore({"w": np.zeros(3, int)}).state["w"]) == [0, 1, 2]
            reader.add_metrics(reader.latest_step(), {"loss": 1})
    with manager(folder / "student", checkpoint_timeout_seconds=60) as saver:
        assert saver.save(0, {"w": 1})


@scenario
def coordination_keys_stay_level(folder):
    counts, state = [], replicated_slices()
    with manager(folder, max_num_checkpoints_to_keep=1, enable_continuous_checkpointing=True) as saver:
        for step in range(30):
            saver.save(step, state)
            if step in (4, 29):
                saver.wait_until_finished()
                barrier(f"count {step}")
                counts.append(len(private.coordination_client().key_value_dir_get("maxtext")))
                barrier(f"counted {step}")
    assert 0 < counts[1] <= counts[0] + 8


test_on_four_processes = scenario.test(__file__, processes=4, devices=2)

if __name__ == "__main__":
    scenario.main()
