"""`make train`, around a stand-in for the trainer."""

import os
import signal
import subprocess

import pytest

from tests.support.processes import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("status", "is_error"), [(75, False), (2, True)])
def test_ctrl_c_is_no_error_unless_the_trainer_fails(tmp_path, status, is_error):
    trainer = tmp_path / "python"
    trainer.write_text(f"#!/bin/sh\ntrap 'exit {status}' INT\necho ready\nwhile :; do sleep 0.1; done\n")
    trainer.chmod(0o755)
    with subprocess.Popen(
        ["make", "--silent", f"--old-file={tmp_path}/.core", "train", f"VENV={tmp_path}", f"BIN={tmp_path}"],
        cwd=REPOSITORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run in the background hands on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as make:
        assert make.stdout.readline() == "ready\n"
        os.killpg(make.pid, signal.SIGINT)
        assert (f"Error {status}" in make.communicate()[1]) == is_error
