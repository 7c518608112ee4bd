"""The storage benchmark: what it measures, what it checks, and what it leaves behind."""

import json
import signal
import time
import zlib

import jax
import numpy as np
import pytest

from MaxText.checkpointing import CheckpointError, DamageError
from MaxText.ckpt.__main__ import main
from MaxText.ckpt.bench import Settings, meter, workloads
from MaxText.ckpt.bench.floor import PlainFiles
from MaxText.ckpt.bench.period import best_period
from MaxText.ckpt.bench.results.report import Cost, Operation, Report, Sample
from MaxText.runtime.job.mesh import create_mesh
from MaxText.runtime.storage import locate
from tests.support.processes import Job, run_job

MIB = 2**20
BENCH = ["-m", "MaxText.ckpt", "bench"]
QUICK = ["--scale", 1 / 128, "--arrays", 4, "--devices", 2, "--repeats", 1, "--fresh", 0]  # 8 MiB


def template(sizes=(1, 8, 1), **settings):
    return workloads.abstract_state(Settings(**settings), create_mesh(sizes, (1, 1, 1), 1))


def results_of(file, key="results"):
    results = json.loads(file.read_text())[key]
    return {(result["contender"], str(Operation(**result["operation"]))): result for result in results}


def moved(result):
    """MiB by host."""
    return [host["bytes_moved"] / MIB for host in result["hosts"]]


@pytest.mark.slow
def test_a_comparison_counts_each_hosts_bytes_and_leaves_only_what_was_there(tmp_path):
    storage, report, chart = tmp_path / "storage", tmp_path / "report.json", tmp_path / "chart.png"
    storage.mkdir()
    (storage / "precious").write_text("mine")
    cluster = ["--hosts", 2, "--slices", 2, "--other-mesh", 1, 4, 1]
    (run,) = run_job([*BENCH, storage, *QUICK, *cluster, "--compare", "--json", report, "--chart", chart])

    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("large x 0.0078125: 8.0 MiB in 4 arrays; 2 hosts x 2 devices in 2 slices")
    assert "checkpoint_period_seconds=" in run.stdout
    results = results_of(report)
    for contender in ("ours", "orbax-uncompressed", "plain-files"):
        assert moved(results[contender, "save"]) == pytest.approx([4, 4], abs=0.1)
        assert moved(results[contender, "restore, direct, cold"]) == pytest.approx([8, 8], abs=0.1)
        assert (contender, "restore, direct, other mesh, warm") in results
    assert 7 < sum(moved(results["orbax", "save"])) < 7.8
    for contender in ("ours", "orbax-uncompressed"):
        assert moved(results[contender, "restore, single_slice, warm"]) == pytest.approx([8, 0], abs=0.1)
    assert moved(results["ours", "restore, striped, warm"]) == pytest.approx([4, 4], abs=0.1)
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert [(file.name, file.read_text()) for file in storage.iterdir()] == [("precious", "mine")]


@pytest.mark.slow
def test_commands_on_several_machines_form_one_job_without_collectives(tmp_path):
    report = tmp_path / "report.json"
    first, second = run_job(
        [*BENCH, tmp_path / "new/folder", *QUICK, "--fresh", 1, "--json", report], processes=2
    )

    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 hosts x 2 devices" in first.stdout
    assert second.stdout == ""
    assert json.loads(report.read_text())["machine"]["collectives"] is None
    assert moved(results_of(report)["ours", "restore, direct, warm"]) == pytest.approx([4, 4], abs=0.1)
    assert list(tmp_path.iterdir()) == [report]
    fresh = results_of(report, "fresh_results")
    assert list(fresh) == list(results_of(report))
    assert all(moved(result) == pytest.approx([4, 4], abs=0.2) for result in fresh.values())
    assert first.stdout.index("As a job meets it") < first.stdout.index("In long-lived processes")


@pytest.mark.slow
def test_a_bucket_is_measured_and_left_empty(bucket, tmp_path):
    (run,) = run_job([*BENCH, bucket, *QUICK, "--json", tmp_path / "report.json"])

    assert run.returncode == 0, run.stderr
    results = results_of(tmp_path / "report.json")
    assert list(results) == [("ours", "save"), ("ours", "restore, direct")]
    for result in results.values():
        assert moved(result) == pytest.approx([8 / 1.19], abs=0.1)  # compressed, by default
        assert 0 < result["job"]["requests"] < 30
    assert locate(bucket).files() == {}


@pytest.mark.slow
def test_an_interrupted_benchmark_removes_what_it_wrote(tmp_path):
    with Job([*BENCH, tmp_path, *QUICK, "--repeats", 10_000]) as job:
        job.wait_for("^Round 1 ")
        while not locate(tmp_path).files():
            time.sleep(0.001)
        job.signal(0, signal.SIGINT)
        (run,) = job.wait()

    assert run.returncode == 130
    assert "Traceback" not in run.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workload", "huge"], "smollm2-135m"),
        (["--hosts", "3", "--slices", "2"], "--slices 2 does not divide the 3 hosts"),
        (["--other-mesh", "1", "2", "2"], "has 4 devices"),
        (["--workload", "tiny", "--arrays", "3"], "use --scale for a model"),
        (["--set", "checkpoint_compresion=true"], "checkpoint_compression"),
        (["--set", "enable_checkpointing=false"], "leave them on"),
        (["--torch", "--hosts", "2"], "one host"),
        (["--json", "no/such/folder.json"], "cannot be written"),
        (["--chart", "chart.txt"], "must end in .png"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_starts(tmp_path, capsys, arguments, message):
    assert main(["bench", str(tmp_path / "storage"), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_the_command_starts_without_jax():
    (run,) = run_job(["-c", "import sys, MaxText.ckpt.bench; sys.exit('jax' in sys.modules)"])
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("settings", "arrays", "nbytes"),
    [
        ({}, 32, 2**30),
        ({"arrays": 1, "scale": 0.5}, 1, 2**29),
        ({"workload": "small"}, 1000, 1000 * 2**14),
        ({"workload": "small", "scale": 10}, 10_000, 10_000 * 2**14),
        ({"workload": "smollm2-135m", "unscanned": True}, 3 * 272 + 3, 12 * 134_515_008 + 12),
    ],
)
def test_workloads_have_the_promised_sizes(settings, arrays, nbytes):
    leaves = jax.tree.leaves(template(**settings))
    assert (len(leaves), sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)) == (arrays, nbytes)


@pytest.mark.parametrize(("kind", "least"), [("normal", 0.9), ("bits", 0.999)])
def test_values_hardly_compress_and_do_not_depend_on_the_mesh(kind, least):
    values, settings = workloads.Values(kind, seed=1), {"arrays": 2, "scale": 1 / 1024}
    one, other = (values.fill(template(sizes, **settings)) for sizes in ((1, 8, 1), (2, 2, 2)))

    raw = np.concatenate(jax.tree.leaves(one)).tobytes()
    assert raw == np.concatenate(jax.tree.leaves(other)).tobytes()
    assert len(zlib.compress(raw)) > least * len(raw)


def test_the_check_notices_one_wrong_element_and_an_earlier_rounds_state():
    wanted, values = template(workload="small", arrays=3), workloads.Values("normal", seed=1)
    state = values.fill(wanted)
    values.check(state, wanted, "ours")

    with pytest.raises(CheckpointError, match=r"array_00000.* is not what was saved"):
        workloads.Values("normal", seed=2).check(state, wanted, "ours")
    changed = np.array(state["array_00002"])
    changed[63, 63] *= -1
    state["array_00002"] = jax.device_put(changed, wanted["array_00002"].sharding)
    with pytest.raises(CheckpointError, match=r"array_00002.* is not what was saved"):
        values.check(state, wanted, "ours")


def test_the_floor_restores_onto_another_mesh_and_checks_its_checksums(tmp_path):
    floor, values = PlainFiles(lambda: None, ["direct"]), workloads.Values("normal", seed=0)
    with floor.saving(locate(tmp_path)) as saving:
        saving.start(values.fill(template(workload="tiny")))
        saving.wait()

    other = template((2, 2, 2), workload="tiny")
    with floor.restoring(locate(tmp_path), other, "direct") as restore:
        values.check(restore(), other, "the floor")
        data = bytearray((tmp_path / "0.0.data").read_bytes())
        data[1000] ^= 1
        (tmp_path / "0.0.data").write_bytes(data)
        with pytest.raises(DamageError, match="checksum"):
            restore()


def test_memory_is_seen_even_where_an_earlier_operation_freed_as_much():
    def allocate():
        return len([b"x" * 50_000 for _ in range(1000)])  # small enough to come from the heap

    for _ in range(2):
        _, cost = meter.measure(meter.SystemCalls(), True, lambda: None, allocate, lambda _: None)
        assert cost.peak_memory_bytes == pytest.approx(50e6, rel=0.1)


def test_results_are_medians_without_the_warm_up_and_name_the_slow_host():
    def sample(round_, seconds):
        hosts = [Cost(seconds, 0.1, seconds / 2, 100, 3, 10), Cost(seconds + 1, 0.2, seconds, 50, 4, 20)]
        return Sample("ours", Operation("save"), round_, 0.0, hosts)

    samples = [sample(round_, seconds) for round_, seconds in enumerate([99, 5, 1, 2])]
    (result,) = Report(Settings(), "folder", 150, 1, "a test", {}, samples).results()

    assert result.job == Cost(3, 0.2, 2, 150, 7, 20)
    assert (result.least_seconds, result.most_seconds, result.slowest_host) == (2, 6, 1)


def test_the_suggested_period_is_youngs_but_no_shorter_than_a_commit():
    period, lost = best_period(pause=2, commit=30, restore=60, between_failures=10_000)
    assert (period, lost) == pytest.approx((200, 2 / 200 + 190 / 10_000))
    assert best_period(pause=0.01, commit=30, restore=60, between_failures=10_000)[0] == 30
