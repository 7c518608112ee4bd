import json
import time

import numpy as np
import pytest

from MaxText.checkpointing import CheckpointError
from MaxText.checkpointing.run import Ledger, Record
from MaxText.checkpointing.run.launches import goodput, unjoined
from MaxText.ckpt import advice
from MaxText.runtime.storage import locate
from tests.ckpt.tool import ckpt, ckpt_json, copy_of_maxtext_run, refusal
from tests.support import states
from tests.support.processes import REPOSITORY


def launch(refreshed, **ledger):
    return Record("id", "run", "host", 1, ledger["began"], refreshed, "cause" in ledger, {}, ledger=ledger)


def test_every_second_is_counted_once():
    """Steps take 2 s. The first launch is killed at step 50, and the second goes on from step 40."""
    steps = {"first_step": 0, "first_step_at": 1010, "last_step": 50, "last_step_at": 1114}
    saves = {"pause_seconds": 4, "saves": 2, "save_pause_seconds": 4, "save_seconds": 20}
    killed = launch(1114, began=1000, **steps, **saves)
    steps = {"first_step": 41, "first_step_at": 1158, "last_step": 91, "last_step_at": 1262}
    ending = {"resumed_from": 40, "restore_seconds": 3, "ended_at": 1262, "cause": "finished"}
    accounts = goodput.accounts([killed, launch(1262, began=1150, **steps, **saves, **ending)])
    assert [(x.cause[:6], x.redone_steps) for x in accounts] == [("killed", 10), ("finish", 0)]
    expected = {"training": 180, "redone": 20, "pauses": 8, "start_up": 15, "restoring": 3, "downtime": 36}
    assert goodput.totals(accounts) == pytest.approx(expected)
    best = advice.suggest(accounts)
    assert (best.failures, best.seconds_between_failures, best.pause_seconds) == (1, 226, 2)
    assert best.checkpoint_period == pytest.approx((2 * 2 * 226) ** 0.5 / 2, rel=0.1)  # Young's formula


def train(run, last, error=None):
    with states.manager(run, checkpoint_period=4) as manager:
        restored = manager.restore({"w": np.zeros(2)})
        for step in range(restored.step + 1 if restored else 0, last + 1):
            time.sleep(0.002)
            manager.save(step, {"w": np.ones(2)})
        if error:
            manager.note("Step 5 looked odd.")
            raise error


def test_a_library_users_launches_are_listed_with_their_causes(tmp_path):
    with pytest.raises(ValueError, match="no more"):
        train(tmp_path / "run", 6, ValueError("no more \x1b[2Jdata"))
    train(tmp_path / "run", 9)
    ckpt("rewind", tmp_path / "run", 4)
    report = ckpt_json("report", tmp_path / "run", "--timeline", tmp_path / "run.png")
    found = [
        (x["cause"][:7], x["resumed_from"], x["last_step"], x["redone_steps"]) for x in report["launches"]
    ]
    assert found == [("failed:", None, 6, 2), ("finishe", 4, 9, 0), ("rewound", None, None, 0)]
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert 0 < report["goodput"] < 1
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    text = ckpt("report", tmp_path / "run").stdout
    assert all(
        x in text for x in ("no more", "Launch 1: Step 5 looked odd.", "Goodput: ", "checkpoint_period=")
    )
    assert "\x1b" not in text
    assert ".png, .svg or .pdf" in refusal("report", tmp_path / "run", "--timeline", tmp_path / "run.txt")


def test_runs_with_no_record_or_one_of_the_first_format_are_no_error(tmp_path):
    assert "no record of a launch" in refusal("report", copy_of_maxtext_run(tmp_path))
    old = REPOSITORY / "tests/fixtures/format_1_tiers/run"
    assert [x["cause"] for x in ckpt_json("report", old)["launches"]] == ["ended"]
    assert "ended" in ckpt("report", old, "--timeline", tmp_path / "old.svg").stdout


def test_a_record_with_unknown_fields_is_read_and_a_damaged_one_is_left_out(tmp_path):
    for last in (1, 5, 9):
        train(tmp_path, last)
    first, second = sorted((tmp_path / "_launches/history").iterdir())
    first.write_text("{")
    content = json.loads(second.read_text())
    second.write_text(json.dumps(content | {"new": 1, "ledger": content["ledger"] | {"new": 1}}))
    assert [x["last_step"] for x in ckpt_json("report", tmp_path)["launches"]] == [5, 9]


def test_a_run_that_never_failed_has_no_failure_rate_and_no_outage(tmp_path):
    train(tmp_path, 9)
    report = ckpt_json("report", tmp_path)
    assert (report["suggestion"], report["outage"]) == (None, None)
    assert "expect one" not in ckpt("report", tmp_path).stdout


def test_an_outage_lasts_until_now_and_each_launch_that_failed_to_join_counts_once(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="lost"):
        train(tmp_path, 6, ValueError("lost"))
    for _ in range(2):
        began = time.time()
        with monkeypatch.context() as patch:
            patch.setattr(unjoined, "Ledger", lambda began=began: Ledger(began=began))
            for process in range(3):
                unjoined.record(locate(tmp_path), CheckpointError(f"Process {process} waited."))
    later = time.time() + 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        report, status = ckpt_json("report", tmp_path), ckpt_json("status", tmp_path, status=1)
        assert "has had no job for 60.0 min" in ckpt("report", tmp_path).stdout
    joining = ["failed while joining: Process 0 waited."] * 2
    assert [x["cause"] for x in report["launches"][1:]] == joining
    assert min(report["seconds"]["downtime"], status["down_seconds"]) >= 3600
    assert (report["suggestion"]["failures"], status["failed_joins"], status["cause"]) == (1, 2, joining[0])
    train(tmp_path, 9)
    report, status = ckpt_json("report", tmp_path), ckpt_json("status", tmp_path)
    assert ([x["cause"] for x in report["launches"][1:]], report["outage"]) == ([*joining, "finished"], None)
    assert (status["failed_joins"], status["restarts"]) == (2, 3)


def test_a_launch_that_fails_to_join_takes_nothing_from_a_running_job(tmp_path):
    with states.manager(tmp_path) as manager:
        unjoined.record(locate(tmp_path), CheckpointError("Nobody came."))
        assert manager.save(0, {"w": np.ones(2)}, force=True)
        manager.wait_until_finished()
        assert ckpt_json("status", tmp_path)["state"] == "running"
    assert ckpt_json("report", tmp_path)["outage"] is None


def test_a_host_is_named_for_repeated_failures_or_steady_slowness_whatever_its_number():
    def suspects(*launches):
        records = []
        for hosts, culprits, saves in launches:
            ledger = Ledger(began=1, hosts=list(hosts), culprits=culprits, cause="failed: x")
            for seconds in saves:
                ledger.written(seconds)
            records.append(launch(2, **json.loads(json.dumps(vars(ledger)))))
        return [(x.host, x.reason) for x in advice.suspects(goodput.accounts(records))]

    assert suspects(("abc", {"1": "died"}, []), ("bca", {"1": "died"}, [])) == []
    assert suspects(("abc", {"1": "died"}, []), ("acb", {"2": "hung"}, [])) == [
        ("b", "Of 2 failures, it died in 1, hung in 1.")
    ]
    assert suspects(("abc", {}, [[1, 1, 4]] * 3), ("cab", {}, [[4, 1, 1]] * 2 + [[1, 2, 1]])) == [
        ("c", "It was last at 5 of 6 saves, and took 4.0 s where the others took 1.0 s.")
    ]
    assert suspects(("abc", {}, [[9, 9, 10]] * 9)) == suspects(("abc", {}, [[1, 1, 4], [1, 4, 1]] * 9)) == []
