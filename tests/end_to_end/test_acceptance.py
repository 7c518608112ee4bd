import json
import math
import re

import pytest

from tests.support.processes import REPOSITORY, run_job

REFERENCE = [(0, "a", 5.0), (1, "b", 4.0), (2, "c", 3.0), (3, "d", 2.0)]


def test_the_acceptance_test_passes_on_local_cpu_processes(cluster):
    result = cluster.run("test_checkpointing.sh")
    assert result.returncode == 0, result.stdout + result.stderr
    verdicts = re.findall(r"^([\w-]+): steps \d+ to \d+, same batches, (.*)", result.stdout, re.MULTILINE)
    assert verdicts[:3] == [(leg, "same losses") for leg in ("sync", "async", "single-slice")]
    assert verdicts[3][0] == "other-mesh"
    assert result.stdout.endswith("PASSED\n")


def test_the_acceptance_test_fails_when_a_trainer_does(cluster):
    cluster.use_trainer("sys.exit(1)")
    result = cluster.run("test_checkpointing.sh")
    assert result.returncode == 1
    assert "FAILED: sync ended with status 1" in result.stderr


@pytest.mark.parametrize(
    ("same_mesh", "other_mesh", "verdict"),
    [
        (
            REFERENCE[:2],
            [(2, "c", 3.00003), (3, "d", 2.0)],
            "other: steps 2 to 3, same batches, losses within 1.0e-05",
        ),
        (REFERENCE[:2], [(2, "c", 3.001)], "FAILED: other: step 2 had the loss 3.001, not 3.0."),
        (REFERENCE[:2], [(2, "c", math.nan)], "FAILED: other: step 2 had the loss nan, not 3.0."),
        (REFERENCE[:2], [(2, "x", 3.0)], "FAILED: other: step 2 had the batch x, not c."),
        (REFERENCE[:2], REFERENCE, "FAILED: other: it trained step 0 where step 2 was due."),
        (REFERENCE[:2], [], "FAILED: other: it trained no step."),
        ([(0, "a", 5.0000001)], REFERENCE[1:], "FAILED: same: step 0 had the loss 5.0000001, not 5.0."),
    ],
)
def test_the_comparison_notices_every_kind_of_difference(tmp_path, same_mesh, other_mesh, verdict):
    for name, steps in {"reference": REFERENCE, "same": same_mesh, "other": other_mesh}.items():
        records = [
            {"step": n, "data/batch_digest": digest, "learning/loss": loss} for n, digest, loss in steps
        ]
        lines = map(json.dumps, [*records, {"step": 0, "checkpoint/save_seconds": 1}])
        (tmp_path / name).write_text("\n".join(lines))
    arguments = ["reference", "--exact", "same", "--close", "other", "--tolerance", "1e-4"]
    (result,) = run_job([REPOSITORY / "end_to_end/compare_runs.py", *arguments], cwd=tmp_path)
    assert verdict in result.stdout + result.stderr
    assert result.returncode == verdict.startswith("FAILED")
