"""Votes among threads: every process gets the same result or the same error, and nobody polls."""

import threading
import time

import pytest

from MaxText.runtime.concurrency import threads
from MaxText.runtime.errors import CheckpointError, DamageError, StallError
from MaxText.runtime.job.step_call import StepCall
from tests.support.board import MemoryBoard, on_threads


def fail(error):
    raise error


def test_all_get_the_decision_on_the_votes_in_order_and_old_keys_are_cleared():
    def job(channel):
        return [channel.run("voting", lambda _, n=n: n * channel.process, list) for n in range(30)]

    board = MemoryBoard()
    assert on_threads(5, job, board=board) == [[[0, n, 2 * n, 3 * n, 4 * n] for n in range(30)]] * 5
    assert len({key.split("/")[1] for key in board.entries}) == 1


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_error_reaches_all_without_waiting_for_the_others_and_the_next_phase_works(culprit):
    told = threading.Barrier(4)

    def job(channel):
        over = threading.Event()
        with pytest.raises(DamageError) as caught:
            channel.run(
                "reading", lambda _: fail(DamageError("bad")) if channel.process == culprit else over.wait()
            )
        told.wait()
        over.set()
        return str(caught.value), channel.run("counting", lambda _: 1, sum)

    assert on_threads(4, job) == [(f"Process {culprit} failed while reading: bad", 4)] * 4


def test_of_several_errors_all_raise_the_same_one():
    errors = on_threads(6, lambda channel: channel.run("x", lambda _: fail(ValueError(channel.process))))
    assert all(isinstance(error, CheckpointError) for error in errors)
    assert len(set(map(str, errors))) == 1


def test_an_error_in_deciding_or_before_a_phase_reaches_all():
    def preparing(channel):
        with channel.preparing("saving"):
            assert channel.process != 1, "not ready"
        channel.run("saving", lambda _: None)

    assert all("Process 1 failed while saving" in str(error) for error in on_threads(3, preparing))
    errors = on_threads(3, lambda channel: channel.run("x", lambda _: 0, lambda votes: 1 / sum(votes)))
    assert all("ZeroDivisionError" in str(error) for error in errors)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_process_that_never_comes_is_named(absent):
    outcomes = on_threads(2, lambda channel: channel.process == absent or channel.run("x", id), timeout=0.5)
    assert isinstance(outcomes[1 - absent], StallError)
    assert f"Process {absent} " in str(outcomes[1 - absent])


def test_a_process_that_withdraws_is_not_waited_for():
    def job(channel):
        return channel.withdraw(CheckpointError("gone")) if channel.process else channel.run("saving", id)

    assert str(on_threads(2, job)[0]) == "Process 1 failed while saving: gone"


def test_texts_reach_just_those_that_want_them():
    def job(channel):
        return channel.pass_around(
            "x", {f"t{channel.process}": "é" * channel.process}, ["t2"] * (channel.process < 2)
        )

    assert on_threads(3, job) == [{"t2": "éé"}, {"t2": "éé"}, {}]


def test_waiting_costs_no_request():
    board = MemoryBoard()

    def straggle(progress):
        while len(board.entries) < 19 or board.calls["wait"] < 20:  # until the others have voted, and wait
            time.sleep(0.01)
        before = board.calls.total()
        time.sleep(1)
        return board.calls.total() - before

    assert on_threads(20, lambda channel: channel.lead("waiting", straggle), 600, board) == [0] * 20


def test_a_request_on_one_process_becomes_one_step_on_all():
    together = threading.Barrier(3)

    def job(channel):
        call, step = StepCall(channel), 0
        while not call.reached((0, step)):
            if (channel.process, step) == (2, 5):
                call.request()
            step += 1
            together.wait()  # as a training step's collectives would
        together.wait()
        call.close()
        return step

    (step,) = set(on_threads(3, job))
    assert step > 5


def test_all_learn_which_process_never_came():
    def job(channel):
        return None if channel.process == 1 else channel.run("voting", lambda _: None)

    first, _, last = on_threads(3, job, timeout=1)
    assert first.culprits == last.culprits == {"1": "hung"}


def test_racing_first_calls_build_one_value():
    second_has_come, built = threading.Event(), []

    @threads.once
    def build():
        built.append(object())
        second_has_come.set() if built[1:] else second_has_come.wait(0.2)
        return built[-1]

    calls = [threads.start("racing", build) for _ in range(2)]
    assert [call.result() for call in calls] == built * 2
