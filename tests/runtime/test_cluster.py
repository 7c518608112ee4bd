import pytest

from MaxText.runtime.errors import CheckpointError, UsageError
from MaxText.runtime.job.cluster import Membership, detect, process_environment

JAX = {"JAX_COORDINATOR_ADDRESS": "head:1234", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"}
NODES = {"JAX_COORDINATOR_IP": "10.0.0.2", "JAX_COORDINATOR_PORT": "6002", "NNODES": "2", "NODE_RANK": "1"}
XPK = {
    "JAX_COORDINATOR_ADDRESS": "job-0-0.job",
    "JAX_COORDINATOR_PORT": "6002",
    "NNODES": "2",
    "NODE_RANK": "1",
}
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
}
MPI_5 = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}
MPI_4 = MPI_5 | {"OMPI_MCA_orte_hnp_uri": "327680.0;tcp://10.0.0.2,10.1.0.2:34911"}


def without(env, name):
    return {key: value for key, value in env.items() if key != name}


@pytest.mark.parametrize(
    "env",
    [
        {},
        dict.fromkeys(JAX | NODES, ""),
        {"JAX_NUM_PROCESSES": "1"},
        {"NNODES": "1"},
        {"NODE_RANK": "0"},
        {"JAX_COORDINATOR_PORT": "6002"},
        BATCH_SCRIPT,
        SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        SRUN | process_environment("127.0.0.1:1", 1, 0, 0, 1),
        {"TPU_WORKER_HOSTNAMES": "a,b"},
    ],
)
def test_a_process_on_its_own_has_nothing_to_join(env):
    assert detect(env) is None


@pytest.mark.parametrize(
    ("env", "membership"),
    [
        (JAX, Membership("JAX_NUM_PROCESSES", 4, 3, "head:1234")),
        (NODES, Membership("NNODES", 2, 1, "10.0.0.2:6002")),
        (NODES | {"JAX_COORDINATOR_IP": "fd00::2"}, Membership("NNODES", 2, 1, "[fd00::2]:6002")),
        (XPK, Membership("NNODES", 2, 1, "job-0-0.job:6002")),
        (XPK | {"JAX_COORDINATOR_ADDRESS": "[fd00::2]"}, Membership("NNODES", 2, 1, "[fd00::2]:6002")),
        (XPK | {"JAX_COORDINATOR_ADDRESS": "a:1"}, Membership("NNODES", 2, 1, "a:1")),
        (SRUN, Membership("Slurm", 16, 11, "gpu07:61447", local_device=3)),
        (SRUN | {"JAX_COORDINATOR_PORT": "99"}, Membership("Slurm", 16, 11, "gpu07:99", local_device=3)),
        (MPI_4, Membership("Open MPI", 4, 3, "10.0.0.2:61445", local_device=1)),
        (MPI_5 | {"JAX_COORDINATOR_ADDRESS": "a:1"}, Membership("Open MPI", 4, 3, "a:1", local_device=1)),
    ],
)
def test_each_cluster_manager_is_understood(env, membership):
    assert detect(env) == membership


def test_what_the_user_set_wins_over_the_scheduler():
    assert detect(SRUN | MPI_4 | NODES | JAX).source == "JAX_NUM_PROCESSES"
    assert detect(SRUN | MPI_4 | NODES).source == "NNODES"
    assert detect(SRUN | MPI_4).source == "Open MPI"


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("n[007,011-015],b", "n007"),
        ("gpu[1-2]-ib,b", "gpu1-ib"),
        ("r[1-2]n[3-4]", "r1n3"),
    ],
)
def test_the_first_slurm_node_coordinates(nodes, first):
    assert detect(SRUN | {"SLURM_STEP_NODELIST": nodes}).coordinator == f"{first}:61447"


@pytest.mark.parametrize(
    ("uri", "host"),
    [("0.0;tcp://10.0.0.2:34911", "10.0.0.2"), ("0.0;tcp6://[fd00::2,fd00::3]:43370", "[fd00::2]")],
)
def test_the_host_of_mpirun_coordinates(uri, host):
    assert detect(MPI_4 | {"OMPI_MCA_orte_hnp_uri": uri}).coordinator == f"{host}:61440"


@pytest.mark.parametrize(
    "change",
    [
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
        {"CUDA_VISIBLE_DEVICES": "3"},
        {"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "6,7"},
        {"JAX_LOCAL_DEVICE_IDS": "6,7"},
    ],
)
def test_a_task_that_has_a_node_or_its_gpus_to_itself_uses_all_that_it_sees(change):
    assert detect(SRUN | change).local_device is None


@pytest.mark.parametrize(
    ("env", "membership"),
    [
        ({}, Membership("TPU", None)),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "MEGASCALE_NUM_SLICES": "3"}, Membership("TPU", 6)),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, None),
    ],
)
def test_a_tpu_host_joins_its_pod_unless_it_is_known_to_be_alone(env, membership):
    assert detect(env, has_tpu=True) == membership


def test_a_gke_pod_that_is_described_by_a_file(tmp_path):
    file, source = tmp_path / "addresses", "TPU_PROCESS_ADDRESSES_PATH"
    env = {source: str(file), "TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "localhost"}
    with pytest.raises(CheckpointError, match="Cannot read the file") as refusal:
        detect(env, has_tpu=True)
    assert refusal.value.exit_status == 1
    file.write_text("a:8471,b:8471,c:8471\n")
    assert detect(env, has_tpu=True) == Membership(source, 3, 1, "a:8482")
    env |= {"MEGASCALE_NUM_SLICES": "4", "MEGASCALE_SLICE_ID": "2", "MEGASCALE_COORDINATOR_ADDRESS": "z:8080"}
    assert detect(env, has_tpu=True) == Membership(source, 12, 7, "z:8482")


@pytest.mark.parametrize(("env", "name"), [(env, name) for env in (JAX, NODES) for name in env])
def test_a_missing_variable_is_named(env, name):
    with pytest.raises(UsageError, match=f"but no {name}\\."):
        detect(without(env, name))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"JAX_COORDINATOR_ADDRESS": "a:1"}, "but no JAX_NUM_PROCESSES, JAX_PROCESS_ID"),
        (JAX | {"JAX_PROCESS_ID": "4"}, "JAX_PROCESS_ID=4 must be below JAX_NUM_PROCESSES=4"),
        (JAX | {"JAX_NUM_PROCESSES": "four"}, "JAX_NUM_PROCESSES must be a whole number, but it is 'four'"),
        (JAX | {"JAX_COORDINATOR_ADDRESS": "head"}, "'head'; write HOST:PORT"),
        (NODES | {"JAX_COORDINATOR_PORT": "70000"}, "'10.0.0.2:70000'; write HOST:PORT"),
        (MPI_5, "Add -x JAX_COORDINATOR_ADDRESS"),
    ],
)
def test_a_job_that_cannot_be_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        detect(env)
