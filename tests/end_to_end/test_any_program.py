"""Each script, with a program of the user's in place of our config."""

import json
import re
import sys

import pytest

from tests.support.scripts import AWKWARD

pytestmark = pytest.mark.slow

PROGRAM = """
import json, os, sys
flags = json.loads(next(x for x in sys.orig_argv if x.startswith("{")))  # the launcher's
print("got", json.dumps([sys.argv[1:], flags, sorted(x for x in os.listdir() if x != "__pycache__")]))
open("result", "w").close()
"""
ARGUMENTS = ["--dry-run", "-x", AWKWARD, "two\nlines", "", "--"]
SET, FLAGS = ["--set", "checkpoint_period_seconds=60", "--max-restarts=0"], {"checkpoint_period_seconds": 60}
GCLOUD = ["--tpu=pod", "--zone=z", f"--python={sys.executable}"]


@pytest.fixture(autouse=True)
def project(cluster):
    (folder := cluster.folder / "my project").mkdir()
    for name, text in {"train.py": PROGRAM, "notes.txt": "", ".env": "secret"}.items():
        (folder / name).write_text(text)
    yield
    assert not list(cluster.folder.rglob("hacked"))


def received(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(text) for text in re.findall(r"got (.*)", result.stdout)]


def test_slurm_runs_it_for_each_gpu_of_each_node_that_it_gets(cluster):
    (cluster.folder / "free_nodes").write_text("5")
    options = ["--time=60", "--nodes=1-2", "--gpus-per-node=2", *SET]
    result = cluster.run("gpu/launch_slurm.sh", *options, "--", "my project/train.py", *ARGUMENTS)
    assert [got[:2] for got in received(result)] == [[ARGUMENTS, FLAGS]] * 4


def test_gcloud_ships_its_file_or_its_folder_and_keeps_what_it_wrote(cluster):
    for words, files in (
        (["--", "my project/train.py"], ["train.py"]),
        (["--code=my project", "--", "-m", "train"], ["notes.txt", "result", "train.py"]),
    ):
        assert not received(cluster.run("tpu/launch_gcloud.sh", "start", *GCLOUD, *SET, *words, *ARGUMENTS))
        log = cluster.run("tpu/launch_gcloud.sh", "logs", *GCLOUD)
        assert received(log).count([ARGUMENTS, FLAGS, files]) == 2


def test_xpk_ships_its_folder(cluster):
    options = ["--cluster=c", "--workload=w", "--tpu-type=t", "--image=i", "--code", "my project", *SET]
    result = cluster.run(
        "tpu/launch_xpk.sh", *options, "--", "python", "-u", "my project/train.py", *ARGUMENTS
    )
    assert received(result) == [[ARGUMENTS, FLAGS, ["notes.txt", "train.py"]]]
