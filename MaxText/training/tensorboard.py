"""TensorBoard's event files, as bytes. A `Journal` stores them, so that buckets work as for other metrics."""

import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
from tensorboardX.proto import event_pb2, summary_pb2


def file_name() -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"events.out.tfevents.{time.time():.6f}.maxtext"


def opening(first_step: int) -> bytes:
    """Makes TensorBoard forget what earlier launches logged from `first_step` on."""
    start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=first_step, session_log=start)


def scalars(step: int, values: Mapping[str, Any]) -> bytes:
    numbers = [
        {"tag": tag, "simple_value": value} for tag, value in values.items() if not isinstance(value, str)
    ]
    return _record(step=step, summary=summary_pb2.Summary(value=numbers))


def _record(**fields: Any) -> bytes:
    data = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_checksum(length) + data + _masked_checksum(data)


def _masked_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
