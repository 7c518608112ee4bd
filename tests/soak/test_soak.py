"""The short form of the soak; `make soak` is the long one."""

import pytest

from tests.soak.trial import soak

pytestmark = pytest.mark.slow


def test_a_few_random_faults_change_nothing(tmp_path):
    assert "equal the undisturbed run's" in soak(
        tmp_path, faults=12, seed=1, only={"preempt", "fill_disk", "hang", "lose_host"}
    )
