"""The backend for Google Cloud Storage. gcsfs lists and handles small files, and TensorStore moves arrays.

Both retry what is transient.
"""

import base64
import contextlib
import errno
import functools
import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Self

from ..errors import UsageError
from ..log import logger
from . import tensorstores
from .bucket import BucketLocation
from .disk import PARTIAL_SUFFIX
from .location import Buffer, SetUpError

_MOST_HELD_BYTES = 2**27  # above any data file of a step


class GcsLocation(BucketLocation):
    scheme = "gs"

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        client = _gcsfs()
        try:
            yield client
        except Exception as error:
            # gcsfs reports 403 as a plain OSError, and 401 as an error of its own.
            if str(error).startswith("Forbidden") or getattr(error, "code", None) == 401:
                raise PermissionError(errno.EACCES, str(error)) from error
            if isinstance(error, OSError):
                raise
            raise OSError(f"{self}: {error}") from error

    def open(self) -> BinaryIO:
        with self._client() as client:
            return client.open(self.path, "rb")

    def read_bytes(self, most: int | None = None) -> bytes:
        with self._client() as client:
            return client.cat_file(self.path)

    def read_range(self, offset: int, length: int) -> memoryview:
        with tensorstores.os_errors():
            found = _store(self.bucket).read(self.key, byte_range=slice(offset, offset + length)).result()
        if found.state != "value":
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return memoryview(found.value)

    def kvstore_spec(self) -> dict[str, Any]:
        _require_plain_credentials()
        return {"driver": "gcs", "bucket": self.bucket, "path": f"{self.key}/" if self.key else ""}

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return client.info(self.path)["type"]
        return None

    def size(self) -> int:
        with self._client() as client:
            return int(client.info(self.path)["size"])

    def version(self) -> object:
        with self._client() as client:
            info = client.info(self.path)
        return [info.get(key) for key in ("size", "generation", "crc32c")]

    def crc32c(self) -> int:
        with self._client() as client:
            stated = client.info(self.path).get("crc32c")
        return int.from_bytes(base64.b64decode(stated)) if stated else super().crc32c()

    def children(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            paths = {path.rstrip("/") for path in client.ls(self.path, detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path})
        return []

    def files(self) -> dict[str, int]:
        prefix = f"{self.path}/"
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return {
                path.removeprefix(prefix): int(info["size"])
                for path, info in client.find(self.path, detail=True).items()
                if path.startswith(prefix) and not path.endswith("/")
            }
        return {}

    def glob(self) -> list[Self]:
        with self._client() as client:
            found = client.glob(self.path, detail=True)
        return sorted(type(self)(path) for path, info in found.items() if info["type"] == "file")

    def write_bytes(self, data: bytes) -> None:
        """A run's first write is of this kind, so it says why a bucket takes none."""
        try:
            with self._client() as client:
                client.pipe_file(self.path, data)
        except FileNotFoundError as error:
            raise SetUpError(f"There is no bucket {self.bucket!r}. Create it, or check its name.") from error
        except OSError as error:
            from gcsfs.retry import is_retriable

            if not is_retriable(error.__cause__):
                self._usable_settings()
            raise

    def create(self, parts: Iterable[Buffer]) -> None:
        held, size, remaining = [], 0, iter(parts)
        for part in remaining:
            held.append(part)
            if (size := size + len(part)) > _MOST_HELD_BYTES:
                self._stream(itertools.chain(held, remaining))
                return
        data, store = b"".join(held), _store(self.bucket)
        if not data:  # TensorStore's empty upload breaks the emulator, and is retried for many minutes
            with self._client() as client:
                client.pipe_file(self.path, data, mode="create")
            return
        with tensorstores.os_errors():
            written = store.write(self.key, data, if_equal=tensorstores.absent()).result().generation
            # A request that succeeded may have been retried, and then finds its own bytes.
            if not written and store.read(self.key).result().value != data:
                raise FileExistsError(errno.EEXIST, "The object exists", str(self))

    def _stream(self, parts: Iterable[Buffer]) -> None:
        """By a resumable upload, which becomes the object only with its last block."""
        with self._client() as client:
            file = client.open(self.path, "xb", block_size=_MOST_HELD_BYTES, autocommit=False)
        for part in parts:
            with self._client():
                file.write(part)
        with self._client():
            file.close()
            file.commit()

    def append(self, data: bytes) -> None:
        tail = type(self)(self.path + PARTIAL_SUFFIX)
        joined = {"sourceObjects": [{"name": self.key}, {"name": tail.key}], "destination": {}}
        with self._client() as client:
            once = {"ifGenerationMatch": client.info(self.path)["generation"]}  # though it may be retried
            tail.write_bytes(data)
            client.call("POST", "b/{}/o/{}/compose", self.bucket, self.key, json=joined, **once)
        tail.remove_file()

    def copy_to(self, target: Self) -> None:
        self._rewrite(target)

    def share_to(self, target: Self) -> None:
        try:
            self._rewrite(target, ifGenerationMatch=0)
        except FileExistsError:
            with self._client() as client:  # a request that succeeded may have been retried
                ours, found = (client.info(each.path) for each in (self, target))
            if any(ours.get(key) != found.get(key) for key in ("size", "crc32c", "md5Hash")):
                raise FileExistsError(errno.EEXIST, "The object exists", str(target)) from None

    def _rewrite(self, target: Self, **conditions: int) -> None:
        """gcsfs's own copy takes no condition. A large object may need several calls."""
        request = ("POST", "b/{}/o/{}/rewriteTo/b/{}/o/{}", self.bucket, self.key, target.bucket, target.key)
        reply: dict[str, Any] = {"done": False}
        with self._client() as client:
            while not reply["done"]:
                token = reply.get("rewriteToken")
                reply = client.call(*request, json={}, json_out=True, rewriteToken=token, **conditions)

    def remove_file(self) -> None:
        # By exact name: gcsfs's other ways to remove read brackets as a pattern.
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            client.rm_file(self.path)

    def check_for_run(self) -> None:
        _require_plain_credentials()
        name, settings = f"gs://{self.bucket}", self._usable_settings()
        if seconds := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
            logger.warning(
                "%s has soft delete, so each deleted step is billed for %g more days. To end that: gcloud "
                "storage buckets update %s --clear-soft-delete",
                name,
                seconds / 86400,
                name,
            )
        if settings.get("versioning", {}).get("enabled"):
            self._warn_of_versions()

    def _usable_settings(self) -> dict[str, Any]:
        name, settings = f"gs://{self.bucket}", self._settings("b/{}") or self._settings("b/{}/storageLayout")
        if settings.get("locationType") == "zone":
            raise SetUpError(
                f"{name} is a zonal (Rapid) bucket, which takes neither ordinary uploads nor copies on the "
                "server. Use a regional bucket, with the local tier for frequent saves."
            )
        if settings.get("retentionPolicy"):
            raise SetUpError(
                f"{name} has a retention policy, which forbids replacing and deleting files. A run does "
                "both. Use another bucket, and copy the steps that must be locked to this one."
            )
        return settings

    def _settings(self, request: str) -> dict[str, Any]:
        """Nothing, if they cannot be read: the right to write objects does not include the bucket's own."""
        with contextlib.suppress(OSError), self._client() as client:
            return client.call("GET", request, self.bucket, json_out=True)
        return {}


parse = GcsLocation.parse


@functools.cache
def _gcsfs() -> Any:
    try:
        # The package's default class lists the empty folders that a hierarchical bucket keeps of old steps.
        from gcsfs.core import GCSFileSystem
    except ImportError:
        raise UsageError("gs:// paths need gcsfs: install this package with its [gcs] extra.") from None
    anonymous = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
    # Other processes write here too, so no listing may be remembered.
    return GCSFileSystem(use_listings_cache=False, cache_timeout=0, **anonymous)


@functools.cache
def _store(bucket: str) -> Any:
    return tensorstores.open_store(GcsLocation(bucket).kvstore_spec())


def _require_plain_credentials() -> None:
    """Given a kind that it does not know, TensorStore fails, or on a Google VM acts as the VM's account."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    file = (
        os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or f"{folder}/application_default_credentials.json"
    )
    try:
        kind = json.loads(pathlib.Path(file).read_bytes())["type"]
    except (OSError, ValueError, KeyError, TypeError):
        return  # there are none, or the clients will say what is wrong
    if kind not in ("authorized_user", "service_account"):
        raise SetUpError(
            f"{file} holds credentials of the type {kind!r}, with which TensorStore cannot reach gs://. Use "
            "the account of the VM or pod (Workload Identity on GKE), a service account's key, or `gcloud "
            "auth application-default login` without impersonation."
        )
