"""The backend for Amazon S3 and the servers that speak its protocol.

botocore finds the endpoint, the region and the credentials as the AWS command line does, and makes every
request. TensorStore reads only the arrays of other writers.
"""

import contextlib
import errno
import fnmatch
import functools
import io
import itertools
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Self

from ..concurrency import threads
from ..concurrency.bounded_io import for_each
from ..concurrency.progress import Progress
from ..errors import UsageError
from ..log import logger
from ..redaction import redact
from .bucket import BucketLocation
from .location import Buffer, SetUpError

_PART_BYTES = 128 * 2**20  # a larger file is uploaded in parts of this size
_LEAST_PART_BYTES = 5 * 2**20  # of any part but the last
_MOST_COPY_BYTES = 5 * 2**30  # in one request
_MOST_DELETED = 1000  # in one request
_RETRY_SECONDS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)
_FIRST_CONTACT_RETRIES = 3  # a server that has never answered is more likely mistyped than down
_TRANSIENT = ("RequestTimeout", "ConditionalRequestConflict", "BadDigest", "InternalError", "SlowDown")
_WRONG_REGION = (
    "301",
    "PermanentRedirect",
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
)
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_CREATE_ONLY = {"IfNoneMatch": "*"}

_has_answered, _making_client = threading.Event(), threading.Lock()


class S3Location(BucketLocation):
    scheme = "s3"

    # Reading

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Reader(self), 4 * 2**20)

    def read_bytes(self, most: int | None = None) -> bytes:
        if not self.key:
            raise IsADirectoryError(errno.EISDIR, "It is a bucket", str(self))
        return self._on_object("get_object")["Body"] if most is None else self._get(0, most + 1)

    def read_range(self, offset: int, length: int) -> memoryview:
        return memoryview(self._get(offset, length))

    def _get(self, offset: int, length: int, **conditions: str) -> bytes:
        span = f"bytes={offset}-{offset + max(1, length) - 1}"
        try:
            return self._on_object("get_object", Range=span, **conditions)["Body"][:length]
        except EOFError:
            return b""

    def kvstore_spec(self) -> dict[str, Any]:
        """TensorStore reads no endpoint from AWS's files, so it gets the bucket's address from botocore."""
        region = self._region()
        link = _client(region).generate_presigned_url("head_bucket", {"Bucket": self.bucket})
        address, path = link.partition("?")[0].rstrip("/"), f"{self.key}/" if self.key else ""
        return {"driver": "s3", "endpoint": address, "aws_region": region, "path": path}

    # Looking

    def exists(self) -> bool:
        return self.is_file() or self._has_keys(self._prefix) or not self.key

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.key and self._head())
        return False

    def size(self) -> int:
        return self._head()["ContentLength"]

    def version(self) -> object:
        found = self._head()
        return [found["ContentLength"], found["ETag"]]

    def _head(self) -> dict[str, Any]:
        try:
            return self._on_object("head_object")
        except SetUpError:
            self._region()  # a reply to HEAD has no text, so another request must fetch the reason
            raise

    def children(self) -> list[str]:
        return self._names(self._list(self._prefix, Delimiter="/"))

    def entries(self) -> list[str]:
        return self._names(self._list(self._prefix, with_emptied=True, Delimiter="/"))

    def _names(self, found: Iterable[tuple[str, int]]) -> list[str]:
        return sorted({key.removeprefix(self._prefix).rstrip("/") for key, _ in found} - {""})

    def files(self) -> dict[str, int]:
        found = self._list(self._prefix)
        return {key.removeprefix(self._prefix): size for key, size in found if not key.endswith("/")}

    def glob(self) -> list[Self]:
        if self.is_file():
            return [self]
        fixed = re.split(r"[*?[]", self.key)[0]
        depth: dict[str, Any] = (
            {} if re.search(r"/|\*\*", self.key.removeprefix(fixed)) else {"Delimiter": "/"}
        )
        keys = (key for key, _ in self._list(fixed, **depth) if not key.endswith("/"))
        pattern = self.key.split("/")
        return sorted(type(self)(self.bucket) / key for key in keys if _matches(key.split("/"), pattern))

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _list(self, prefix: str, with_emptied: bool = False, **arguments: Any) -> Iterator[tuple[str, int]]:
        """Keys and their sizes. A folder's key ends with a slash."""
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **arguments)
            yield from ((entry["Key"], entry["Size"]) for entry in page.get("Contents", []))
            folders = [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            # A server with real folders, such as SeaweedFS, goes on listing those that were emptied.
            if not with_emptied and page["ResponseMetadata"]["HTTPHeaders"].get("server") != "AmazonS3":
                folders = list(itertools.compress(folders, for_each(folders, self._has_keys)))
            yield from ((folder, 0) for folder in folders)
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _has_keys(self, prefix: str) -> bool:
        """Folder by folder: asked for just one key, SeaweedFS may count an emptied folder, and give none."""
        return any(self._list(prefix, Delimiter="/"))

    def _region(self) -> str:
        """The bucket's own, if the server names it."""
        reply = self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)["ResponseMetadata"]
        return reply["HTTPHeaders"].get("x-amz-bucket-region") or _client().meta.region_name

    # Changing

    def write_bytes(self, data: bytes) -> None:
        self._upload([data])

    def create(self, parts: Iterable[Buffer]) -> None:
        self._upload(parts, **_CREATE_ONLY)

    def _upload(self, parts: Iterable[Buffer], **conditions: str) -> None:
        blocks = _blocks(parts)
        if len(first := next(blocks, b"")) == _PART_BYTES:

            def send(part: dict[str, Any], block: bytes) -> str:
                return self._on_object("upload_part", Body=block, **part)["ETag"]

            self._in_parts(itertools.chain([first], blocks), send, conditions)
            return
        try:
            self._on_object("put_object", Body=first, **conditions)
        except FileExistsError:
            # A request that succeeded may have been retried, and then finds its own bytes.
            if self.read_bytes(len(first)) != first:
                raise

    def append(self, data: bytes) -> None:
        if not _LEAST_PART_BYTES <= self.size() <= _MOST_COPY_BYTES:
            super().append(data)
            return

        def send(part: dict[str, Any], block: bytes | None) -> str:
            if block is None:
                reply = self._on_object("upload_part_copy", CopySource=self._as_source, **part)
                return reply["CopyPartResult"]["ETag"]
            return self._on_object("upload_part", Body=block, **part)["ETag"]

        self._in_parts([None, data], send, {})

    @property
    def _as_source(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    def copy_to(self, target: Self) -> None:
        target._copy_from(self)

    def share_to(self, target: Self) -> None:
        try:
            target._copy_from(self, **_CREATE_ONLY)
        except FileExistsError:  # as in `_upload`
            if target.version() != self.version():
                raise

    def _copy_from(self, source: Self, **conditions: str) -> None:
        original = source._as_source
        if (size := source.size()) <= _MOST_COPY_BYTES:
            self._on_object("copy_object", CopySource=original, **conditions)
            return

        def send(part: dict[str, Any], start: int) -> str:
            span = f"bytes={start}-{min(size, start + _PART_BYTES) - 1}"
            reply = self._on_object("upload_part_copy", CopySource=original, CopySourceRange=span, **part)
            return reply["CopyPartResult"]["ETag"]

        self._in_parts(range(0, size, _PART_BYTES), send, conditions)

    def _in_parts(
        self, pieces: Iterable[Any], send: Callable[[dict[str, Any], Any], str], conditions: dict[str, str]
    ) -> None:
        """A multipart upload. `send` makes a part of one of the `pieces`, and returns its ETag."""
        upload = {"UploadId": self._on_object("create_multipart_upload")["UploadId"]}
        try:
            parts = [
                {"PartNumber": number, "ETag": send({"PartNumber": number, **upload}, piece)}
                for number, piece in enumerate(pieces, 1)
            ]
            self._on_object(
                "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload, **conditions
            )
        except BaseException:
            with contextlib.suppress(OSError):
                self._on_object("abort_multipart_upload", **upload)
            raise

    def remove_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._on_object("delete_object")

    def remove_files(self, names: Iterable[str], progress: Progress | None = None) -> None:
        """The keys of their folders follow, which a server with real folders removes if they are empty."""
        files = [self._prefix + name for name in names]
        folders = {
            key[: x.end()] for key in files for x in re.finditer("/", key) if x.end() >= len(self._prefix)
        }
        keys = [*files, *sorted(folders, reverse=True)]
        for start in range(0, len(keys), _MOST_DELETED):
            batch = {"Objects": [{"Key": key} for key in keys[start : start + _MOST_DELETED]], "Quiet": True}
            for failed in self._call("delete_objects", Delete=batch).get("Errors", []):
                if failed["Key"] not in folders:
                    raise OSError(f"{self}: {failed['Key']} was not deleted ({failed['Code']}).")
            if progress:
                progress.advance()

    def check_for_run(self) -> None:
        if not self._refuses_to_replace():
            raise SetUpError(
                f"The server at {_client().meta.endpoint_url} ignores create-only writes (If-None-Match), so "
                "a job that was superseded could overwrite its successor's files. Use a newer release of "
                "the server, or a file system that all hosts share."
            )
        if (actual := self._region()) != (chosen := _client().meta.region_name):
            logger.warning(
                "s3://%s is in the region %s, not in %s. Requests are sent there; if this machine is in "
                "another region, that is slower and billed. Set AWS_REGION=%s.",
                *(self.bucket, actual, chosen, actual),
            )
        with contextlib.suppress(OSError):  # a run needs no right to read this
            if self._call("get_bucket_versioning").get("Status") == "Enabled":
                self._warn_of_versions()

    def _refuses_to_replace(self) -> bool:
        self.write_bytes(b"first")
        try:
            self.create([b"second"])
        except FileExistsError:
            return True
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        finally:
            self.remove_file()
        return False

    # Requests

    def _on_object(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self._call(operation, Key=self.key, **arguments)

    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """One request, with its `Body` read. botocore's own retries leave out a download that breaks off,
        and give up within seconds when many threads are throttled at once."""
        request, retries = getattr(_client(), operation), 0
        while True:
            try:
                reply = request(Bucket=self.bucket, **arguments)
                _has_answered.set()
                return reply | {"Body": reply["Body"].read()} if "Body" in reply else reply
            except Exception as error:
                ours = self._translate(error)
                most = len(_RETRY_SECONDS) if _has_answered.is_set() else _FIRST_CONTACT_RETRIES
                if not isinstance(ours, BlockingIOError) or retries >= most:
                    raise ours from error
            time.sleep(_RETRY_SECONDS[retries] * random.uniform(0.5, 1.5))
            retries += 1

    def _translate(self, error: Exception) -> Exception:
        """What is worth another try becomes a `BlockingIOError`."""
        from botocore import exceptions as boto
        from urllib3.exceptions import HTTPError

        if isinstance(error, boto.ClientError):
            _has_answered.set()
            return self._refusal(error.response)
        if isinstance(error, boto.NoCredentialsError):
            return SetUpError(
                f"{self}: there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE, or give the machine a role."
            )
        transient = boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError | HTTPError
        if isinstance(error, transient | boto.FlexibleChecksumError | boto.CredentialRetrievalError):
            advice = "" if _has_answered.is_set() else " Check AWS_ENDPOINT_URL and AWS_REGION."
            return BlockingIOError(redact(f"{self}: {str(error).rstrip('.')}.{advice}"))
        if isinstance(error, boto.BotoCoreError):
            return SetUpError(f"{self}: {error}")
        return OSError(redact(f"{self}: {error}"))

    def _refusal(self, response: dict[str, Any]) -> Exception:
        details, reply = response["Error"], response["ResponseMetadata"]
        code, status = details.get("Code", ""), reply["HTTPStatusCode"]
        said, client = f"{code}: {details.get('Message', '')}".rstrip(". "), _client()
        if code == "NoSuchBucket":
            return SetUpError(
                f"There is no bucket {self.bucket!r} at {client.meta.endpoint_url}. Create it, or check its "
                "name and AWS_ENDPOINT_URL."
            )
        if code in _WRONG_REGION:
            region = details.get("Region") or reply["HTTPHeaders"].get("x-amz-bucket-region")
            return SetUpError(
                f"s3://{self.bucket} is not in the region {client.meta.region_name} ({said}). Set AWS_REGION "
                f"to {region or 'its own'}, and check AWS_ENDPOINT_URL."
            )
        if code in _WRONG_KEYS:
            return SetUpError(
                f"{client.meta.endpoint_url} does not accept the credentials for {self} ({said}). Check "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE."
            )
        if status in (401, 403):
            return SetUpError(f"These AWS credentials give no access to {self} ({said}).")
        if status == 404:
            return FileNotFoundError(errno.ENOENT, "No such object", str(self))
        if status == 412:
            return FileExistsError(errno.EEXIST, "The object exists", str(self))
        if status == 416:
            return EOFError()
        if status == 501:
            return OSError(errno.ENOTSUP, f"{self}: {said}")
        is_transient = status in (408, 429) or status >= 500 or code in _TRANSIENT
        return (BlockingIOError if is_transient else OSError)(f"{self}: {said}")


parse = S3Location.parse


class _Reader(io.RawIOBase):
    """One version of an object, as a file."""

    def __init__(self, location: S3Location) -> None:
        found = location._head()
        self._location, self._size, self._etag, self._at = location, found["ContentLength"], found["ETag"], 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Buffer) -> int:
        data = self._next(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._size)

    def _next(self, most: int) -> bytes:
        try:
            data = self._location._get(self._at, most, IfMatch=self._etag) if self._at < self._size else b""
        except FileExistsError:
            raise OSError(f"{self._location} was replaced while it was being read.") from None
        self._at += len(data)
        return data


def _blocks(parts: Iterable[Buffer]) -> Iterator[bytes]:
    """The same bytes, in blocks of `_PART_BYTES` and a shorter last one."""
    held: list[memoryview] = []
    room = _PART_BYTES
    for part in parts:
        view = memoryview(part)
        while len(view) >= room:
            yield b"".join([*held, view[:room]])
            held, view, room = [], view[room:], _PART_BYTES
        held.append(view)
        room -= len(view)
    if room < _PART_BYTES:
        yield b"".join(held)


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(names[skip:], pattern[1:]) for skip in range(len(names)))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _client(region: str | None = None) -> Any:
    with _making_client:  # or each thread of the first read would make its own
        return _new_client(region)


@functools.cache
def _new_client(region: str | None) -> Any:
    try:
        import botocore.config
        import botocore.exceptions
        import botocore.session
    except ImportError:
        raise UsageError("s3:// paths need botocore: install this package with its [s3] extra.") from None
    config = botocore.config.Config(
        signature_version="s3v4",
        max_pool_connections=256,
        retries={"total_max_attempts": 1},
        connect_timeout=10,
    )
    try:
        # botocore itself reads only AWS_DEFAULT_REGION.
        region = region or os.environ.get("AWS_REGION") or None
        create = functools.partial(botocore.session.Session().create_client, "s3", region, config=config)
        client = create()
        # botocore does not send a password in the address, but it and TensorStore quote it in their errors.
        bare = re.sub(r"//.*@", "//", client.meta.endpoint_url)
        return client if bare == client.meta.endpoint_url else create(endpoint_url=bare)
    except (botocore.exceptions.BotoCoreError, ValueError) as error:
        raise SetUpError(f"The AWS settings cannot be used for s3://. {error}") from None


def forget_clients() -> None:
    """The next request reads the AWS settings again, and shares no connection with a parent process."""
    global _making_client
    _making_client = threading.Lock()
    _new_client.cache_clear()


threads.after_fork(forget_clients)
