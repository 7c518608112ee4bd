import pytest

from MaxText import pyconfig
from MaxText.launching.restarts import RestartPolicy, job_status, made_progress, newest_steps
from MaxText.runtime.storage import locate


@pytest.mark.parametrize(
    ("statuses", "cause"),
    [
        ([0, 0], 0),
        ([0, 75], 75),
        ([134, 137], 137),
        ([137, 1], 137),
        ([134, 75], 75),
        ([75, 1], 1),
        ([137, 134, 2], 2),
        ([0, 134], 134),
    ],
)
def test_the_job_has_the_status_of_the_real_cause(statuses, cause):
    assert job_status(statuses) == cause


def pauses(policy, launches):
    return [policy.pause_before_restart(status, progress) for status, progress in launches]


def test_the_pause_doubles_without_progress_and_progress_resets_it():
    launches = [(1, False), (137, False), (75, True), (1, False), (1, False), (1, False)]
    assert pauses(RestartPolicy(100, 5), launches) == [10, 20, 0, 10, 20, None]


def test_restarts_end_with_their_budget_even_while_they_help():
    assert pauses(RestartPolicy(2, 5), [(75, True)] * 3) == [0, 0, None]


def test_status_2_is_never_restarted():
    assert pauses(RestartPolicy(100, 5), [(2, True)]) == [None]


def test_a_newer_step_in_either_tier_is_progress(tmp_path):
    local_tier = ["enable_emergency_checkpoint=true", "local_checkpoint_period=1"]
    folders = [f"checkpoint_dir={tmp_path}/shared", f"local_checkpoint_directory={tmp_path}/[a]/p{{process}}"]
    config = pyconfig.initialize(["quickstart.yml", *local_tier, *folders], {})

    def is_progress(folder):
        before = newest_steps(config)
        (tmp_path / folder).mkdir(parents=True)
        return made_progress(before, newest_steps(config))

    assert is_progress("shared/0")
    assert is_progress("shared/10")
    assert not is_progress("shared/9")
    assert not is_progress("shared/11.orbax-checkpoint-tmp")
    assert is_progress("[a]/p3/4.0123456789abcdef.part3")


def test_progress_is_seen_in_a_bucket(bucket):
    config = pyconfig.initialize(["quickstart.yml", f"checkpoint_dir={bucket}"], {})
    assert newest_steps(config) == {bucket: -1}
    (locate(bucket) / "12/commit_success.txt").write_bytes(b"")
    assert newest_steps(config) == {bucket: 12}
