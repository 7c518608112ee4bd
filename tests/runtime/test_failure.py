from tests.support.processes import run_job

PROGRAM = """
import time
from MaxText.runtime.failure import FailureWatch
watch = FailureWatch()
with watch.deadline(0.5, "the first was late"):
    pass
time.sleep(1)
with watch.deadline(0.5, "the second was late"):
    time.sleep(600)
"""


def test_a_block_that_outlasts_its_deadline_ends_the_process():
    (result,) = run_job(["-c", PROGRAM])
    assert (result.returncode, result.stderr.strip()) == (1, "the second was late")
