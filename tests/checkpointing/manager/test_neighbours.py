"""A manager shares its process with other people's code: callbacks, signals, threads and forks."""

import concurrent.futures
import gc
import os
import signal
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.checkpointing import CheckpointManager, Deferred, Options, StorageError
from MaxText.runtime.concurrency import threads
from MaxText.runtime.concurrency.gc_pause import gc_paused
from tests.support.states import manager

STATE = {"w": jnp.arange(4.0)}


def waiting_for(event):
    return {"w": Deferred((1,), np.float64, lambda: np.ones(int(event.wait(60))))}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_sigterm_counts_after_the_program_has_gone_back_to_an_earlier_step(tmp_path):
    with manager(tmp_path, checkpoint_period=10) as saver:
        for step in range(10, 19):
            saver.save(step, STATE)
            assert not saver.reached_preemption(step)
        saver.restore(STATE)
        os.kill(os.getpid(), signal.SIGTERM)
        assert saver.save(11, STATE)
        assert saver.reached_preemption(11)


def test_a_program_that_never_asks_leaves_with_75_after_the_save(tmp_path, caplog):
    with manager(tmp_path, checkpoint_period=0) as saver:
        saver.save(2, STATE)
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: "Received SIGTERM" in caplog.text)
        assert saver.save(3, STATE)
        with pytest.raises(SystemExit, match="75"):
            saver.save(4, STATE)
    assert saver.all_steps() == [3]


@pytest.mark.parametrize("call", ["wait_until_finished", "close", "save"])
def test_a_failed_save_reaches_each_thread_once(tmp_path, call):
    def unreadable():
        raise OSError("the tape has snapped")

    with manager(tmp_path) as saver, concurrent.futures.ThreadPoolExecutor(1) as other:
        saver.save(0, {"w": Deferred((1,), np.float32, unreadable)})
        assert "snapped" in str(other.submit(saver.wait_until_finished).exception())
        with pytest.raises(StorageError, match="snapped"):
            getattr(saver, call)(*(1, STATE) * (call == "save"))
        saver.wait_until_finished()
        other.submit(saver.wait_until_finished).result()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_on_event_may_wait_for_the_save_that_it_is_told_of(tmp_path, asynchronous):
    seen = []

    def on_event(event):
        saver.wait_until_finished()
        seen.append((event.kind, event.step, event.step in saver.all_steps()))

    options = Options(checkpoint_period=1, async_checkpointing=asynchronous)
    with CheckpointManager(tmp_path, options, on_event=on_event) as saver:
        for step in range(2):
            saver.save(step, STATE)
        saver.restore(STATE)
    assert seen == [("save", 0, True), ("save", 1, True), ("restore", 1, True)]


def test_an_error_in_the_background_is_logged_at_once_even_if_nobody_calls_again(tmp_path, caplog):
    def load():
        raise OSError("the cable fell out")

    saver = manager(tmp_path)
    saver.save(0, {"w": Deferred((1,), np.float32, load)})
    threads.start_service("dividing", lambda: 1 / 0)
    eventually(lambda: "the cable fell out" in caplog.text and "'dividing' failed" in caplog.text)
    with pytest.raises(StorageError, match="the cable fell out"):
        saver.close()


def test_a_busy_thread_bears_the_name_of_its_work(tmp_path):
    with manager(tmp_path) as saver:
        saver.save(7, waiting_for(release := threading.Event()))
        eventually(lambda: "maxtext: saving step 7" in {thread.name for thread in threading.enumerate()})
        release.set()


@pytest.mark.parametrize("was_enabled", [True, False])
def test_pauses_that_overlap_leave_the_collector_as_they_found_it(was_enabled):
    first, second = gc_paused(), gc_paused()
    gc.enable() if was_enabled else gc.disable()
    try:
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert not gc.isenabled()
        second.__exit__(None, None, None)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_periodic_save_is_put_off_until_the_running_one_has_ended(tmp_path, caplog):
    with manager(tmp_path, checkpoint_period=10, checkpoint_put_off_when_busy=True) as saver:
        saver.save(10, waiting_for(release := threading.Event()))
        assert not any(saver.save(step, STATE) for step in range(11, 23))
        release.set()
        saver.current_save.result()
        assert [step for step in range(23, 30) if saver.save(step, STATE)] == [23]
    assert "The save of step 20 is put off" in caplog.text


@pytest.mark.parametrize(("options", "force"), [({"checkpoint_keep_period": 10}, False), ({}, True)])
def test_a_save_that_is_forced_or_to_be_kept_is_never_put_off(tmp_path, options, force):
    with manager(tmp_path, checkpoint_period=10, checkpoint_put_off_when_busy=True, **options) as saver:
        saver.save(10, waiting_for(release := threading.Event()))
        threading.Timer(0.2, release.set).start()
        assert saver.save(20, STATE, force=force)
    assert saver.all_steps() == [10, 20]
