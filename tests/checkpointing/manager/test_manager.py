"""When the manager saves, what it keeps, and how strictly it restores."""

import argparse
import json
import os
import pathlib
import shutil
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing, pyconfig
from MaxText.checkpointing import CheckpointManager, MismatchError, Options, UsageError
from MaxText.checkpointing.manager.schedule import Schedule
from tests.support.states import (
    Position,
    abstract,
    array_bytes_read,
    assert_same,
    contents,
    manager,
    mesh_of,
    noise,
    place,
    restore,
    save,
)

STATE = {"w": jnp.arange(4.0)}


def on_disk(folder):
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"checkpoint_period": 3}, [0, 3, 6, 7]),
        ({"checkpoint_period": 3, "save_checkpoint_on_start": False}, [3, 6, 7]),
        ({"checkpoint_period": 3, "save_checkpoint_on_completion": False}, [0, 3, 6]),
        ({"checkpoint_period": 0}, [0, 7]),
        (
            {"checkpoint_period": 0, "enable_continuous_checkpointing": True, "async_checkpointing": False},
            [*range(8)],
        ),
        ({"enable_checkpointing": False}, []),
        ({"max_num_checkpoints_to_keep": 2}, [6, 7]),
        ({"max_num_checkpoints_to_keep": 2, "checkpoint_keep_period": 4}, [0, 4, 6, 7]),
        ({"max_num_checkpoints_to_keep": 1, "checkpoint_keep_best": 2}, [2, 5, 7]),
        ({"checkpoint_keep_best": 1}, [2, 7]),
        ({"checkpoint_keep_period": 5}, [0, 5, 7]),
    ],
    ids=str,
)
def test_the_when_and_keep_flags_hold_across_a_restart(tmp_path, options, expected):
    losses = [5, float("nan"), 1, 4, None, 2, 3, 9]
    for steps in (range(4), range(4, 8)):
        with manager(tmp_path, **options) as saver:
            for step in steps:
                (saver.save_last if step == 7 else saver.save)(step, STATE, metrics={"loss": losses[step]})
    assert on_disk(tmp_path) == saver.all_steps() == expected


def test_timed_saves_follow_the_clock_and_wait_for_a_running_save():
    now, due = 0.0, []
    schedule = Schedule(Options(checkpoint_period_seconds=25, enable_autocheckpoint=False), clock=lambda: now)
    for step in range(1, 10):
        now += 10
        if schedule.is_due(step, saving=step == 6):
            schedule.saved()
            due.append(step)
    assert due == [3, 7]


@pytest.mark.parametrize("options", [{}, {"checkpoint_period_seconds": 1000, "checkpoint_keep_best": 1}])
def test_a_step_that_saves_nothing_does_no_io(tmp_path, options):
    def note(frame, event, function):
        """Every request to storage goes through its package, here or on a thread that is given work."""
        file = pathlib.Path(frame.f_code.co_filename)
        if event == "call" and (file.parent.name == "storage" or file.name in ("threads.py", "board.py")):
            calls.append(frame.f_code.co_qualname)
        if event == "c_call" and function.__module__ in ("posix", "io", "_io") and function is not os.getpid:
            calls.append(function.__name__)

    calls, state = [], {"not even looked at": object()}
    with manager(tmp_path, checkpoint_period=100, **options) as saver:
        saver.save(0, STATE)
        sys.setprofile(note)
        try:
            busy = [saver.save(step, state) or saver.reached_preemption(step) for step in range(1, 100)]
        finally:
            sys.setprofile(None)
    assert (calls, any(busy)) == ([], False)


def test_nothing_saved_is_none_and_a_missing_step_is_an_error(tmp_path):
    assert restore(tmp_path, STATE) is None
    with manager(tmp_path) as saver:
        for step in (jnp.array(2), np.int64(4)):
            saver.save(step, {"w": STATE["w"] + step})
        assert saver.restore(STATE, step=2).state["w"][0] == 2
        with pytest.raises(UsageError, match=r"no step 3 in .*; it has steps 2, 4"):
            saver.restore(STATE, step=3)


def test_a_save_behind_the_newest_step_is_never_skipped_in_silence(tmp_path):
    with manager(tmp_path) as saver:
        assert saver.save(5, STATE)
        assert not saver.save(5, STATE, force=True)
    with manager(tmp_path) as saver, pytest.raises(UsageError, match="already goes up to step 5"):
        saver.save(0, STATE)


def test_a_template_that_does_not_fit_gets_one_diff_before_any_array_is_read(tmp_path):
    stored = {
        "same": jnp.ones(2),
        "wider": jnp.ones((320, 64)),
        "retyped": jnp.ones(2),
        "extra": 1,
        "k": jax.random.key(0),
    }
    wanted = {
        **stored,
        "wider": jnp.ones((320, 128)),
        "retyped": jnp.ones(2, jnp.bfloat16),
        "new": "x",
        "k": jax.random.PRNGKey(0),
    }
    del wanted["extra"]
    with CheckpointManager(tmp_path, config={"base_emb_dim": 64, "same": 1}) as saver:
        saver.save(400, stored, force=True)
    before = array_bytes_read()
    with (
        pytest.raises(MismatchError) as caught,
        CheckpointManager(
            tmp_path, Options(read_only=True), config={"base_emb_dim": 128, "same": 1}
        ) as reader,
    ):
        reader.restore(wanted)
    assert array_bytes_read() == before
    assert str(caught.value).splitlines() == [
        f"Step 400 in {tmp_path} does not fit this model:",
        "  k         stored key<threefry2x32>[]   wanted uint32[2]",
        "  new       not stored                   wanted str",
        "  retyped   stored float32[2]            wanted bfloat16[2]",
        "  wider     stored float32[320,64]       wanted float32[320,128]",
        "  extra     stored int64[]               not wanted",
        "It was saved with another config:",
        "  base_emb_dim=64 then, 128 now",
    ]


def test_a_64_bit_array_is_never_narrowed_in_silence(tmp_path):
    save(tmp_path, {"w": np.arange(8.0)})
    with pytest.raises(MismatchError, match="jax_enable_x64"):
        checkpointing.load(tmp_path, {"w": abstract(np.arange(8.0), mesh_of((8,)), "x")})


def test_a_partial_load_reads_only_what_it_wants_by_any_of_its_paths(tmp_path):
    state = {"params": noise((100_000,)), "opt_state": noise((1_000_000,), seed=1)}
    save(tmp_path / "checkpoints", state, step=7)
    stored = contents(tmp_path)
    for path in ("", "checkpoints", "checkpoints/7", "checkpoints/7/items/"):
        before = array_bytes_read()
        assert_same(
            checkpointing.load(f"{tmp_path}/{path}", {"params": state["params"]}, partial=True),
            {"params": state["params"]},
        )
        assert 400_000 <= array_bytes_read() - before < 410_000
    assert contents(tmp_path) == stored
    with pytest.raises(MismatchError, match=r"opt_state .* not wanted"):
        checkpointing.load(tmp_path, {"params": state["params"]})


@pytest.mark.parametrize("path", ["8", "8/items", "7/itmes"])
def test_a_path_that_does_not_exist_lists_the_steps_nearby(tmp_path, path):
    save(tmp_path, STATE, step=7)
    with pytest.raises(UsageError, match=f"no checkpoint at .*{path}. {tmp_path} has steps 7"):
        checkpointing.load(tmp_path / path, STATE)


@pytest.mark.parametrize(
    "position", [b"\x00\xff", {"sentinel": (-1, -1), 3: [None, 1.5], "__type__": "x"}, None], ids=str
)
def test_a_data_position_comes_back_with_its_types(tmp_path, position):
    save(tmp_path, STATE, iterator=Position(position))
    restore(tmp_path, STATE, iterator := Position("unset"))
    assert iterator.state == position


def test_a_step_without_a_data_position_does_not_restart_the_data_in_silence(tmp_path):
    save(tmp_path, STATE)
    with pytest.raises(MismatchError, match="has no data position"):
        restore(tmp_path, STATE, Position())


def test_the_manifest_says_where_a_step_came_from(tmp_path):
    state = {"w": place(np.ones(8, np.float32), mesh_of((2, 4)), "y")}
    arguments = vars(argparse.Namespace(out=pathlib.Path("/a"), rate=np.float32(0.5)))
    for step in (1, 2):
        with CheckpointManager(tmp_path, config={"steps": 9}) as saver:
            saver.restore(state)
            saver.save(step, state, metrics={"loss": jnp.float32(1.5)}, metadata=arguments, force=True)
    first, second = (json.loads((tmp_path / f"{step}/_MANIFEST.json").read_text()) for step in (1, 2))
    assert first["run_id"] == second["run_id"]
    assert first["launch_id"] != second["launch_id"]
    assert (first["resumed_from"], second["resumed_from"], second["format_version"]) == (None, 1, 3)
    assert (second["metrics"], second["metadata"]) == ({"loss": 1.5}, {"out": "/a", "rate": 0.5})
    assert (second["config"], second["mesh"], second["versions"]["jax"]) == (
        {"steps": 9},
        {"x": 2, "y": 4},
        jax.__version__,
    )


def failing(message):
    def load():
        raise OSError(message)

    return {"w": checkpointing.Deferred((1,), np.float32, load)}


@pytest.mark.parametrize("call", ["save", "wait_until_finished", "close"])
def test_a_failed_background_save_is_raised_by_the_next_call_and_leaves_nothing(tmp_path, call):
    saver = manager(tmp_path)
    saver.save(0, STATE)
    saver.save(1, failing("the real cause"))
    with pytest.raises(checkpointing.StorageError, match="while saving step 1: the real cause"):
        getattr(saver, call)(*((2, STATE) if call == "save" else ()))
    saver.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "_launches"]


def test_a_stall_ends_at_the_timeout_but_slow_progress_does_not(tmp_path, caplog):
    def slow(seconds):
        return checkpointing.Deferred(
            (2**20,), np.uint8, lambda: time.sleep(seconds) or np.zeros(2**20, np.uint8)
        )

    with manager(tmp_path, checkpoint_timeout_seconds=1.5, async_checkpointing=False) as saver:
        assert saver.save(0, [slow(0.2) for _ in range(12)])
        with pytest.raises(
            checkpointing.StallError, match=r"Process 0 has made no progress for \d s while saving step 1"
        ):
            saver.save(1, [slow(30)])
    assert "made no progress" in caplog.text
    assert on_disk(tmp_path) == [0]


def test_sigterm_saves_the_next_step_and_still_reaches_the_programs_own_handler(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append("ours"))
    try:
        with manager(tmp_path, checkpoint_period=100) as saver:
            assert not saver.save(1, STATE)
            os.kill(os.getpid(), signal.SIGTERM)
            assert not saver.reached_preemption(1)
            assert saver.save(2, STATE)
            assert saver.reached_preemption(2)
        with manager(tmp_path, checkpoint_period=100, enable_autocheckpoint=False) as saver:
            os.kill(os.getpid(), signal.SIGTERM)
            assert not saver.save(3, STATE)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (seen, on_disk(tmp_path)) == (["ours", "ours"], [2])


def test_a_reader_claims_nothing_and_sees_new_steps(tmp_path):
    with manager(tmp_path / "absent", read_only=True) as reader:
        assert reader.restore(STATE) is None
    assert not (tmp_path / "absent").exists()
    with manager(tmp_path, async_checkpointing=False) as saver, manager(tmp_path, read_only=True) as reader:
        for step in range(2):
            saver.save(step, STATE)
            assert reader.latest_step() == reader.restore(STATE).step == step
        with pytest.raises(UsageError, match="read-only"):
            reader.save(2, STATE)


def test_only_what_we_wrote_is_ever_deleted(tmp_path):
    shutil.copytree(
        pathlib.Path(__file__).parents[2] / "fixtures/maxtext/scanned/checkpoints/10", tmp_path / "10"
    )
    for name in ("2024/notes.txt", "11.orbax-checkpoint-tmp/data", "README"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("theirs")
    theirs = contents(tmp_path)
    with manager(tmp_path, max_num_checkpoints_to_keep=1) as saver:
        saver.save(11, STATE)
        saver.save(12, STATE)
    assert saver.all_steps() == [10, 12]
    assert theirs.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint_period": -1},
        {"checkpoint_period": 1.5},
        {"max_num_checkpoints_to_keep": 0},
        {"checkpoint_restore_mode": "fast"},
        {"async_checkpointing": "false"},
        {"checkpoint_timeout_seconds": float("nan")},
        {"enable_emergency_checkpoint": True},
        {"enable_single_replica_ckpt_restoring": True, "checkpoint_restore_mode": "striped"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Options(**options)


def test_the_options_are_the_flags_of_base_yml_with_the_same_defaults():
    config = pyconfig.initialize(["base.yml", "run_name=x", "dataset_type=synthetic"], {})
    assert Options.from_flags(config) == Options()
    assert vars(Options()).keys() - config.to_dict().keys() == {"read_only"}


def test_validation_reports_everything_at_once_and_can_be_skipped():
    mesh, values = mesh_of((8,)), np.ones((16, 16), np.float32)
    params = {"split": abstract(values, mesh, "x"), "whole": abstract(values, mesh)}
    state = {"params": params, "odd": abstract(np.ones(12, np.float32), mesh, "x")}
    with pytest.raises(UsageError) as caught:
        checkpointing.validate_sharding(state, Options(), params, ways=8)
    assert "350.0% more of the parameters" in str(caught.value)
    assert "whole float32[16,16]" in str(caught.value)
    assert "odd: float32[12] cannot be split evenly as P('x') on the mesh {'x': 8}" in str(caught.value)
    checkpointing.validate_sharding(params, Options(sharding_tolerance=3.5), params, ways=8)
    checkpointing.validate_sharding(state, Options(checkpoint_sharding_validation="skip"), params, ways=8)


def test_a_linked_step_of_another_run_is_resumed_but_never_deleted(tmp_path):
    save(tmp_path / "base", STATE, step=5)
    theirs = contents(tmp_path / "base")
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/5").symlink_to(tmp_path / "base/5")
    with manager(tmp_path / "fork", max_num_checkpoints_to_keep=1) as saver:
        assert saver.restore(STATE).step == 5
        saver.save(6, STATE)
    assert contents(tmp_path / "base") == theirs


def test_continuous_saving_does_not_wait_for_the_clock():
    options = Options(
        enable_continuous_checkpointing=True, checkpoint_period_seconds=600, enable_autocheckpoint=False
    )
    assert Schedule(options).is_due(1, saving=False)


def test_sigterm_is_caught_until_the_last_manager_closes(tmp_path):
    first = manager(tmp_path / "a")
    with manager(tmp_path / "b") as second:
        first.close()
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)
        assert second.reached_preemption(1)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_callback_that_fails_does_not_disturb_the_save(tmp_path, caplog):
    with CheckpointManager(
        tmp_path, Options(max_num_checkpoints_to_keep=1), on_event=lambda _: 1 / 0
    ) as saver:
        for step in range(2):
            saver.save(step, STATE, force=True)
    assert on_disk(tmp_path) == [1]
    assert "ZeroDivisionError" in caplog.text
