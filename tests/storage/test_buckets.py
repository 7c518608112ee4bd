"""Runs in both kinds of bucket, with trouble on the way there.

s3:// is SeaweedFS. gs:// is the benchmarks' stand-in, which unlike the emulator honours the conditions on a
write and serves many requests at once. Functions that are not tests run in the client's process.
"""

import concurrent.futures
import contextlib
import json
import logging.handlers
import math
import os
import signal
import threading
import uuid

import numpy as np
import pytest

from benchmarks.support.slow_bucket import SlowBucket
from MaxText import checkpointing
from MaxText.runtime.concurrency.bounded_io import for_each
from MaxText.runtime.journal import Journal
from MaxText.runtime.log import logger
from MaxText.runtime.storage import locate
from tests.support.bucket import BUCKET, emulator_environment, s3_environment
from tests.support.proxy import Proxy, Reply, client_process, serving
from tests.support.states import assert_same, finite_noise, manager, noise, restore, save

pytestmark = pytest.mark.slow
MIB = 2**20
PATIENCE = 120
only_gs = pytest.mark.parametrize("front", ["gs"], indirect=True)


@pytest.fixture(params=["gs", "s3"])
def front(request, tmp_path):
    """A proxy, with an empty `folder` behind it, the `environment` that leads there, and a `client`."""
    with contextlib.ExitStack() as stack:
        if request.param == "gs":
            stand_in = stack.enter_context(serving(SlowBucket(0, math.inf, math.inf)))
            proxy = stack.enter_context(serving(Proxy(stand_in.server_port)))
            proxy.environment = emulator_environment(proxy.server_port, tmp_path)
            proxy.settings = stand_in.settings
        else:
            proxy = stack.enter_context(serving(Proxy(request.getfixturevalue("s3_server"))))
            proxy.environment = s3_environment(proxy.server_port)
        proxy.folder = f"{request.param}://{BUCKET}/{uuid.uuid4().hex[:8]}/run"
        proxy.client = stack.enter_context(client_process(proxy.environment))
        proxy.run = lambda work, *args: proxy.client.submit(work, proxy.folder, *args).result()
        yield proxy


def state_at(step):
    return {"w": finite_noise((2000,), seed=step)}


def go_on(folder):
    """Resumes, and saves one more step in place of the last. Returns the step that it found."""
    with manager(folder, max_num_checkpoints_to_keep=1, checkpoint_fallback=False) as saver:
        found = saver.restore(state_at(0))
        step = found.step if found else 0
        assert_same(found.state if found else state_at(0), state_at(step))
        saver.save(step + 1, state_at(step + 1))
    return step


def names_in(folder):
    return locate(folder).children()


def test_a_kill_while_saving_or_deleting_loses_no_committed_step_and_leaves_nothing_for_good(front):
    committed, outcomes = front.run(go_on) + 1, set()
    # A save makes about 12 changes. So does a deletion, unless the bucket deletes in batches.
    for allowed in (1, 8, 14, 20 if front.folder.startswith("gs:") else 15):
        with client_process(front.environment) as victim:
            pid, left, step = victim.submit(os.getpid).result(), iter(range(allowed)), committed + 1

            def answer(request, pid=pid, left=left, step=step, once=iter([signal.SIGKILL])):  # noqa: B008
                nonlocal committed
                if request.changes and not request.names("_launches") and next(left, None) is None:
                    for number in once:
                        os.kill(pid, number)
                    return None
                reply = request.forward()
                if request.changes and request.names(f"/run/{step}/commit_success.txt"):
                    committed = step
                return reply

            front.answer = answer
            with pytest.raises(concurrent.futures.BrokenExecutor):
                victim.submit(go_on, front.folder).result()
        front.answer = lambda request: request.forward()
        outcomes.add(committed == step)
        assert front.run(go_on) == committed
        committed += 1
        assert front.run(names_in) == [str(committed), "_launches"]
    assert outcomes == {False, True}


def test_throttling_lost_replies_and_broken_downloads_cost_only_time(front):
    slow_down = Reply(503, b"<Error><Code>SlowDown</Code></Error>")
    troubles = {
        ("/1/items/_METADATA", True): lambda request: slow_down,
        ("/1/items/_CHUNKS", True): lambda request: request.forward() and None,  # it lands, unknown to us
        ("/1/items/ocdbt.process_0/d/", True): lambda request: Reply(429),
        ("/1/items/ocdbt.process_0/d/", False): lambda request: request.forward()._replace(body=b"half"),
        ("/1/_MANIFEST.json", False): lambda request: slow_down,
    }

    def answer(request):
        for name, changes in list(troubles):
            if request.names(name) and request.changes == changes:
                return troubles.pop((name, changes))(request)
        return request.forward()

    front.answer = answer
    assert [front.run(go_on) for _ in range(2)] == [0, 1]
    assert not troubles
    assert front.run(names_in) == ["2", "_launches"]


def race(folder):
    def wins(number):
        with contextlib.suppress(FileExistsError):
            file.create([bytes([number])])
            return True

    file, other = locate(folder) / "file", locate(folder) / "other"
    (winner,) = np.flatnonzero(for_each(range(16), wins))
    other.create([b"another size"])
    with pytest.raises(FileExistsError):
        other.share_to(file)
    assert file.read_bytes() == bytes([winner])


def wake_a_superseded_job(folder):
    """Without OCDBT both jobs use the same names."""
    writing, may_go_on = threading.Event(), threading.Event()

    def held_up():
        writing.set()
        may_go_on.wait()
        return state_at(1)["w"]

    older = manager(folder, checkpoint_storage_use_ocdbt=False)
    older.save(1, {"w": checkpointing.Deferred((2000,), np.float32, held_up)})
    writing.wait()
    save(folder, state_at(2), step=1, checkpoint_storage_use_ocdbt=False)
    may_go_on.set()
    with pytest.raises(checkpointing.SupersededError):
        older.close()
    assert_same(restore(folder, state_at(0)).state, state_at(2))


def test_a_second_writer_replaces_nothing(front):
    front.run(race)
    front.run(wake_a_superseded_job)


def fill_list_and_remove(folder):
    root, names = locate(folder), [f"{number:04}" for number in range(1010)]
    for_each(names, lambda name: (root / name).write_bytes(b"x"))
    assert root.children() == sorted(root.files()) == [file.name for file in (root / "*").glob()] == names
    root.remove()
    assert root.files() == {}


def test_listing_and_deleting_go_on_past_a_thousand_keys(front):
    front.run(fill_list_and_remove)


def save_odd_names(folder):
    folder, names = f"{folder}/a b+c [1]*%20#?模型", ["a b", "a+b", "50%20#?", "[1]*{x}", "café", "a=b&c<"]
    states = [{name: noise((5,), seed=(step, n)) for n, name in enumerate(names)} for step in range(2)]
    for step, state in enumerate(states):
        save(folder, state, step, checkpoint_storage_use_ocdbt=False, max_num_checkpoints_to_keep=1)
    assert_same(restore(folder, states[0]).state, states[1])
    assert names_in(folder) == ["1", "_launches"]


def test_a_run_and_its_arrays_may_have_odd_names(front):
    front.run(save_odd_names)


def save_until_preempted(folder):
    with manager(folder, max_num_checkpoints_to_keep=1) as saver:
        for step in range(1000):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            is_last = saver.reached_preemption(step)
            assert saver.save(step, state_at(step))
            if is_last:
                return step


def test_a_deletion_that_hangs_delays_neither_later_saves_nor_the_exit_on_preemption(front):
    held, release, in_time = threading.Event(), threading.Event(), []

    def answer(request):
        if request.method == "DELETE" and request.names("/run/0/commit_success.txt"):
            held.set()
            in_time.append(release.wait(PATIENCE))
        return request.forward()

    front.answer = answer
    with client_process(front.environment) as job:
        last = job.submit(save_until_preempted, front.folder).result()
        assert (held.is_set(), in_time) == (True, [])
    release.set()
    assert front.run(go_on) == last
    assert front.run(names_in) == [str(last + 1), "_launches"]


def save_and_restore(folder, nbytes, cap):
    state = {"w": np.arange(nbytes // 4, dtype=np.uint32)}
    save(folder, state, checkpoint_storage_concurrent_gb=cap / 2**30)
    assert np.array_equal(restore(folder, state).state["w"], state["w"])


@only_gs
def test_uploads_and_downloads_use_many_streams_at_once(front):
    """No data file moves before 16 are under way."""
    gates = {changes: threading.Barrier(16, timeout=PATIENCE) for changes in (True, False)}

    def answer(request):
        if request.names("/run/0/items/ocdbt.process_0/d/"):
            gates[request.changes].wait()
        return request.forward()

    front.answer = answer
    front.run(save_and_restore, 128 * MIB, 4096 * MIB)
    assert not any(gate.broken for gate in gates.values())


def continue_a_journal(folder, size):
    journal = Journal(file := locate(folder) / str(size), start := bytes(size))
    journal.append(b"one more line\n")
    journal.close(PATIENCE)
    assert file.read_bytes() == start + b"one more line\n"


def test_what_a_journal_transfers_for_a_line_does_not_grow_with_its_file(front):
    def answer(request):
        moved.append(len(request.body) + len((reply := request.forward()).body))
        return reply

    front.answer, costs = answer, []
    for size in (6 * MIB, 18 * MIB):
        moved = []
        front.run(continue_a_journal, size)
        costs.append(sum(moved) - 2 * size)  # it is written once, and the test reads it
    assert max(costs) < 10_000


def warnings_at_the_start(folder):
    logger.addHandler(handler := logging.handlers.BufferingHandler(100))
    manager(folder).close()
    logger.removeHandler(handler)
    return "\n".join(record.getMessage() for record in handler.buffer)


def use_credentials(folder, file):
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)


@only_gs
def test_what_cloud_storage_cannot_do_is_refused_and_what_costs_is_named(front, tmp_path):
    assert front.run(warnings_at_the_start) == ""
    front.settings |= {
        "softDeletePolicy": {"retentionDurationSeconds": "604800"},
        "versioning": {"enabled": True},
    }
    warnings = front.run(warnings_at_the_start)
    assert "billed for 7 more days" in warnings
    assert "keeps old versions" in warnings
    for setting, reason in (
        ({"retentionPolicy": {"retentionPeriod": "9"}}, "retention"),
        ({"locationType": "zone"}, "zonal"),
    ):
        front.settings |= setting
        with pytest.raises(checkpointing.UsageError, match=reason):
            front.run(go_on)

    front.answer = lambda request: Reply(400) if request.changes else request.forward()  # no upload works
    with pytest.raises(checkpointing.UsageError, match="zonal"):
        front.run(go_on)

    front.answer = lambda request: request.forward()
    (file := tmp_path / "federated.json").write_text(json.dumps({"type": "external_account"}))
    front.run(use_credentials, file)
    with pytest.raises(checkpointing.UsageError, match="credentials of the type 'external_account'"):
        front.run(go_on)


@only_gs
def test_a_missing_bucket_and_missing_rights_are_named(front):
    with pytest.raises(checkpointing.UsageError, match="no bucket 'absent'"):
        front.client.submit(go_on, "gs://absent/run").result()
    refusal = Reply(403, json.dumps({"error": {"message": "storage.objects.list denied"}}).encode())
    front.answer = lambda request: refusal
    with pytest.raises(checkpointing.UsageError, match=r"storage\.objects\.list denied"):
        front.run(go_on)
