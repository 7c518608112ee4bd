import pytest

from MaxText.launching.processes import Reports
from MaxText.launching.restarts import RestartPolicy, job_status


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


def test_preemptions_do_not_count_towards_giving_up():
    launches = [(1, False), (75, False), (143, False), (75, False), (1, False), (1, False)]
    assert pauses(RestartPolicy(100, 5), launches) == [10, 10, 10, 10, 20, None]


def test_only_a_higher_step_in_some_place_is_progress():
    reports = Reports()

    def is_progress(place, step):
        before = reports.saved
        reports.take({"saved": [place, step]})
        return reports.saved != before

    saves = [("shared", 0), ("shared", 10), ("shared", 9), ("shared", 10), ("local", 4)]
    assert [is_progress(*save) for save in saves] == [True, True, False, False, True]
