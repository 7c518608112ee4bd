"""Joining the job: the first thing that a process does, before it touches a device."""

import glob
import importlib.util
import ipaddress
import itertools
import os
import socket
import threading
import time

import jax

from ..concurrency import clock
from ..errors import CheckpointError, UsageError
from . import cluster, launcher

_PLATFORMS = {"auto": None, "cpu": "cpu", "gpu": "gpu", "gpu_multiprocess": "gpu", "tpu": "tpu"}
_A_WEEK = 7 * 24 * 3600
_JOINING_THREAD = "join the job"


def initialize_distributed(
    hardware: str = "auto", timeout_seconds: float = 300, heartbeat_timeout_seconds: float | None = None
) -> None:
    """Joins the job that the environment describes, if there is one. Call it before any use of a device.

    It knows JAX's own variables, MaxText's GPU variables, Open MPI, Slurm and TPU pods. A single process
    contacts nothing, and a process that has joined already is left as it is.

    Args:
        hardware: `auto`, or the platform without which the job must not run: `cpu`, `gpu`,
            `gpu_multiprocess` (MaxText's other name for `gpu`) or `tpu`.
        timeout_seconds: how long to wait for all processes to arrive.
        heartbeat_timeout_seconds: how long a process may be silent before the job counts it as dead. By
            default that is 100, as in JAX, and 20 for a job whose coordinator is on loopback.

    Raises:
        UsageError: the job is half described, a device was used already, or the `hardware` is missing.
        CheckpointError: the job could not be joined in time, which is worth a restart.
    """
    if hardware not in _PLATFORMS:
        raise UsageError(f"hardware={hardware} is not one of {', '.join(_PLATFORMS)}.")
    if hardware == "cpu":  # JAX prefers an accelerator by itself.
        jax.config.update("jax_platforms", "cpu")
    if any(thread.name == _JOINING_THREAD for thread in threading.enumerate()):
        raise CheckpointError(
            "Joining the job has failed once, and JAX cannot try again. Start a new process."
        )
    if not jax.distributed.is_initialized() and (membership := _membership()):
        _join(membership, timeout_seconds, heartbeat_timeout_seconds or _heartbeat_seconds(membership))
    if platform := _PLATFORMS[hardware]:
        _require_platform(hardware, platform)


def is_cpu_cluster() -> bool:
    return jax.process_count() > 1 and jax.default_backend() == "cpu"


def compile_alike() -> None:
    """Keeps file names and line numbers out of the programs of a CPU cluster.

    With jax 0.12, CPU collectives wait for ever unless the programs are equal even in these, and so they
    would if the code lay in another folder on one host.
    """
    if is_cpu_cluster():
        jax.config.update("jax_traceback_in_locations_limit", 0)


def expected_process_count() -> int:
    """How many processes the environment says that this job has; 1 if it does not say. Touches no device."""
    membership = _membership()
    return (membership and membership.process_count) or 1


def _membership() -> cluster.Membership | None:
    platforms = jax.config.values["jax_platforms"] or "tpu"
    has_chips = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
    has_tpu = "tpu" in platforms and has_chips and importlib.util.find_spec("libtpu") is not None
    return cluster.detect(os.environ, has_tpu)


def _heartbeat_seconds(membership: cluster.Membership) -> float:
    """One late heartbeat among a thousand hosts ends them all, so across a network it gets JAX's own time."""
    address = membership.coordinator
    return 20 if address and _is_loopback(cluster.split_address(address)[0]) else 100


def _join(membership: cluster.Membership, timeout_seconds: float, heartbeat_timeout_seconds: float) -> None:
    bind_address = _bind_address(membership)
    launcher.note_patience(heartbeat=heartbeat_timeout_seconds)
    # JAX's preemption service would replace the program's own SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    errors: list[Exception] = []

    def connect() -> None:
        if membership.coordinator and membership.process_id:
            _wait_for_port(membership.coordinator)
        try:
            jax.distributed.initialize(
                membership.coordinator,
                membership.process_count if membership.coordinator else None,
                membership.process_id,
                membership.local_device,
                cluster_detection_method="deactivate" if membership.coordinator else None,
                coordinator_bind_address=bind_address,
                initialization_timeout=_A_WEEK,
                heartbeat_timeout_seconds=max(1, round(heartbeat_timeout_seconds)),
            )
        except Exception as error:
            errors.append(error)

    # At its own deadline JAX aborts the process, with no exception. So it gets none, and we keep the time.
    thread = threading.Thread(target=connect, name=_JOINING_THREAD, daemon=True)
    thread.start()
    deadline = clock.now() + timeout_seconds
    while thread.is_alive() and clock.now() < deadline:
        thread.join(0.1)
    if thread.is_alive():
        raise CheckpointError(_why_not_joined(membership, timeout_seconds))
    if errors and "must be called before" in str(errors[0]):
        raise UsageError(
            "A device was used before the job was joined. Call initialize_distributed() first of all, "
            "before jax.devices() and before any array is made, also by an import."
        )
    if errors:
        raise CheckpointError(f"Could not join the job ({membership.source}): {errors[0]}") from errors[0]


def _wait_for_port(coordinator: str) -> None:
    """After one refusal gRPC would wait a second or more. Any other trouble is left for it to deal with."""
    for attempt in itertools.count():
        try:
            socket.create_connection(cluster.split_address(coordinator), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(min(0.5, 0.002 * attempt))
        except OSError:
            return
        else:
            return


def _bind_address(membership: cluster.Membership) -> str | None:
    """Where process 0 listens (None: everywhere), once the port is known to be free."""
    if membership.process_id != 0 or not membership.coordinator:
        return None
    chosen = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if not chosen and _is_loopback(cluster.split_address(membership.coordinator)[0]):
        chosen = membership.coordinator
    host, port = cluster.split_address(chosen or membership.coordinator)
    family = socket.AF_INET6 if chosen and ":" in host else socket.AF_INET
    try:
        # gRPC would share the port with another job's coordinator, or else crash.
        socket.create_server((host if chosen else "", port), family=family).close()
    except OSError as error:
        raise CheckpointError(
            f"Process 0 cannot listen on port {port} ({os.strerror(error.errno or 0)}). "
            "Stop the job that holds it, or give this one another port."
        ) from None
    return chosen


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _why_not_joined(membership: cluster.Membership, seconds: float) -> str:
    if not membership.coordinator:
        return f"The TPU workers did not all join within {seconds:g} s. Start the program on every worker."
    try:
        socket.create_connection(cluster.split_address(membership.coordinator), timeout=5).close()
    except OSError as error:
        return (
            f"Process {membership.process_id} could not reach the coordinator at {membership.coordinator} "
            f"within {seconds:g} s ({error.strerror or error}). Check that process 0 runs on that host "
            "(it gives up too if any process is missing), and that no firewall or proxy is in the way."
        )
    return (
        f"Not all {membership.process_count} processes (the count is from {membership.source}) joined at "
        f"{membership.coordinator} within {seconds:g} s. Check that each was started, with an id of its own."
    )


def _require_platform(hardware: str, platform: str) -> None:
    try:
        found = jax.default_backend()
    except RuntimeError as error:  # The last launch may still hold the chips, so this is worth a restart.
        raise CheckpointError(f"JAX could not start its devices: {error}") from error
    if found == platform:
        return
    if platform == "cpu":
        advice = "Call initialize_distributed() before any use of a device"
    elif os.environ.get("JAX_PLATFORMS"):
        advice = f"Unset JAX_PLATFORMS={os.environ['JAX_PLATFORMS']}"
    else:
        extra = "cuda" if platform == "gpu" else "tpu"
        advice = f"Install this package with its [{extra}] extra on such a machine"
    raise UsageError(f"hardware={hardware}, but JAX runs on {found}. {advice}, or set hardware=auto.")
