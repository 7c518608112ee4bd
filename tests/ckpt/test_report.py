import json
import time

import numpy as np
import pytest

from MaxText.checkpointing.run import Record
from MaxText.ckpt import goodput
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
    advice = goodput.suggest(accounts)
    assert (advice.failures, advice.seconds_between_failures, advice.pause_seconds) == (1, 226, 2)
    assert advice.checkpoint_period == pytest.approx((2 * 2 * 226) ** 0.5 / 2, rel=0.1)  # Young's formula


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
