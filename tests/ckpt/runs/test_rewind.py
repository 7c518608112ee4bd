import shutil

import numpy as np
import pytest

from MaxText.checkpointing.directory.commit import Commit
from tests.ckpt.tool import ckpt, ckpt_json, copy_of_maxtext_run, refusal, save
from tests.support import states
from tests.support.states import contents


def train(run, *numbers, value=0):
    return save(run, {step: {"w": np.array([step, value])} for step in numbers})


def resumed(run):
    with states.manager(run) as manager:
        return manager.restore({"w": np.array([0, 0])}).state["w"].tolist()


def test_the_next_launch_continues_from_the_step_and_undoing_restores_every_byte(tmp_path):
    later = contents(train(tmp_path, 1, 2, 3) / "3")
    assert "continues from step 1" in ckpt("rewind", tmp_path, 1).stdout
    assert resumed(tmp_path) == [1, 0]
    assert ckpt_json("rewind", tmp_path, "--undo")["moved"] == {"2": f"{tmp_path}/2", "3": f"{tmp_path}/3"}
    assert (resumed(tmp_path), contents(tmp_path / "3")) == ([3, 0], later)
    assert "no rewind to undo" in refusal("rewind", tmp_path, "--undo")


def test_rewinds_are_undone_one_by_one(tmp_path):
    train(tmp_path, 1, 2, 3)
    arguments = (2, 1, 1, "--undo", "--undo")
    assert [ckpt_json("rewind", tmp_path, each)["continues_from"] for each in arguments] == [2, 1, 1, 2, 3]


def test_two_histories_never_mix(tmp_path):
    ckpt("rewind", train(tmp_path, 1, 2, 3), 1)
    train(tmp_path, 2, value=7)
    before = contents(tmp_path)
    assert "has saved steps 2 since it was rewound to step 1" in refusal("rewind", tmp_path, "--undo")
    assert contents(tmp_path) == before

    ckpt("rewind", tmp_path, 1)
    assert list(ckpt_json("rewind", tmp_path, "--undo")["moved"]) == ["2"]
    assert resumed(tmp_path) == [2, 7]


def test_undoing_names_the_steps_that_were_removed_meanwhile(tmp_path):
    moved = ckpt_json("rewind", train(tmp_path, 1, 2, 3), 1)["moved"]
    shutil.rmtree(moved["3"])
    assert "no longer holds steps 3" in ckpt("rewind", tmp_path, "--undo").stderr
    assert resumed(tmp_path) == [2, 0]


def test_both_are_refused_while_a_job_is_writing(tmp_path):
    ckpt("rewind", train(tmp_path, 1, 2, 3), 2)
    with states.manager(tmp_path) as manager:
        for argument in (1, "--undo"):
            assert "A job is writing" in refusal("rewind", tmp_path, argument)
        assert manager.save(5, {"w": np.array([5, 0])})
    assert resumed(tmp_path) == [5, 0]


def test_a_step_that_does_not_exist_is_refused_with_those_that_do(tmp_path):
    assert "it has steps 1, 3" in refusal("rewind", train(tmp_path, 1, 3), 2)


@pytest.mark.parametrize("then", [["--undo"], [1, "--undo"]])
def test_an_interrupted_rewind_changes_nothing_and_can_be_finished_or_undone(tmp_path, monkeypatch, then):
    train(tmp_path, 1, 2, 3)
    move = Commit.move

    def move_and_stop(*arguments):
        move(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Commit, "move", move_and_stop)
        assert ckpt("rewind", tmp_path, 1).returncode == 130
    assert resumed(tmp_path) == [3, 0]
    for argument in then:
        ckpt_json("rewind", tmp_path, argument)
    assert [(step["step"], step["state"]) for step in ckpt_json("ls", tmp_path)["steps"]] == [
        (step, "good") for step in (1, 2, 3)
    ]


def test_maxtexts_own_steps_go_and_come_back(tmp_path):
    run = copy_of_maxtext_run(tmp_path)
    before = contents(run / "20")
    assert ckpt_json("rewind", tmp_path, 10)["continues_from"] == 10
    assert ckpt_json("rewind", tmp_path, "--undo")["continues_from"] == 20
    assert contents(run / "20") == before
