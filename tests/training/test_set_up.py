"""What the trainer makes of its flags before the first step."""

import jax
import pytest

from MaxText import pyconfig
from MaxText.runtime import storage
from MaxText.runtime.errors import UsageError
from MaxText.training.job import mesh_of
from MaxText.training.metrics import Metrics
from tests.support.bucket import free_port
from tests.support.training import Run


def config(*overrides):
    return pyconfig.initialize(["quickstart.yml", "enable_tensorboard=false", *overrides], {})


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ("", (1, 8, 1)),
        ("ici_data_parallelism=4", (4, 2, 1)),
        ("ici_fsdp_parallelism=2 ici_tensor_parallelism=-1", (1, 2, 4)),
        ("num_slices=2", (2, 4, 1)),
        ("num_slices=2 dcn_data_parallelism=1 dcn_fsdp_parallelism=2", (1, 8, 1)),
        ("num_slices=4 dcn_tensor_parallelism=2", (2, 2, 2)),
    ],
)
def test_the_mesh_follows_its_flags(overrides, shape):
    assert mesh_of(config(*overrides.split())).devices.shape == shape


@pytest.mark.parametrize(
    ("devices", "overrides", "shape"),
    [
        (3, "", (3, 1, 1)),
        (6, "", (3, 2, 1)),
        (6, "base_emb_dim=96", (1, 6, 1)),
        (6, "ici_fsdp_parallelism=-1 ici_tensor_parallelism=2", (3, 1, 2)),
        (8, "base_emb_dim=12 num_slices=2 dcn_data_parallelism=1 dcn_fsdp_parallelism=2", (2, 4, 1)),
        (6, "ici_data_parallelism=1", (1, 6, 1)),
        (6, "ici_fsdp_parallelism=6", (1, 6, 1)),
    ],
)
def test_open_axes_make_the_nearest_mesh_that_divides_the_model_and_others_stay(devices, overrides, shape):
    assert mesh_of(config(*overrides.split()), jax.devices()[:devices]).devices.shape == shape


@pytest.mark.parametrize("flag", ["ici_data_parallelism", "ici_fsdp_parallelism", "ici_tensor_parallelism"])
def test_parallelism_that_is_set_and_does_not_fit_the_devices_is_refused(train, flag):
    error = train(devices=5, **{flag: 2}).error
    assert (error.exit_status, f"{flag}=2" in str(error)) == (2, True)


def test_the_compilation_cache_can_lie_with_the_checkpoints():
    assert (
        config("checkpoint_dir=gs://b/run/", "jax_cache_dir={checkpoint_dir}/c").jax_cache_dir
        == "gs://b/run/c"
    )


@pytest.mark.slow
def test_the_wait_for_the_coordinator_is_bounded(tmp_path):
    job = {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}",
        "JAX_NUM_PROCESSES": "2",
        "JAX_PROCESS_ID": "1",
    }
    with Run(tmp_path).start(env=job, jax_distributed_initialization_timeout=1) as started:
        (result,) = started.wait()
    assert result.returncode == 1
    assert "could not reach the coordinator" in result.stderr


@pytest.mark.parametrize("theirs", ['{"one": "line"}', "notes\nof mine\n"])
def test_a_metrics_file_that_holds_something_else_is_left_alone(tmp_path, theirs):
    (tmp_path / "file").write_text(theirs)
    with pytest.raises(UsageError, match="holds something else"):
        Metrics(config(f"metrics_file={tmp_path}/file")).begin(0, None, "run")
    assert (tmp_path / "file").read_text() == theirs


def test_a_metrics_file_may_be_a_link_but_not_a_folder(tmp_path):
    (tmp_path / "real").write_text('{"step": 0}\n{"step": 1, "run_id": "run"}\n')
    (tmp_path / "link").symlink_to(tmp_path / "real")
    metrics = Metrics(config(f"metrics_file={tmp_path}/link"))
    metrics.begin(1, None, "run")
    metrics.close()
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_text()) == (True, '{"step": 0}\n')
    with pytest.raises(UsageError, match="not a regular file"):
        Metrics(config(f"metrics_file={tmp_path}")).begin(0, None, "run")


def test_brackets_in_the_working_folder_are_no_pattern(tmp_path, monkeypatch):
    for name in ("run[1]/ours.txt", "run1/theirs.txt"):
        storage.locate(tmp_path / name).write_bytes(b"")
    monkeypatch.chdir(tmp_path / "run[1]")
    assert [file.name for file in storage.locate("*.txt").glob()] == ["ours.txt"]
