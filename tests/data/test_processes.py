"""Real processes: jobs that change size, and data workers."""

import json
import os
import pathlib
import signal
import time

import psutil
import pytest

from MaxText.runtime.errors import CheckpointError, UsageError
from tests.data import samples
from tests.data.samples import digests, lines_of_every_process, stored
from tests.support.processes import Job, run_job

pytestmark = pytest.mark.slow

READER = pathlib.Path(__file__).with_name("reader.py")


def reader(folder, launch, steps, sharers=1, **flags):
    flags = {"run_name": "x", "max_target_length": 16, "data_cache_dir": folder / "cache", **flags}
    return [READER, folder, launch, steps, sharers, *(f"{key}={value}" for key, value in flags.items())]


def new_children(before):
    return [child for child in psutil.Process().children() if child not in before]


def test_two_then_three_then_one_process_read_what_one_reads(open_batches, tmp_path):
    web = samples.write_jsonl(tmp_path / "web.jsonl", [*samples.texts(150), "", "long" * 100])
    books = samples.write_examples(tmp_path / "books.array_record", samples.texts(100, seed=1))
    files = f"{web},0.7;{books},0.3"
    flags = {"global_batch_size": 12, "min_document_tokens": 8, "num_epoch": 1}
    expected = [f"batch {batch.digest} {batch.tokens}" for batch in open_batches(files, **flags)]

    flags["grain_train_files"] = files
    launches = [
        run_job(reader(tmp_path, 0, 4, sharers=2, **flags), processes=2, devices=2),
        run_job(reader(tmp_path, 1, 5, grain_prefetch_batches=0, **flags), processes=3),
        run_job(reader(tmp_path, 2, 1000, grain_worker_count=1, **flags), devices=4),
    ]
    assert [line for results in launches for line in lines_of_every_process(results)] == expected
    assert list(json.loads((tmp_path / "1.2.json").read_text())["bookmarks"]) == ["8", "9", "10", "11"]


def test_all_hosts_end_on_the_same_step_though_one_runs_out_first(tmp_path):
    file = samples.write_text(tmp_path / "a.txt", ["a" * 39, "b"])
    flags = {
        "grain_train_files": file,
        "global_batch_size": 2,
        "num_epoch": 1,
        "enable_data_shuffling": False,
    }
    lines = lines_of_every_process(run_job(reader(tmp_path, 0, 1000, **flags), processes=2))
    assert [int(line.split()[2]) for line in lines] == [18, 16, 8]


def test_hosts_that_see_different_files_all_stop(tmp_path):
    for process in 0, 1:
        samples.write_text(tmp_path / f"{process}.txt", samples.texts(seed=process))
    for result in run_job(reader(tmp_path, 0, 1, grain_train_files=tmp_path / "{process}.txt"), processes=2):
        assert "The hosts do not all see the same data" in result.stdout


@pytest.mark.parametrize(("kind", "rows", "streams"), [("grain", 2, 6), ("synthetic", 4, 2)])
def test_workers_change_no_batch_and_end_with_close(open_batches, corpus, kind, rows, streams):
    flags = {"dataset_type": kind, "global_batch_size": rows, "data_streams": streams}
    reference = open_batches(corpus, **flags)
    next(reference)
    before = psutil.Process().children()
    batches = open_batches(corpus, grain_worker_count=2, **flags)
    batches.set_states(stored(reference))
    assert not new_children(before)
    assert digests(batches, 20) == digests(reference, 20)
    assert batches.get_state() == reference.get_state()
    assert len(new_children(before)) == 2
    batches.close()
    assert not new_children(before)


@pytest.mark.parametrize(("workers", "prefetch"), [(0, 0), (0, 4), (1, 4)])
def test_an_error_arrives_intact_at_the_batch_it_belongs_to(open_batches, tmp_path, workers, prefetch):
    file = samples.write_jsonl(tmp_path / "a.jsonl", [[1] * 17] * 9 + [[1, 320]])
    flags = {"tokenize_train_data": False, "enable_data_shuffling": False}
    batches = open_batches(file, grain_worker_count=workers, grain_prefetch_batches=prefetch, **flags)
    digests(batches, 2)
    state = batches.get_state()
    with pytest.raises(UsageError) as raised:
        next(batches)
    assert str(raised.value) == f"{file}, line 10: token 320 is beyond vocab_size=320."
    assert batches.get_state() == state


def test_a_worker_outlasts_requests_to_stop_and_its_death_is_reported(open_batches, corpus):
    before = psutil.Process().children()
    batches = open_batches(corpus, grain_worker_count=1, max_target_length=2048)
    next(batches)
    (worker,) = new_children(before)
    assert worker.environ()["JAX_PLATFORMS"] == "cpu"
    assert os.getpgid(worker.pid) != os.getpgid(0)
    worker.send_signal(signal.SIGINT)
    worker.send_signal(signal.SIGTERM)
    worker.send_signal(signal.SIGUSR1)
    digests(batches, 8)
    worker.kill()
    with pytest.raises(CheckpointError, match=rf"worker \(process {worker.pid}\) was killed by signal 9"):
        digests(batches, 8)


def test_a_worker_dies_with_a_parent_that_is_killed(corpus, tmp_path):
    with Job(reader(tmp_path, 0, 10**9, grain_train_files=corpus, grain_worker_count=1)) as job:
        job.wait_for("^batch")
        (worker,) = psutil.Process(job.processes[0].pid).children()
        job.signal(0, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while is_alive(worker):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
