import contextlib
import time

import numpy as np
import pytest

from MaxText.checkpointing.manager import at_exit
from MaxText.checkpointing.run import rewinding
from MaxText.runtime.storage.disk import DiskLocation
from tests.ckpt.runs.test_report import train
from tests.ckpt.tool import ckpt, ckpt_json, copy_of_maxtext_run, refusal
from tests.support import states
from tests.support.processes import REPOSITORY

STATE = {"w": np.ones(2)}


def test_it_alerts_for_an_unfinished_run_with_no_job_or_no_recent_step(tmp_path):
    run = tmp_path / 'a "run"'
    with contextlib.suppress(ValueError), states.manager(run) as manager:
        assert "no checkpoint" in ckpt_json("status", run, "--max-age", 1e-9, status=1)["alert"]
        manager.save(3, STATE, force=True)
        manager.wait_until_finished()
        found = ckpt_json("status", run, "--max-age", 3600)
        assert (found["state"], found["checkpoint_step"], len(found["hosts"])) == ("running", 3, 1)
        assert manager.role.figures().keys() <= found.keys()
        assert "old" in ckpt_json("status", run, "--max-age", 1e-9, status=1)["alert"]
        raise ValueError("no \x1b[2Jdata")
    result = ckpt("status", run)
    assert (result.returncode, "ValueError: no \\x1b" in result.stdout) == (1, True)
    gauges = ckpt("status", run, "--prometheus").stdout.splitlines()
    label = f'{{run="{tmp_path}/a \\"run\\""}}'
    assert {f"maxtext_run_{x}{label} {y}" for x, y in [("alive", 0), ("alert", 1), ("step", 3)]} < {*gauges}
    train(run, 4)
    assert ckpt_json("status", run, "--max-age", 1e-9)["state"] == "finished"


def test_its_sums_are_those_of_report_and_its_requests_do_not_grow(tmp_path, monkeypatch):
    def requests():
        made = []
        with monkeypatch.context() as patch:
            for name in ("children", "read_bytes", "exists", "files", "is_file"):
                real = getattr(DiskLocation, name)
                patch.setattr(DiskLocation, name, lambda x, real=real: made.append(x) or real(x))
            ckpt_json("status", tmp_path)
        return len(made)

    train(tmp_path, 6)
    few = requests()
    train(tmp_path, 14)
    train(tmp_path, 22)
    ckpt("rewind", tmp_path, 8)
    states.flip_bit(tmp_path / "8/_MANIFEST.json")
    with states.manager(tmp_path, checkpoint_period=4) as manager:
        for _ in range(2):
            for step in range(manager.restore(STATE).step + 1, 14):
                time.sleep(0.002)
                manager.save(step, STATE)
            manager.rewind(8, cause="rolled back: a spike")
    train(tmp_path, 40)
    found, report = ckpt_json("status", tmp_path), ckpt_json("report", tmp_path)
    names = ("step", "checkpoint_step", "restarts", "rollbacks", "damaged_steps")
    assert [found[name] for name in names] == [40, 40, 4, 2, 1]
    assert report["seconds"]["redone"] > 0
    for name in ("goodput", "wall_seconds"):
        assert found[name] == pytest.approx(report[name])
    assert requests() == few <= 8


def test_runs_of_the_first_format_and_of_other_writers(tmp_path):
    assert "no record of a launch" in refusal("status", copy_of_maxtext_run(tmp_path))
    found = ckpt_json("status", REPOSITORY / "tests/fixtures/format_1_tiers/run")
    assert (found["state"], found["step"] is None) == ("finished", False)


def test_damaged_sums_keep_no_run_from_resuming(tmp_path):
    train(tmp_path, 1)
    (file,) = (x for x in (tmp_path / "_launches").iterdir() if x.suffix != ".steps")
    file.write_text(file.read_text().replace('"stretches": []', '"stretches": [[0, 0, 1], [0, 1, 2, 5]]'))
    train(tmp_path, 4)
    assert ckpt_json("status", tmp_path)["restarts"] == 1


@pytest.mark.parametrize(("uncaught", "state"), [("failed: ValueError: no data", "down"), (None, "finished")])
def test_a_manager_that_is_closed_during_an_error_has_finished_only_if_the_program_gets_over_it(
    tmp_path, monkeypatch, uncaught, state
):
    monkeypatch.setattr(at_exit, "closers", lambda closers=set(): closers)
    manager = states.manager(tmp_path)
    with contextlib.suppress(ValueError):
        try:
            manager.save(3, STATE, force=True)
            raise ValueError("no data")
        finally:
            manager.close()
    assert ckpt_json("status", tmp_path, status=1)["cause"] == "failed: ValueError: no data"
    for close in at_exit.closers():
        close(uncaught)
    assert ckpt_json("status", tmp_path, status=int(state == "down"))["state"] == state


def test_a_rewind_that_fails_does_not_finish_the_run(tmp_path, monkeypatch):
    train(tmp_path, 9)
    monkeypatch.setattr(rewinding, "go_back", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rewinding.rewind(tmp_path, 4)
    assert ckpt_json("status", tmp_path, status=1)["state"] == "down"
