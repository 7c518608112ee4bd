"""Running the command-line tool in this process, and things to run it on."""

import contextlib
import io
import json
import os
import shutil
from unittest import mock

from MaxText.ckpt.__main__ import main
from MaxText.runtime.log import logger
from tests.support import states
from tests.support.processes import REPOSITORY, Result

FIXTURES = REPOSITORY / "tests/fixtures/maxtext"
UNSTATED = ("rope_max_timescale=1e4", "rope_type=default", "normalization_layer_epsilon=1e-5")
"""What `export` must be told of a step with no config."""


def ckpt(*arguments):
    out, err = io.StringIO(), io.StringIO()
    before = logger.handlers, logger.propagate, logger.level
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.dict(os.environ):
            status = main(list(map(str, arguments)))
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
    return Result(status, out.getvalue(), err.getvalue())


def ckpt_json(*arguments, status=0):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    result = ckpt(*arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout, parse_constant=refuse)


def refusal(*arguments):
    """The message of a command that must end with status 2."""
    result = ckpt(*arguments)
    assert result.returncode == 2, result
    return result.stderr


def save(folder, by_step, **options):
    """Saves each state at its step, with a loss of 1 / (step + 1)."""
    with states.manager(folder, **options) as manager:
        for step, state in by_step.items():
            manager.save(step, state, states.Position({"row": step}), metrics={"loss": 1 / (step + 1)})
    return folder


def copy_of_maxtext_run(folder, name="scanned"):
    return shutil.copytree(FIXTURES / name / "checkpoints", folder / "checkpoints")
