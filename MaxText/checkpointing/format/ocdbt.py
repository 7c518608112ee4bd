"""TensorStore's key-value stores as we use them, and what their errors mean.

Each process writes an OCDBT store of its own, and process 0 merges their indexes. The small manifest that
points to a store's index is kept in memory: a process hands it over in its vote, and only the merged one
is written. That saves a round of requests for each commit, and no file is ever written twice.
"""

import base64
import contextlib
import errno
import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorstore as ts

from ...runtime.errors import CheckpointError, DamageError, StorageError
from ...runtime.storage import Location

T = TypeVar("T")

OCDBT_MANIFEST = "manifest.ocdbt"
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ECONNRESET}
_RETRY_SECONDS = (0.2, 0.5, 1.0)


@functools.cache
def _shared() -> Any:
    """The connections and threads of all stores."""
    return ts.Context({"file_io_concurrency": {"limit": 16}, "gcs_request_concurrency": {"limit": 64}})


def open_files(folder: Location) -> Any:
    """A store whose keys are the files in a folder."""
    return ts.KvStore.open(folder.kvstore_spec(), context=_shared()).result()


class Ocdbt:
    """An OCDBT store in `folder`: a new one, or the one that `manifest` points to."""

    def __init__(self, folder: Location, manifest: bytes | None = None, file_bytes: int = 0) -> None:
        # A store that grows leaves an outdated copy of its index in the cache at each commit.
        cache = {"total_bytes_limit": (8 if manifest is None else 256) * 2**20}
        context = ts.Context({"cache_pool": cache, "memory_key_value_store": {}}, _shared())
        self._memory = ts.KvStore.open("memory://", context=context).result()
        if manifest is not None:
            self._memory[OCDBT_MANIFEST] = manifest
        spec: dict[str, Any] = {"driver": "ocdbt", "base": folder.kvstore_spec(), "manifest": "memory://"}
        if manifest is None:
            spec |= {"config": {"max_inline_value_bytes": 1024}, "target_data_file_size": file_bytes}
        self.store = ts.KvStore.open(spec, context=context).result()

    def manifest(self) -> bytes:
        """Empty if nothing was written."""
        return self._memory.read(OCDBT_MANIFEST).result().value


def process_folder(items: Location, process: int) -> Location:
    return items / f"ocdbt.process_{process}"


def merge(items: Location, manifests: dict[int, str]) -> bytes:
    """Writes one index over the stores of the processes, given their manifests in base64; returns its own."""
    root, transaction = Ocdbt(items), ts.Transaction(atomic=True)
    parts = [Ocdbt(process_folder(items, p), base64.b64decode(text)) for p, text in manifests.items()]
    target = root.store.with_transaction(transaction)
    for copy in [part.store.experimental_copy_range_to(target) for part in parts]:
        copy.result()
    transaction.commit_sync()
    return root.manifest()


class NewFile:
    """A write that never replaces a file, so that a superseded job cannot spoil its successor's step."""

    def __init__(self, store: Any, key: str, value: bytes) -> None:
        self._store, self._key, self._value = store, key, value
        self._future = store.write(key, value, if_equal=_absent())

    def result(self) -> None:
        # A request that succeeded may have been retried, and then finds its own bytes.
        if not self._future.result().generation and self._store.read(self._key).result().value != self._value:
            raise StorageError(f"{self._key} was written by another job.")


@functools.cache
def _absent() -> bytes:
    return ts.KvStore.open("memory://").result().read("nothing").result().stamp.generation


@contextlib.contextmanager
def writing(where: Location) -> Iterator[None]:
    """Turns TensorStore's errors, which are all `ValueError`s, into ours."""
    try:
        yield
    except ValueError as error:
        full = _os_error(error) in (errno.ENOSPC, errno.EDQUOT)
        headline = f"The disk that holds {where} is full" if full else f"Could not write to {where}"
        raise StorageError(f"{headline}: {_brief(error)}") from error


def reading(what: str, read: Callable[[], T]) -> T:
    """Runs a read, retries what is transient, and tells damage from storage that fails.

    Only what is certainly about the stored bytes counts as damage, since damage sets a step aside.
    """
    delays = iter(_RETRY_SECONDS)
    while True:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise DamageError(f"{what} is missing") from error
        except (OSError, ValueError) as error:
            failure = _classify(what, error)
            delay = next(delays, None) if _os_error(error) in _TRANSIENT else None
            if delay is None:
                raise failure from error
            time.sleep(delay)


def finish_reading(what: str, started: Any, restart: Callable[[], Any]) -> Any:
    """As `reading`, for the future of a read that has begun."""
    first = [started]
    return reading(what, lambda: (first.pop() if first else restart()).result())


def _classify(what: str, error: Exception) -> CheckpointError:
    text = str(error)
    status = text.partition(":")[0]
    from_storage = _os_error(error) not in (None, errno.ENOENT) or "http_response_code" in text
    unreadable = status in ("INVALID_ARGUMENT", "FAILED_PRECONDITION") or re.search(
        "Error decoding|ZSTD_", text
    )
    if (unreadable and not from_storage) or status in ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND"):
        return DamageError(f"{what}: {_brief(error)}")
    return StorageError(f"Could not read {what}: {_brief(error)}")


def _os_error(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    found = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    return int(found[1] or found[2]) if found else None


def _brief(error: Exception) -> str:
    """The message without TensorStore's trailing [name='value'] notes."""
    return re.sub(r" \[[\w ]+(\[\d+\])?='.*", "", str(error), flags=re.DOTALL)
