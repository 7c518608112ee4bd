"""Steps that are trained a second time are compared with the first."""

import errno
import json
import logging
import math
import platform
import shutil
import zlib

import pytest

from MaxText import checkpointing
from MaxText.data import Batch
from MaxText.runtime.storage import DiskLocation
from tests.ckpt.tool import ckpt, ckpt_json


@pytest.fixture
def again(train, caplog):
    """Steps 0 to 7 have been trained, and 4 is the last that is saved. Returns what the next launch logs."""
    caplog.set_level(logging.INFO)
    run = train(steps=8)
    shutil.rmtree(f"{run.checkpoints}/7")

    def launch(**flags):
        caplog.clear()
        launch.run = train(**{"steps": 8, "save_checkpoint_on_completion": False} | flags)
        return caplog.text + str(launch.run.error or "")

    launch.folder = run.checkpoints
    return launch


def off_by_a_bit(at, bits=1):
    return lambda step: step + (step == at) * bits * 2**-21


def last_note(folder):
    return [line for line in ckpt("report", folder).stdout.splitlines() if line.startswith("Launch ")][-1]


def test_a_step_that_differs_by_one_bit_ends_the_launch_with_status_1_and_is_not_saved(again):
    assert "Steps 5 to 7 were trained again, and agree: the same batches, and the same losses bit" in again()
    assert "Step 6 was trained again, and differs" in again(loss=off_by_a_bit(6), checkpoint_period=6)
    assert (again.run.error.exit_status, again.run.steps()) == (1, [0, 4])
    assert "Suspect the hardware" in ckpt_json("report", again.folder)["launches"][-1]["alarms"][0]


def test_a_wrong_update_is_found_in_its_own_step(again):
    assert "Step 5 was trained again, and differs" in again(grad_norm=off_by_a_bit(5), checkpoint_period=1)
    assert again.run.steps() == [0, 4]


@pytest.mark.parametrize(
    ("tries", "verdict"),
    [
        ([1, 0], "the result of launch 1 (on HOST), which stands. Suspect launch 2 (on b), which"),
        ([1, 1], "the result of launch 2 (on b), which stands. Suspect launch 1 (on HOST), which"),
        ([1, 2, 1], "launch 2 (on b), which stands. Suspect launch 1 (on HOST) and launch 3 (on c), which"),
    ],
)
def test_a_result_that_is_seen_twice_stands_and_the_report_names_the_others(
    again, monkeypatch, tries, verdict
):
    verdict, errors = verdict.replace("HOST", platform.node()), []
    for host, bits in zip("bcd", tries, strict=False):
        monkeypatch.setattr(platform, "node", lambda host=host: host)
        again(loss=off_by_a_bit(6, bits))
        errors.append(bool(again.run.error))
    assert errors == [True] * (len(tries) - 1) + [False]
    assert verdict in last_note(again.folder)
    log = again(loss=off_by_a_bit(6, tries[-1]))
    assert "Steps 5 to 7 were trained again, and agree" in log
    assert "decided" not in log


def test_a_step_that_is_not_finite_both_times_is_no_difference(again):
    for _ in range(2):
        assert "Step 8 is not finite" in again(steps=9, loss=lambda step: math.nan if step == 8 else step)
        assert again.run.error.exit_status == 2


def test_the_journal_of_format_2_is_compared_with(again, tmp_path):
    file = tmp_path / "checkpoints/_launches/steps.jsonl"
    old = [tuple(json.loads(line)[:6]) for line in file.read_text().splitlines()[1:]]
    file.write_text("".join(json.dumps([*x, zlib.crc32(repr(x).encode())]) + "\n" for x in old))
    assert "computed by an earlier launch" in again(loss=lambda step: step + 1)


def test_on_another_mesh_rounding_is_allowed_for_and_no_more(again):
    assert "the same losses but for rounding" in again(loss=lambda x: x + 1e-4, ici_data_parallelism=2)
    assert "Step 5 was trained again, and differs" in again(loss=lambda x: x + 0.5, ici_data_parallelism=4)
    assert "Suspect launch" in again(loss=lambda x: x + 0.5001, ici_data_parallelism=4)
    assert again.run.error is None


def test_changed_flags_and_skipped_batches_raise_no_alarm(again):
    assert "the losses were not compared" in again(loss=lambda step: step + 1, learning_rate=0.5)
    checkpointing.rewind(again.folder, 4, skip=1)
    assert "trained again" not in again(loss=lambda step: step + 2, learning_rate=0.5)


def test_another_batch_is_reported(again, monkeypatch):
    monkeypatch.setattr(Batch, "digest", "0")
    assert "Suspect the data" in again()


def test_a_launch_that_cannot_read_the_earlier_results_trains_nothing(again, monkeypatch):
    def read_bytes(file, *others, original=DiskLocation.read_bytes):
        if file.name == "steps.jsonl":
            raise OSError(errno.EIO, "Input/output error")
        return original(file, *others)

    monkeypatch.setattr(DiskLocation, "read_bytes", read_bytes)
    assert "Input/output error" in again()
    assert again.run.events == []


def test_a_damaged_journal_raises_no_alarm(again, tmp_path):
    file = tmp_path / "checkpoints/_launches/steps.jsonl"
    file.write_text(file.read_text().replace(" 7.0,", " 7.5,"))
    assert "Steps 5 to 6 were trained again, and agree" in again()
