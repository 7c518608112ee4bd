"""The launcher around programs that know nothing of it."""

import json
import os
import pathlib
import re
import signal
import sys

import numpy as np
import pytest

from MaxText.launching import program
from MaxText.runtime.errors import UsageError
from tests.ckpt.tool import ckpt, ckpt_json
from tests.support.processes import Job
from tests.support.states import damage_value

THEIRS = str(pathlib.Path(__file__).with_name("their_train.py"))


def launch(folder, options, *words):
    return Job(
        ["-m", "MaxText.launch", "--backoff-seconds=0", *options.split(), "--", *words],
        cwd=folder,
        timeout=240,
    )


def finish(job):
    with job:
        return job.wait()[0]


def sum_after(steps):
    return np.arange(64) * sum(range(steps)) + 0.5 * steps


def beginnings(result):
    return [int(step) for step in re.findall(r"^(?:\[0\] )?begins at (\d+)", result.stdout, re.MULTILINE)]


@pytest.mark.parametrize(
    ("words", "python", "target", "arguments"),
    [
        ([THEIRS, "--", "-m", "a=b"], [sys.executable], [THEIRS], ["--", "-m", "a=b"]),
        (["python3.11", "-u", "-X", "dev", THEIRS], [sys.executable, "-u", "-X", "dev"], [THEIRS], []),
        (["/other/bin/python", "-m", "a.b", "--c"], ["/other/bin/python"], ["-m", "a.b"], ["--c"]),
        (["a.yml", "steps=1"], [sys.executable], ["-m", "MaxText.train"], ["a.yml", "steps=1"]),
        (["run_name=a.py"], [sys.executable], ["-m", "MaxText.train"], ["run_name=a.py"]),
    ],
)
def test_a_command_is_told_from_a_config(words, python, target, arguments):
    assert program.parse(words, []) == program.Program(python, target, arguments)


def test_set_gives_typed_flags_to_a_program_and_arguments_to_our_trainer():
    settings = ["checkpoint_period_seconds=1e3", "step_timeout_seconds=5", "checkpoint_fallback=false"]
    flags = {"checkpoint_period_seconds": 1000, "step_timeout_seconds": 5, "checkpoint_fallback": False}
    assert program.parse([THEIRS], settings).flags == flags
    assert program.parse(["a.yml"], settings).arguments == ["a.yml", *settings]


@pytest.mark.parametrize(
    ("words", "setting", "message"),
    [
        (["absent.py"], "checkpoint_period=1", "There is no program absent.py"),
        (["python", "-c", "pass"], "checkpoint_period=1", "Name a Python file"),
        (["-m"], "checkpoint_period=1", "Name a Python file"),
        ([THEIRS], "steps=1", "The flags are"),
        ([THEIRS], "checkpoint_period=often", "checkpoint_period=often"),
        ([THEIRS], "local_checkpoint_period=1", "go together"),
    ],
)
def test_a_mistake_is_named(words, setting, message):
    with pytest.raises(UsageError, match=message):
        program.parse(words, [setting])


@pytest.mark.slow
def test_a_program_that_never_saves_is_its_own_and_is_told_once(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").write_text("NAME = 'beside'")
    (tmp_path / "code/main.py").write_text(
        "import os, sys, beside\nprint(__name__, sys.argv, beside.NAME, 'jax' in sys.modules)\n"
        "sys.exit(2 if os.path.exists('again') else open('again', 'w').close() or 7)"
    )
    result = finish(launch(tmp_path, "--max-restarts 5", "python", "code/main.py", "--", "--help"))
    assert result.stdout.count("__main__ ['code/main.py', '--', '--help'] beside False") == 2
    assert (result.returncode, result.stderr.count("has saved nothing")) == (2, 1)


@pytest.mark.slow
def test_a_kill_a_hang_and_a_damaged_step_are_survived(tmp_path):
    for what in ("die-at-12.0", "hang-at-18.0", "exit-at-21.0"):
        (tmp_path / what).touch()
    options = "--max-restarts 5 --set step_timeout_seconds=3"
    result = finish(launch(tmp_path, options, THEIRS, "--steps", "22"))
    assert (result.returncode, beginnings(result)) == (0, [0, 11, 16, 21]), result.stderr
    assert result.stdout.count(f"__main__ {THEIRS} True 1") == 4
    assert "made no progress in the work after step 17" in result.stderr
    assert "time.sleep(1000)" in result.stderr
    causes = [x["cause"].split()[0] for x in ckpt_json("report", tmp_path / "run")["launches"]]
    assert causes == ["killed,", "failed:", "failed:", "finished"]

    damage_value(tmp_path / "run/20", sum_after(21))
    result = finish(launch(tmp_path, options, THEIRS, "--steps", "24"))
    assert (result.returncode, beginnings(result)) == (0, [16]), result.stderr
    assert f"ends with {sum_after(24).sum()}" in result.stdout


@pytest.mark.slow
def test_two_processes_save_on_request_share_an_error_and_resume_from_the_local_tier(tmp_path):
    (tmp_path / "raise-at-7.1").touch()
    tier = "enable_emergency_checkpoint=true local_checkpoint_period=1 local_checkpoint_directory=local"
    options = "--processes 2 --max-restarts 2" + "".join(f" --set {flag}" for flag in tier.split())
    with launch(tmp_path, options, THEIRS, "--every", "1000000", "--joins") as job:
        job.wait_for(r"\[1\] trained 9")
        asked = ckpt_json("save-now", tmp_path / "run")["step"]
        os.kill(int(re.findall(r"process 1: pid (\d+)", job.stdout())[-1]), signal.SIGTERM)
        job.wait_for(r"(?s)Status 75.*\[1\] trained")
        last = ckpt_json("stop", tmp_path / "run")["step"]
        (result,) = job.wait()
    first, after_error, after_signal = beginnings(result)
    assert (result.returncode, first, after_error) == (0, 0, 7), result.stderr
    assert "[0] ERROR: Process 1 failed: ZeroDivisionError: its own" in result.stderr
    assert [x["step"] for x in ckpt_json("ls", tmp_path / "run")["steps"]] == [asked, after_signal - 1, last]
    assert "ends with" not in result.stdout


A_MANAGER_FOR_EACH_SAVE = """
import os, sys, numpy as np, orbax.checkpoint as ocp
for step in map(int, sys.argv[2:]):
    with ocp.CheckpointManager(os.path.abspath("run")) as manager:
        manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
os.kill(os.getpid(), 9) if sys.argv[1] == "killed" else sys.exit(int(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_program_with_a_manager_for_each_save_has_finished_only_when_it_ends(tmp_path):
    def state_after(*arguments):
        finish(launch(tmp_path, "", "main.py", *arguments))
        return json.loads(ckpt("status", tmp_path / "run", "--json").stdout)["state"]

    (tmp_path / "main.py").write_text(A_MANAGER_FOR_EACH_SAVE)
    assert state_after("killed", "0", "1") == "between saves"
    assert ckpt("status", tmp_path / "run").returncode == 0
    assert ckpt("status", tmp_path / "run", "--max-age", "0.001").returncode == 1
    assert [state_after("3", "2"), state_after("0", "3", "4")] == ["down", "finished"]
    assert ckpt_json("status", tmp_path / "run")["restarts"] == 1  # A kill between saves leaves no trace.
