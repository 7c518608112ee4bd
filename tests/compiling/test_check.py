"""Lowering for accelerators, which needs no compiler for them."""

import os
import re

import jax
import pytest

from MaxText.compiling.__main__ import SHIPPED, main
from MaxText.compiling.targets import Target
from tests.support.processes import REPOSITORY

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 10, 1), reason="lowering needs jax 0.10.1")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.slow
def test_every_shipped_config_lowers_and_the_report_says_that_this_is_all(capsys):
    assert main(["--lower-only"]) == 0
    report = capsys.readouterr().out
    shipped = {
        path.relative_to(REPOSITORY / "configs").as_posix() for path in REPOSITORY.glob("configs/?pu/*.yml")
    }
    assert {arguments.split()[0] for _, arguments in SHIPPED} == shipped
    assert report.count("  exchange ") == report.count("  eval step ") == len(SHIPPED)
    assert len(re.findall(r"train step .* splash attention", report)) == 3
    assert "Whether they fit is not known." in report


@pytest.mark.slow
def test_a_state_that_is_larger_than_its_chips_fails(capsys):
    assert main(["--lower-only", "--target=v5e-4", "tpu/one_slice.yml", "model_name=llama2-7b"]) == 1
    # 6.74 billion parameters and two moments, of 4 bytes, over 4 chips.
    report = capsys.readouterr().out
    assert re.search(r"train step +at least +18\.83 of 15\.75 GiB  DOES NOT FIT", report)
    # A save takes no snapshot that would fill the last tenth of a device.
    assert re.search(r"snapshot +at least +37\.65 of 14\.1\d GiB", report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target=v9-8 tpu/one_slice.yml", "The chips are h100, v4"),
        ("--target=v5e-24 tpu/one_slice.yml", "a power of 2 from 4"),
        ("--target=h100-12 gpu/one_node.yml", "whole nodes"),
        ("--target=v5e-16 tpu/one_slice.yml ici_fsdp_parallelism=5", "must multiply to 16"),
        ("--target=v5e-16 tpu/one_slice.yml attention=cudnn_flash_jax", "needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused(capsys, arguments, message):
    assert main(["--lower-only", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "topology", "slices"),
    [
        ("v5litepod-16", "v5e:4x4", 1),
        ("2xv5e-8", "v5e:2x4", 2),
        ("v6e-128", "v6e:8x16", 1),
        ("v4-8", "v4:2x2x1", 1),
        ("v4-64", "v4:2x4x4", 1),
        ("4xv5p-256", "v5:4x4x8", 4),
    ],
)
def test_a_tpus_name_gives_its_topology(name, topology, slices):
    found = Target.named(name).topology
    assert (found["topology_name"], found["num_slices"]) == (topology, slices)
