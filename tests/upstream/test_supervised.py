"""Google's MaxText with the launcher, the watchdog and the guard. CI runs the first test."""

import json
import pathlib
import re

import pytest

from tests.support import maxtext
from tests.support.maxtext import STOCK, Run

pytestmark = [
    pytest.mark.optional,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not maxtext.installed_at(), reason="needs Google's MaxText; run make test-maxtext"),
]

FAULTY = pathlib.Path(__file__).with_name("faulty.py")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return maxtext.write_text_records(tmp_path_factory.mktemp("text"))


def plan(run, *faults):
    for process in range(run.processes):
        (folder := run.folder / f"faults{process}").mkdir()
        for name in faults:
            (folder / name).touch()


def position(run, step):
    return json.loads(next((run.checkpoints / f"{step}/iter").glob("process_0-*")).read_text())


def test_a_nan_a_hang_and_sigterm_leave_the_run_that_stock_trains(tmp_path, text):
    stock, run = (Run(tmp_path / name, steps=12, checkpoint_period=4, **text) for name in ("stock", "ours"))
    stock.launch(STOCK)
    plan(run, "2.nan", "7.hang", "9.SIGTERM")
    launcher = ["-m", "MaxText.launch", "--max-restarts=1", "--set=step_timeout_seconds=10", "--", FAULTY]
    with run.start(launcher, max_rollbacks=1) as job:
        (result,) = job.wait()
    log = result.stdout + result.stderr
    assert result.returncode == 75, log
    for line in (
        r"Step 2 is not finite.*Going back to step 0, and training the same batches again",
        r"its trouble did not recur",
        r"made no progress in the work after step 6[\s\S]*in faulty",
        r"Resumed from step 4",
        r"Steps 5 to 5 were trained again, and agree: the same batches, and the same losses bit for bit",
    ):
        assert re.search(line, log), log
    last = run.steps()[-1]
    assert last in (9, 10)
    run.launch(STOCK)
    assert run.losses() == {step: loss for step, loss in stock.losses().items() if step > last}


def test_two_processes_skip_the_batches_of_a_nan_that_recurs(tmp_path, text):
    whole, run = (Run(tmp_path / name, 2, checkpoint_period=2, **text) for name in ("whole", "run"))
    plan(run, "4.nan.first", "4.nan.second")
    log = run.launch([FAULTY], steps=6, max_rollbacks=1)
    assert "Going back to step 2, and skipping 2 batches after step 2" in log
    whole.launch(STOCK, steps=8)
    assert position(run, 5) == position(whole, 7)


def test_a_nan_is_never_saved_unless_maxtext_is_told_to_train_on(tmp_path):
    run = Run(tmp_path, steps=4, checkpoint_period=1)
    plan(run, "2.nan.first", "2.nan.second")
    assert "Step 2 is not finite" in run.launch([FAULTY], status=2)
    assert run.steps() == [0, 1]
    run.launch([FAULTY], abort_on_nan_loss=False)
    assert run.steps() == [0, 1, 2, 3]


def test_the_launcher_makes_up_a_job_and_restarts_it_after_a_kill(tmp_path, text):
    run = Run(tmp_path, steps=6, checkpoint_period=2, skip_jax_distributed_system=False, **text)
    plan(run, "3.SIGKILL")
    launcher = ["-m", "MaxText.launch", "--processes=2", "--max-restarts=1", "--", FAULTY]
    with run.start(launcher) as job:
        (result,) = job.wait()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Resumed from step 2" in result.stdout + result.stderr
    assert position(run, 5)
    assert (run.checkpoints / "5/iter/process_1-of-2.json").exists()
