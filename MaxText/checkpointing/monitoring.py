"""Saves and restores as `jax.monitoring` events, under Orbax's names and labels, for the same dashboards."""

import jax

from ..runtime.job import launcher
from ..runtime.storage import Location

_GIB = 2**30
_last_save = launcher.started


def save_began(where: Location, in_background: bool, began: float, pause: float) -> None:
    """At the end of the pause. `began` is in seconds since the epoch."""
    global _last_save
    since, _last_save, kind = began - _last_save, began, _kind(where)
    _duration("/jax/checkpoint/write/duration_since_last_checkpoint_secs", since)
    jax.monitoring.record_event("/jax/orbax/write/storage_type", **kind)
    if jax.process_index() == 0:
        prefix = "/jax/orbax/write" + "/async" * in_background
        jax.monitoring.record_event(f"{prefix}/start")
        jax.monitoring.record_scalar(f"{prefix}/start_time", 1000 * began, **kind)
        jax.monitoring.record_scalar(f"{prefix}/blocking_end_time", 1000 * (began + pause), **kind)
        _duration(f"{prefix}/blocking_duration_secs", pause, **kind)
        if in_background:
            _duration("/jax/checkpoint/write/async/blocking_duration_secs", pause)


def saved(where: Location, in_background: bool, nbytes: int, seconds: float) -> None:
    _volume("/jax/orbax/write", nbytes, seconds)
    if jax.process_index() == 0:
        jax.monitoring.record_event("/jax/orbax/write/success")
        both = ("/jax/orbax/write/async", "/jax/checkpoint/write/async")
        for prefix in both if in_background else ["/jax/orbax/write"]:
            _duration(f"{prefix}/total_duration_secs", seconds, **_kind(where))


def waited_for_save(seconds: float) -> None:
    _duration("/jax/checkpoint/write/wait_for_prev_duration_secs", seconds)


def restore_began() -> None:
    if jax.process_index() == 0:
        jax.monitoring.record_event("/jax/orbax/read/start")


def restored(where: Location, nbytes: int, seconds: float) -> None:
    jax.monitoring.record_event("/jax/orbax/read/storage_type", **_kind(where))
    _volume("/jax/checkpoint/read", nbytes, seconds)
    if jax.process_index() == 0:
        jax.monitoring.record_event("/jax/orbax/read/success")
        _duration("/jax/orbax/read/total_duration_secs", seconds, **_kind(where))


def _volume(prefix: str, nbytes: int, seconds: float) -> None:
    jax.monitoring.record_scalar(f"{prefix}/gbytes", nbytes / _GIB)
    jax.monitoring.record_scalar(f"{prefix}/gbytes_per_sec", nbytes / _GIB / max(seconds, 1e-9))


def _duration(name: str, seconds: float, **labels: str) -> None:
    jax.monitoring.record_event_duration_secs(name, seconds, **labels)


def _kind(where: Location) -> dict[str, str]:
    return {"storage_type": "gcs" if str(where).startswith("gs://") else "other"}
