import json
import math
import re

import pytest

from tests.support.processes import REPOSITORY, run_job

pytestmark = pytest.mark.slow

REFERENCE = [(0, "a", 5.0), (1, "b", 4.0), (2, "c", 3.0), (3, "d", 2.0)]


@pytest.mark.timeout(0)  # `Cluster.run` bounds silence instead
def test_the_acceptance_test_passes_on_local_cpu_processes(cluster):
    result = cluster.run("test_checkpointing.sh")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Resumed from step") == 3
    meshes = re.findall(r"mesh (data=\d, fsdp=\d)", result.stdout)
    assert meshes == ["data=2, fsdp=2"] * 3 + ["data=4, fsdp=1", "data=2, fsdp=2"]
    assert result.stdout.endswith("PASSED\n")


@pytest.mark.parametrize(
    ("trainer", "verdict"),
    [
        ("sys.exit(1)", "FAILED: sync ended with status 1"),
        (
            "print('step 0\\nstep 1\\nstep 2'); wait_for_file('never')",
            "FAILED: async trained step 0 where step 3 was due.",
        ),
    ],
)
def test_the_acceptance_test_fails_a_trainer_that_crashes_or_starts_afresh(cluster, trainer, verdict):
    cluster.use_trainer(trainer)
    result = cluster.run("test_checkpointing.sh", "--processes=1")
    assert result.returncode == 1
    assert verdict in result.stderr


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        ([*REFERENCE[:2], (2, "c", 3.00003)], "the same batches, and losses within 1.0e-05."),
        ([*REFERENCE[:2], (2, "c", 3.001)], "FAILED: step 2 had the loss 3.001, not 3.0."),
        ([*REFERENCE[:2], (2, "c", math.nan)], "FAILED: step 2 had the loss nan, not 3.0."),
        ([*REFERENCE[:2], (2, "x", 3.0)], "FAILED: step 2 had the batch x, not c."),
        ([*REFERENCE[:2], *REFERENCE[1:3]], "FAILED: step 1 is recorded where step 2 is due."),
        ([(0, "a", 5.0000001), *REFERENCE[1:]], "FAILED: step 0 had the loss 5.0000001, not 5.0."),
        (REFERENCE[:2], "FAILED: the interrupted run has 2 steps, and the uninterrupted one 4."),
    ],
)
def test_the_comparison_notices_every_kind_of_difference(tmp_path, run, verdict):
    for name, steps in {"run": run, "reference": REFERENCE}.items():
        records = [
            {"step": n, "data/batch_digest": digest, "learning/loss": loss} for n, digest, loss in steps
        ]
        lines = map(json.dumps, [*records, {"step": 0, "checkpoint/save_seconds": 1}])
        (tmp_path / name).write_text("\n".join(lines))
    arguments = ["run", "reference", "--other-mesh-from=2", "--tolerance=1e-4"]
    (result,) = run_job([REPOSITORY / "end_to_end/compare_runs.py", *arguments], cwd=tmp_path)
    assert verdict in result.stdout + result.stderr
    assert result.returncode == verdict.startswith("FAILED")
