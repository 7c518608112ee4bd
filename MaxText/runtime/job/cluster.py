"""What the environment says about the job that this process belongs to.

Detection looks at the environment variables, and contacts nothing. Each cluster manager has one reader, which
returns None when its variables are absent and refuses them when they are incomplete.
"""

import dataclasses
import pathlib
import re
import socket
from collections.abc import Mapping

from ..errors import CheckpointError, UsageError

Environment = Mapping[str, str]

_TPU_PORT = "8482"  # JAX's own choice


@dataclasses.dataclass(frozen=True)
class Membership:
    """One process's place in a job. On TPUs the fields that are None are left for JAX to look up."""

    source: str
    process_count: int | None
    process_id: int | None = None
    coordinator: str | None = None
    local_device: int | None = None  # None: every device that the process can see.


def detect(env: Environment, has_tpu: bool = False) -> Membership | None:
    """The job to join, or None for a process on its own. What the user set wins over what a scheduler set."""
    env = _without_blanks(env)
    found = _from_jax(env) or _from_nodes(env) or _from_open_mpi(env) or _from_slurm(env)
    if not found and "JAX_COORDINATOR_ADDRESS" in env and not has_tpu:
        _require(env, "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    if not found and has_tpu:
        found = _from_tpu(env)
    return None if found is None or found.process_count == 1 else found


def loopback_address() -> str:
    """A free port on this machine, for the coordinator of a local job."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def process_environment(
    coordinator: str, process_count: int, process_id: int, local_index: int, devices: int
) -> dict[str, str]:
    """The variables that make a process join a job with its own `devices` GPUs, or as many virtual CPUs."""
    first = local_index * devices
    return {
        "JAX_COORDINATOR_ADDRESS": coordinator,
        "JAX_NUM_PROCESSES": str(process_count),
        "JAX_PROCESS_ID": str(process_id),
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(first, first + devices))),
    }


def split_address(address: str) -> tuple[str, int]:
    """Splits `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^\s:/\[\]]+)):([0-9]+)", address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise UsageError(f"The coordinator's address is {address!r}; write HOST:PORT, such as 10.0.0.2:8476.")
    return match[1] or match[2], int(match[3])


def describe_node(env: Environment) -> tuple[str, int, int] | None:
    """The coordinator, the number of nodes and this node's rank, from MaxText's GPU variables."""
    env = _without_blanks(env)
    if not {"NNODES", "JAX_COORDINATOR_IP"} & env.keys() and env.get("NODE_RANK", "0") == "0":
        return None
    if env.get("NNODES") == "1" and env.get("NODE_RANK", "0") == "0":
        return None
    if "JAX_COORDINATOR_ADDRESS" in env:
        _require(env, "NNODES", "NODE_RANK")
    else:
        _require(env, "NNODES", "NODE_RANK", "JAX_COORDINATOR_IP", "JAX_COORDINATOR_PORT")
    count, rank = _count_and_rank(env, "NNODES", "NODE_RANK")
    return _coordinator(env, env.get("JAX_COORDINATOR_IP", "")), count, rank


def _from_jax(env: Environment) -> Membership | None:
    if not {"JAX_NUM_PROCESSES", "JAX_PROCESS_ID"} & env.keys():
        return None
    if env.get("JAX_NUM_PROCESSES") == "1" and env.get("JAX_PROCESS_ID", "0") == "0":
        return Membership("JAX_NUM_PROCESSES", 1)
    _require(env, "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    count, rank = _count_and_rank(env, "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    return Membership("JAX_NUM_PROCESSES", count, rank, _coordinator(env))


def _from_nodes(env: Environment) -> Membership | None:
    if not (node := describe_node(env)):
        return None
    coordinator, count, rank = node
    return Membership("NNODES", count, rank, coordinator)


def _from_open_mpi(env: Environment) -> Membership | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    count, rank = _count_and_rank(env, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
    if count == 1:
        return Membership("Open MPI", 1)
    # Open MPI 4 tells where mpirun is, as in "1531576320.0;tcp://10.0.0.2,10.1.0.2:34911"; 5 does not.
    mpirun = re.match(
        r"(\d+)\.\d+;tcp6?://\[?([^,\]]+?)(?:[,\]]|:\d+(?:;|$))", env.get("OMPI_MCA_orte_hnp_uri", "")
    )
    if not mpirun and "JAX_COORDINATOR_ADDRESS" not in env:
        raise UsageError(
            "Open MPI does not say where rank 0 runs. Add -x JAX_COORDINATOR_ADDRESS=HOST:PORT to mpirun."
        )
    coordinator = _coordinator(env, mpirun[2], int(mpirun[1]) >> 16) if mpirun else _coordinator(env)
    shares_node = _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE") > 1
    device = _own_device(env, "OMPI_COMM_WORLD_LOCAL_RANK") if shares_node else None
    return Membership("Open MPI", count, rank, coordinator, device)


def _from_slurm(env: Environment) -> Membership | None:
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, but only srun starts the other tasks.
    if "SLURM_STEP_NUM_TASKS" not in env:
        return None
    count, rank = _count_and_rank(env, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    if count == 1:
        return Membership("Slurm", 1)
    _require(env, "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")
    # The first of "gpu[07-09,12]-ib,login" is gpu07-ib.
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    coordinator = _coordinator(
        env, first_node, _number(env, "SLURM_JOB_ID") + 61 * _number(env, "SLURM_STEP_ID")
    )
    shares_node = count > _number(env, "SLURM_STEP_NUM_NODES")
    device = _own_device(env, "SLURM_LOCALID") if shares_node else None
    return Membership("Slurm", count, rank, coordinator, device)


def _from_tpu(env: Environment) -> Membership:
    slices = _number(env, "MEGASCALE_NUM_SLICES") if "MEGASCALE_NUM_SLICES" in env else 1
    if "TPU_PROCESS_ADDRESSES_PATH" in env:
        return _from_tpu_file(env, slices)
    if hosts := env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES"):
        return Membership("TPU", slices * len(hosts.split(",")))
    alone = "TPU_SKIP_MDS_QUERY" in env or (env.get("TPU_PROCESS_BOUNDS") == "1,1,1" and slices == 1)
    # On a TPU VM only the metadata server knows the size of the pod.
    return Membership("TPU", 1 if alone else None)


def _from_tpu_file(env: Environment, slices: int) -> Membership:
    """GKE may list a slice's processes in a file, which older releases of JAX do not read."""
    source = "TPU_PROCESS_ADDRESSES_PATH"
    try:
        addresses = re.findall(r"[^,\s]+", pathlib.Path(env[source]).read_text(encoding="utf-8"))
    except OSError as error:
        raise CheckpointError(f"Cannot read the file that {source} names: {error}") from error
    if not addresses:  # It may yet be written, so this is worth a restart.
        raise CheckpointError(f"{source} names {env[source]}, which is empty.")
    rank = _number(env, "TPU_WORKER_ID") + (_number(env, "MEGASCALE_SLICE_ID") if slices > 1 else 0) * len(
        addresses
    )
    if slices > 1:
        _require(env, "MEGASCALE_NUM_SLICES", "MEGASCALE_COORDINATOR_ADDRESS")
    host = env.get("MEGASCALE_COORDINATOR_ADDRESS", addresses[0]).partition(":")[0]
    coordinator = _coordinator({"JAX_COORDINATOR_PORT": _TPU_PORT, **env}, host)
    return Membership(source, slices * len(addresses), rank, coordinator)


def _coordinator(env: Environment, host: str = "", job_number: int = 0) -> str:
    """The address that the user gave, or else `host` with a port that differs from job to job."""
    port = env.get("JAX_COORDINATOR_PORT", 61440 + job_number % 4096)
    address = env.get("JAX_COORDINATOR_ADDRESS", f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    if "JAX_COORDINATOR_PORT" in env and ":" not in address.rpartition("]")[2]:  # as xpk gives them on GPUs
        address = f"{address}:{port}"
    split_address(address)
    return address


def _own_device(env: Environment, local_rank: str) -> int | None:
    """Processes that share a node take one GPU each, unless they have been given theirs already."""
    visible = env.get("CUDA_VISIBLE_DEVICES")
    bound = "SLURM_GPUS_PER_TASK" in env or (visible is not None and "," not in visible)
    return None if bound or "JAX_LOCAL_DEVICE_IDS" in env else _number(env, local_rank)


def _without_blanks(env: Environment) -> Environment:
    return {name: value.strip() for name, value in env.items() if value.strip()}


def _require(env: Environment, *names: str) -> None:
    if missing := [name for name in names if name not in env]:
        given = ", ".join(f"{name}={env[name]}" for name in names if name in env)
        raise UsageError(
            f"This job is half described: it has {given or 'a coordinator'} but no {', '.join(missing)}. "
            "Set them all on every process, or none for a single process."
        )


def _number(env: Environment, name: str) -> int:
    if not re.fullmatch(r"[0-9]+", env.get(name, "")):
        raise UsageError(
            f"{name} must be a whole number, but it is {repr(env[name]) if name in env else 'not set'}."
        )
    return int(env[name])


def _count_and_rank(env: Environment, count_name: str, rank_name: str) -> tuple[int, int]:
    count, rank = _number(env, count_name), _number(env, rank_name)
    if rank >= count:
        raise UsageError(f"{rank_name}={rank} must be below {count_name}={count}; it counts from 0.")
    return count, rank
