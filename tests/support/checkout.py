"""A copy of the repository whose trainer is a few lines of the test's own, which start in an instant."""

import shutil
import textwrap

from tests.support.processes import REPOSITORY

# What a stand-in trainer finds defined. `launch` counts from 0 how often this process has been started.
_PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time

process = int(os.environ.get("JAX_PROCESS_ID", 0))
with open(pathlib.Path(__file__).with_name(f"launches-{process}"), "a") as tally:
    launch = tally.tell()
    tally.write(".")

def note_saved(step):
    from .runtime.job import launcher
    launcher.note_saved("saved", step)

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def copy_checkout(folder, trainer=None):
    """Copies what a user needs to launch and to install. `trainer` is source text that replaces train.py."""
    for name in ("MaxText", "configs", "end_to_end"):
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("LICENSE", "MANIFEST.in", "pyproject.toml", "requirements.txt", "setup.py"):
        shutil.copy(REPOSITORY / name, folder / name)
    if trainer is not None:
        (folder / "MaxText/train.py").write_text(_PRELUDE + textwrap.dedent(trainer))
    return folder
