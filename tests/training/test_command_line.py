"""absl's and JAX's flags, through each way into the trainer."""

import os
import pathlib
import re
import signal

import pytest

from tests.support.processes import QUICK, REPOSITORY, Job, run_job
from tests.support.training import Run

pytestmark = pytest.mark.slow


def test_each_launch_gets_the_flags_and_a_log_file_also_from_the_standby(tmp_path):
    config, *flags = Run(tmp_path, dataset_type="synthetic", steps=100_000).arguments()
    (tmp_path / "flags").write_text("\n".join(["# a comment", "--log_dir=logs/new", *flags]))
    options = ["--max-restarts", "1", "--", config, "--flagfile", "flags", "--jax_num_cpu_devices", "3"]
    with Job(["-m", "MaxText.launch", *options], env=QUICK, cwd=tmp_path) as job:
        job.wait_for("Saved step")
        os.kill(int(re.findall(r"pid (\d+)", job.stdout())[0]), signal.SIGTERM)
        job.wait_for("Resumed from step")
        job.signal(0, signal.SIGTERM)
        (result,) = job.wait()
    assert (result.returncode, result.stdout.count("Devices: 3 cpu")) == (75, 2)
    assert not re.search(r"^I\d{4} ", result.stderr, re.MULTILINE)
    logs = [x.read_text() for x in (tmp_path / "logs/new").glob("maxtext.*.log.INFO.*")]
    assert sorted(("Devices: 3 cpu" in log, "Resumed from" in log) for log in logs) == [(1, 0), (1, 1)]


@pytest.mark.parametrize(
    ("way", "verbosity"), [([REPOSITORY / "MaxText/train.py"], 1), (["-m", "MaxText.train"], -1)]
)
def test_verbosity_holds_for_our_lines_and_the_libraries(tmp_path, way, verbosity):
    arguments = Run(tmp_path, dataset_type="synthetic", steps=1).arguments()
    secret = {"AWS_SECRET_ACCESS_KEY": "jit(train_step)"}  # text that JAX's debug lines hold
    (result,) = run_job([*way, f"--verbosity={verbosity}", *arguments], env=QUICK | secret)
    assert (result.returncode, pathlib.Path(tmp_path, "checkpoints/0").exists()) == (0, True)
    assert ("step 0  loss" in result.stdout) == ("compilation of ***" in result.stderr) == (verbosity > 0)
    assert "jit(train_step)" not in result.stderr


@pytest.mark.parametrize(
    ("way", "flag", "message"),
    [
        ("MaxText.train", "--steps=3", "Unknown command line flag 'steps'"),
        ("MaxText.train", "--log_dir=/dev/null/logs", "--log_dir: cannot write"),
        ("MaxText.launch", "--flagfile=absent", "absent"),
    ],
)
def test_a_wrong_flag_has_status_2_and_starts_nothing(tmp_path, way, flag, message):
    (result,) = run_job(["-m", way, *["--"] * ("launch" in way), "quickstart.yml", flag], cwd=tmp_path)
    assert (result.returncode, os.listdir(tmp_path)) == (2, [])
    assert "launch" in way or not result.stdout
    assert result.stderr.startswith("ERROR: ")
    assert message in result.stderr
