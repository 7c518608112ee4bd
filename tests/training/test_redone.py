"""Steps that are trained a second time are compared with the first."""

import logging
import shutil

import pytest

from MaxText import checkpointing
from MaxText.training import redone
from tests.ckpt.tool import ckpt_json


@pytest.fixture
def again(train, caplog):
    """Steps 0 to 7 have been trained, and 4 is the last that is saved. Returns what the next launch logs."""
    caplog.set_level(logging.INFO)
    run = train(steps=8)
    shutil.rmtree(f"{run.checkpoints}/7")

    def launch(**flags):
        caplog.clear()
        assert train(steps=8, save_checkpoint_on_completion=False, **flags).error is None
        return caplog.text

    launch.folder = run.checkpoints
    return launch


def test_one_bit_of_a_loss_is_reported_in_the_log_and_the_report(again):
    assert "Steps 5 to 7 were trained again, and agree: the same batches, and the same losses bit" in again()
    assert "Step 6 was trained again, and differs" in again(loss=lambda step: step + (step == 6) * 2**-21)
    assert "Suspect the hardware" in ckpt_json("report", again.folder)["launches"][-1]["alarms"][0]


def test_on_another_mesh_rounding_is_allowed_for_and_no_more(again):
    assert "the same losses but for rounding" in again(loss=lambda x: x + 1e-4, ici_data_parallelism=2)
    assert "Step 5 was trained again, and differs" in again(loss=lambda x: x + 0.5, ici_data_parallelism=4)


def test_changed_flags_and_skipped_batches_raise_no_alarm(again):
    assert "the losses were not compared" in again(loss=lambda step: step + 1, learning_rate=0.5)
    checkpointing.rewind(again.folder, 4, skip=1)
    assert "trained again" not in again(loss=lambda step: step + 2, learning_rate=0.5)


def test_another_batch_is_reported(again, monkeypatch):
    record = redone.Redone.record
    monkeypatch.setattr(redone.Redone, "record", lambda self, step, _, loss: record(self, step, "0", loss))
    assert "Suspect the data" in again()


def test_a_damaged_journal_raises_no_alarm(again, tmp_path):
    file = tmp_path / "checkpoints/_launches/steps.jsonl"
    file.write_text(file.read_text().replace(" 7.0,", " 7.5,"))
    assert "Steps 5 to 6 were trained again, and agree" in again()
