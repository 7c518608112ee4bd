"""What all the scripts have in common: --help, --dry-run, and naming a mistake before doing anything."""

import shlex

import pytest

from MaxText import pyconfig
from tests.support.processes import REPOSITORY
from tests.support.scripts import AWKWARD

pytestmark = pytest.mark.slow

GCLOUD = "tpu/launch_gcloud.sh --tpu pod --zone z"
XPK = "tpu/launch_xpk.sh --cluster c --workload w --tpu-type v5litepod-16 --image i"
NODE = "gpu/launch_node.sh --gpus 2"
SLURM = "gpu/launch_slurm.sh --gpus-per-node 8 --time 60"
RUN = "tpu/one_slice.yml run_name=r base_output_directory=gs://b"
SCRIPTS = sorted(
    path.relative_to(REPOSITORY / "end_to_end").as_posix()
    for pattern in ("**/launch_*.sh", "**/test_*.sh")
    for path in (REPOSITORY / "end_to_end").glob(pattern)
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_describes_the_options(cluster, script):
    result = cluster.run(script, "--help")
    assert result.returncode == 0
    assert "--dry-run" in result.stdout
    assert "shellcheck" not in result.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{GCLOUD} {RUN}", "gcloud compute tpus tpu-vm ssh pod --worker=all --zone=z --command="),
        (
            f"{GCLOUD} create --tpu-type v4-8 --runtime-version v",
            "tpu-vm create pod --zone=z --accelerator-type=v4-8 --autocheckpoint-enabled --version=v",
        ),
        (
            "tpu/launch_gcloud.sh create --queued-resource q --zone z --tpu-type t --runtime-version v "
            "--num-slices 2",
            "queued-resources create q --zone=z --accelerator-type=t --autocheckpoint-enabled "
            "--runtime-version=v --node-count=2",
        ),
        (f"{XPK} {RUN}", "# run.yml: base_output_directory: gs://b\n"),
        ("tpu/launch_xpk.sh stop --cluster c --workload w", "xpk workload delete --cluster=c --workload=w"),
        (
            f"{NODE} --nodes=2 --node-rank 1 --coordinator a:1 {RUN}",
            "NODE_RANK=1 JAX_COORDINATOR_ADDRESS=a:1",
        ),
        (f"{SLURM} --partition p {RUN}", "--time=60 --signal=TERM@300 --requeue --partition=p"),
        ("tpu/test_checkpointing.sh --output gs://b", "tpu num_slices=-1 base_output_directory=gs://b"),
        ("gpu/test_checkpointing.sh --processes 8", "--processes 8 --devices-per-process 1"),
    ],
)
def test_a_dry_run_prints_its_commands_and_does_nothing(cluster, command, expected):
    result = cluster.run(*command.split(), "--dry-run")
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout
    assert list(cluster.folder.iterdir()) == []


def test_a_dry_run_can_be_pasted_into_a_shell(cluster):
    override = AWKWARD.replace("é", "e")  # Bash may write that as $'\303\251', which shlex does not read.
    result = cluster.run(*NODE.split(), "--dry-run", "quickstart.yml", override)
    assert shlex.split(result.stdout)[-2:] == ["quickstart.yml", override]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"tpu/launch_gcloud.sh --zone z {RUN}", "Missing: --tpu or --queued-resource."),
        (f"tpu/launch_gcloud.sh --tpu pod {RUN}", "Missing: --zone."),
        (f"tpu/launch_xpk.sh --cluster c {RUN}", "Missing: --workload --tpu-type --image."),
        (f"gpu/launch_slurm.sh {RUN}", "Missing: --gpus-per-node --time."),
        (f"{NODE} --nodes 2 {RUN}", "Missing: --node-rank --coordinator."),
        ("tpu/test_checkpointing.sh", "Missing: --output."),
        (GCLOUD, "Missing: a config file, or a program."),
        (f"{GCLOUD} tpu/one_slice.yml", "Set run_name or checkpoint_dir"),
        (f"{XPK} tpu/one_slice.yml run_name=r", "A named run needs a base_output_directory."),
        (f"{GCLOUD} quickstart.yml", "base_output_directory=runs (the default) would be on each worker's"),
        (f"{GCLOUD} {RUN} metrics_file=m.jsonl", "would lie beside the shipped code"),
        (f"{SLURM} {RUN} stepz=3", "Did you mean steps?"),
        (f"{SLURM} --node 2 {RUN}", "--node is not an option"),
        (f"{SLURM} --nodes --dry-run {RUN}", "--nodes needs a value."),
        (f"{SLURM} --nodes 4-2 {RUN}", "--nodes must be N or MIN-MAX"),
        (f"{SLURM} --nodes 0-2 {RUN}", "--nodes must be N or MIN-MAX"),
        (f"{SLURM} -- absent.py", "There is no program absent.py."),
        (f"{NODE} --set stepz=3 -- -m theirs", "--set takes FLAG=VALUE, not stepz=3."),
        (f"{GCLOUD} --code absent -- -m theirs", "--code takes a folder"),
        (f"{XPK} --code . -- {REPOSITORY}/setup.py", "is not inside --code"),
        (f"{XPK} --max-restarts=1;ls {RUN}", "--max-restarts must be a whole number"),
    ],
)
def test_a_mistake_is_named_before_anything_is_done(cluster, command, message):
    result = cluster.run(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert list(cluster.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "hardware", "mode"),
    [
        ("tpu/one_slice.yml", "tpu", "direct"),
        ("tpu/multislice.yml", "tpu", "single_slice"),
        ("gpu/one_node.yml", "gpu", "direct"),
        ("gpu/several_nodes.yml", "gpu", "striped"),
    ],
)
def test_a_shipped_config_needs_only_a_name_and_a_place(name, hardware, mode):
    config = pyconfig.initialize([name, "run_name=r", "base_output_directory=gs://b"], {})
    assert (config.hardware, config.checkpoint_restore_mode) == (hardware, mode)
    assert config.checkpoint_dir == "gs://b/r/checkpoints"
