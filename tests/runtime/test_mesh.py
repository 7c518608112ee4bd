"""Slices, and the mesh over them. Jobs of several hosts are described by stand-in devices."""

import types

import jax
import pytest

from MaxText.runtime.errors import UsageError
from MaxText.runtime.job.mesh import create_mesh, process_slices


@pytest.fixture
def job(monkeypatch):
    """Makes JAX report two devices for each process, in the given slice."""

    def job(slice_of_process):
        devices = [
            types.SimpleNamespace(id=2 * process + local, process_index=process, slice_index=index)
            for process, index in enumerate(slice_of_process)
            for local in range(2)
        ]
        monkeypatch.setattr(jax, "devices", lambda: devices[::-1])
        monkeypatch.setattr(jax, "process_count", lambda: len(slice_of_process))

    return job


@pytest.mark.parametrize(
    ("reported", "num_slices", "slices"),
    [
        pytest.param([1, 0, 1, 0], None, [[1, 3], [0, 2]], id="TPU slices as reported"),
        pytest.param([1, 0, 1, 0], 2, [[1, 3], [0, 2]], id="the reported count keeps the reported slices"),
        pytest.param([0, 1, 2, 3], 2, [[0, 1], [2, 3]], id="GPU nodes joined"),
        pytest.param([0, 1, 2, 3], 1, [[0, 1, 2, 3]], id="GPU nodes as one slice"),
        pytest.param([0, 0, 0, 0], None, [[0, 1, 2, 3]], id="CPU hosts as reported"),
        pytest.param([0, 0, 0, 0], 2, [[0, 1], [2, 3]], id="CPU hosts split"),
        pytest.param([0], 3, [[0]], id="a single process"),
    ],
)
def test_slices_are_as_reported_unless_another_count_is_set(job, reported, num_slices, slices):
    job(reported)
    assert process_slices(num_slices) == slices


@pytest.mark.parametrize("num_slices", [0, 3, 8])
def test_a_count_that_does_not_divide_the_processes_is_refused(job, num_slices):
    job([0, 0, 0, 0])
    with pytest.raises(UsageError, match=f"num_slices={num_slices} does not divide the job's 4 processes"):
        process_slices(num_slices)


def test_slices_of_different_sizes_make_no_mesh(job):
    job([0, 0, 1])
    with pytest.raises(UsageError, match=r"these have \[4, 2\] devices"):
        create_mesh((1, -1, 1), (-1, 1, 1), None)


@pytest.mark.parametrize(
    ("ici", "dcn", "num_slices", "device_ids"),
    [
        ((1, -1, 1), (-1, 1, 1), None, [[[0], [1], [2], [3], [4], [5], [6], [7]]]),
        ((1, -1, 2), (-1, 1, 1), 2, [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]),
        ((2, 2, 1), (1, -1, 1), 2, [[[0], [1], [4], [5]], [[2], [3], [6], [7]]]),
        ((1, 2, 1), (2, 1, 2), 4, [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]),
    ],
)
def test_slices_are_the_outer_factor_of_each_axis(ici, dcn, num_slices, device_ids):
    mesh = create_mesh(ici, dcn, num_slices)
    assert mesh.axis_names == ("data", "fsdp", "tensor")
    assert set(mesh.axis_types) == {jax.sharding.AxisType.Auto}
    assert mesh.device_ids.tolist() == device_ids


@pytest.mark.parametrize(
    ("ici", "dcn", "num_slices", "message"),
    [
        (
            (1, -1, 3),
            (-1, 1, 1),
            None,
            r"multiply to 8, because a slice has 8 .*\n.*ici_tensor_parallelism=3",
        ),
        ((2, 4, 1), (-1, 1, 1), 2, "multiply to 4, because a slice has 4"),
        ((1, -1, 1), (2, 1, 1), None, r"multiply to 1, .* see num_slices:\n  dcn_data_parallelism=2"),
        ((-1, -1, 1), (-1, 1, 1), None, "a single -1"),
        ((1, -1, 1), (-1, 1, 1), 3, "num_slices=3 does not divide the job's 8 device"),
    ],
)
def test_sizes_that_do_not_multiply_out_are_explained(ici, dcn, num_slices, message):
    with pytest.raises(UsageError, match=message):
        create_mesh(ici, dcn, num_slices)
