"""What dashboards and loggers are told, and which arguments are refused, beside stock Orbax."""

import contextlib
import threading
import time
import types

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import args

from MaxText import checkpointing
from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.checkpointing.run import SharedRun

STATE = {"w": jnp.arange(8.0)}


@contextlib.contextmanager
def listening():
    """Yields each event's name with the names of its labels."""
    heard, monitoring = set(), jax.monitoring

    def listener(name, *_, **labels):
        heard.update([(name, *sorted(labels))] * ("/write/" in name or "/read/" in name))

    monitoring.register_event_listener(listener)
    monitoring.register_scalar_listener(listener)
    monitoring.register_event_duration_secs_listener(listener)
    try:
        yield heard
    finally:
        monitoring.unregister_event_listener(listener)
        monitoring.unregister_scalar_listener(listener)
        monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize("in_background", [True, False])
def test_every_way_in_emits_events_that_orbax_emits_with_the_same_labels(tmp_path, in_background):
    def heard_from(library, folder):
        options = ocp.CheckpointManagerOptions(enable_async_checkpointing=in_background)
        with listening() as heard, library(folder, options=options) as manager:
            manager.save(0, args=args.StandardSave(STATE))
            manager.wait_until_finished()
            manager.restore(0, args=args.StandardRestore(STATE))
        return heard

    stock, ours = (
        heard_from(ocp.CheckpointManager, tmp_path / "a"),
        heard_from(CheckpointManager, tmp_path / "b"),
    )
    assert ours <= stock
    assert {("/jax/orbax/write/success",), ("/jax/orbax/read/success",)} < ours
    with listening() as heard:
        if in_background:
            with checkpointing.CheckpointManager(tmp_path / "c") as manager:
                manager.save(0, STATE)
        else:
            checkpointing.save(tmp_path / "c", STATE)
        checkpointing.load(tmp_path / "c")
    assert heard == ours


def test_the_wait_for_the_save_before_is_measured(tmp_path, monkeypatch):
    write, entries, gate = SharedRun.write, [], threading.Event()
    monkeypatch.setattr(SharedRun, "write", lambda *given: gate.wait() and write(*given))
    with CheckpointManager(tmp_path, logger=types.SimpleNamespace(log_entry=entries.append)) as manager:
        manager.save(0, args=args.StandardSave(STATE))
        threading.Timer(0.2, gate.set).start()
        started = time.time()
        manager.save(1, args=args.StandardSave(STATE))
        took = time.time() - started
    first, second = (entry["wait_for_prev_duration_secs"] for entry in entries)
    assert first == 0 < second < took


@pytest.mark.parametrize("library", [ocp.CheckpointManager, CheckpointManager])
@pytest.mark.parametrize(
    ("keywords", "saved"),
    [
        ({"item_names": ["params"]}, args.Composite(parms=args.StandardSave(STATE))),
        ({"item_handlers": ocp.PyTreeCheckpointHandler()}, args.StandardSave(STATE)),
        ({"item_names": ["a"], "item_handlers": ocp.StandardCheckpointHandler()}, args.StandardSave(STATE)),
        ({"checkpointers": ocp.PyTreeCheckpointer(), "item_names": ["a"]}, args.PyTreeSave(STATE)),
        ({"checkpointers": {"a": ocp.PyTreeCheckpointHandler()}}, args.Composite(a=args.PyTreeSave(STATE))),
    ],
    ids=lambda _: "",
)
def test_wrong_arguments_raise_what_orbax_raises(tmp_path, library, keywords, saved):
    with pytest.raises(ValueError), library(tmp_path, **keywords) as manager:  # noqa: PT011
        manager.save(0, args=saved)
    assert not (tmp_path / "0").exists()


def test_an_async_checkpointers_time_out_holds_and_unsaved_metadata_is_not_shown(tmp_path):
    older = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=7)
    options = ocp.CheckpointManagerOptions(save_root_metadata=False)
    with CheckpointManager(tmp_path, older, options, metadata={"run": 7}) as manager:
        assert manager._run.manager.options.checkpoint_timeout_seconds == 7
        assert manager.metadata().custom_metadata == {}
