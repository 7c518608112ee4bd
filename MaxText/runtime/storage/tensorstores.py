"""TensorStore's key-value stores, and what its errors mean. It is imported when it is first needed."""

import contextlib
import errno
import functools
import re
from collections.abc import Iterator
from typing import Any

from ..errors import DamageError


def open_store(spec: dict[str, Any], cached: bool = False) -> Any:
    """All stores share their connections and threads. One that is `cached` keeps its index in memory."""
    import tensorstore

    cache = {"cache_pool": {"total_bytes_limit": 256 * 2**20}} if cached else {}
    return tensorstore.KvStore.open(spec, context=tensorstore.Context(cache, _context())).result()


def in_memory(files: dict[str, bytes]) -> Any:
    import tensorstore

    store = tensorstore.KvStore.open("memory://").result()
    for name, content in files.items():
        store[name] = content
    return store


@functools.cache
def _context() -> Any:
    import tensorstore

    limits = {"file_io_concurrency": 16, "gcs_request_concurrency": 64, "s3_request_concurrency": 64}
    return tensorstore.Context({name: {"limit": limit} for name, limit in limits.items()})


@functools.cache
def absent() -> bytes:
    """The generation of a key that does not exist, for a write that must not replace anything."""
    return in_memory({}).read("nothing").result().stamp.generation


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """TensorStore raises only `ValueError`, with the status at the start of its text.

    What is certainly about the stored bytes becomes a `DamageError`, and all else an `OSError`.
    """
    try:
        yield
    except ValueError as error:
        text = str(error)
        status, brief = text.partition(":")[0], re.sub(r" \[[\w ]+(\[\d+\])?='.*", "", text, flags=re.DOTALL)
        found = re.search(r"os_error_code='(\d+)'|OS error (\d+)", text)
        number = int(found[1] or found[2]) if found else None
        if number not in (None, errno.ENOENT):
            raise OSError(number, brief) from error
        if status in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
            raise PermissionError(errno.EACCES, brief) from error
        undecodable = status in ("INVALID_ARGUMENT", "FAILED_PRECONDITION") or re.search(
            "Error decoding|ZSTD_", text
        )
        if status in ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND") or (
            undecodable and "http_response_code" not in text
        ):
            raise DamageError(brief) from error
        raise OSError(brief) from error
