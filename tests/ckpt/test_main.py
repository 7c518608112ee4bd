"""What all commands share."""

import importlib.metadata
import os
import subprocess
import sys

import numpy as np
import pytest

from MaxText.ckpt import output
from MaxText.ckpt.__main__ import COMMANDS, main
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, refusal, save
from tests.support.processes import environment, run_job
from tests.support.states import contents

EVERY_HELP = """
import contextlib, sys
from MaxText.ckpt.__main__ import COMMANDS, main
for arguments in (["--help"], *([name, "--help"] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main(arguments)
print("heavy:", sorted({"jax", "tensorstore", "orbax"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_help_needs_no_heavy_library():
    [result] = run_job(["-c", EVERY_HELP])
    assert result.stdout.endswith("heavy: []\n"), result.stderr
    assert all(f"usage: maxtext-ckpt {name} " in result.stdout for name in COMMANDS)


@pytest.mark.slow
def test_a_closed_pipe_is_no_error_and_the_hosts_job_and_accelerators_are_left_alone(tmp_path):
    job = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:0", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
    reader, writer = os.pipe()
    os.close(reader)
    ckpt("export", FIXTURES / "scanned", tmp_path / "model", *UNSTATED)
    result = subprocess.run(
        [sys.executable, "-m", "MaxText.ckpt", "import", tmp_path / "model", tmp_path / "out"],
        env=environment({"JAX_PLATFORMS": "tpu", **job}),
        stdout=writer,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.close(writer)
    assert (result.returncode, "Traceback" in result.stderr) == (141, False), result.stderr
    assert (tmp_path / "out/config.yml").exists()


@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} {{}}" for name in ("ls", "inspect", "verify", "save-now", "stop", "prune")),
        *("diff {} {}", "rewind {} 1", "pin {} 1", "export {} x", "copy {} x", "average {} {} x"),
    ],
)
def test_a_wrong_path_is_named_and_not_created(tmp_path, command):
    path = tmp_path / "typo"
    assert str(path) in refusal(*(word.format(path) for word in command.split()))
    assert not path.exists()


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"maxtext-ckpt {importlib.metadata.version('maxtext-checkpointing')}\n"


def test_readers_change_nothing(tmp_path):
    before = contents(save(tmp_path, {1: {"w": np.ones(4)}}))
    for command in (["ls"], ["inspect"], ["verify"], ["diff", tmp_path]):
        assert ckpt(*command, tmp_path).returncode == 0
    assert contents(tmp_path) == before


def test_stored_text_cannot_drive_the_terminal(tmp_path):
    save(tmp_path, {1: {"a\x1b[2J\nb": np.ones(2), "note": "\x07\x9b\u202e"}, 2: {"note": "é"}})
    for command in (["inspect"], ["diff", tmp_path / "2"]):
        printed = ckpt(*command, tmp_path / "1").stdout
        assert r"a\x1b[2J\nb" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.slow
def test_every_command_works_in_a_bucket(any_bucket):
    save(any_bucket, {step: {"w": np.full(600, step, np.float32)} for step in (1, 2)})
    assert ckpt_json("inspect", any_bucket, "--stats")["statistics"]["w"]["mean"] == 2
    assert [step["state"] for step in ckpt_json("verify", any_bucket)["steps"]] == ["good", "good"]
    assert ckpt_json("diff", f"{any_bucket}/1", f"{any_bucket}/2", status=1)["values"]["w"]["max_abs"] == 1
    assert ckpt_json("rewind", any_bucket, 1)["continues_from"] == 1
    assert [step["state"] for step in ckpt_json("ls", any_bucket)["steps"]] == ["good", "set aside"]
    assert ckpt_json("rewind", any_bucket, "--undo")["continues_from"] == 2
    assert ckpt_json("pin", any_bucket, 1)["pinned"]
    ckpt_json("rewind", any_bucket, 1)
    assert len(ckpt_json("prune", any_bucket)["deleted"]) == 1
    assert [(step["step"], step["pinned"]) for step in ckpt_json("ls", any_bucket)["steps"]] == [(1, True)]
    assert not ckpt_json("verify", any_bucket)["damaged"]


def test_long_work_shows_progress_and_short_work_does_not(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    with output.progress_bar("Reading", 4096) as bar:
        now[0] = 1
        bar.update(1024)
        assert capsys.readouterr().err == ""
        now[0] = 20
        bar.update(1024)
    out, err = capsys.readouterr()
    assert (out, err) == ("", "Reading: 50% of 4.00kB, 102B/s, 00:20 left\n")
