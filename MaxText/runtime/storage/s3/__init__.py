"""The backend for Amazon S3 and the servers that speak its protocol."""

import contextlib
import errno
import fnmatch
import itertools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Self

from ...concurrency.bounded_io import for_each
from ...concurrency.progress import Progress
from ...errors import UsageError
from ...log import logger
from ..bucket import BucketLocation
from ..location import Buffer, SetUpError
from . import client

_PART_BYTES = 128 * 2**20  # a larger file is uploaded in parts of this size
_LEAST_PART_BYTES = 5 * 2**20  # of any part but the last
_MOST_COPY_BYTES = 5 * 2**30  # in one request
_MOST_DELETED = 1000  # in one request
_CREATE_ONLY = {"IfNoneMatch": "*"}


class S3Location(BucketLocation):
    scheme = "s3"

    # Reading

    def open(self) -> BinaryIO:
        from fsspec.spec import AbstractBufferedFile

        location, found = self, self._head()

        class OneVersion(AbstractBufferedFile):
            def _fetch_range(self, start: int, end: int) -> bytes:
                try:
                    return bytes(location.read_range(start, end - start, found["ETag"]))
                except FileExistsError:
                    raise OSError(f"{location} was replaced while it was being read.") from None

        return OneVersion(None, str(self), size=found["ContentLength"])

    def read_bytes(self, most: int | None = None) -> bytes:
        if not self.key:
            raise IsADirectoryError(errno.EISDIR, "It is a bucket", str(self))
        return bytes(self._get({}, {}) if most is None else self.read_range(0, most + 1))

    def read_range(self, offset: int, length: int, etag: str = "") -> memoryview:
        end = offset + max(1, length)
        options, arguments = ({"if_match": etag}, {"IfMatch": etag}) if etag else ({}, {})
        with contextlib.suppress(EOFError):
            found = self._get(
                options | {"range": (offset, end)}, arguments | {"Range": f"bytes={offset}-{end - 1}"}
            )
            return memoryview(found)[:length]
        return memoryview(b"")

    def _get(self, options: dict[str, Any], arguments: dict[str, Any]) -> Buffer:
        return self._transfer(
            lambda store: store.get(self.key, options=options).bytes(),
            lambda boto: boto.get_object(Bucket=self.bucket, Key=self.key, **arguments)["Body"].read(),
        )

    def kvstore_spec(self) -> dict[str, Any]:
        """TensorStore, which reads other writers' arrays, finds the keys but no other setting of AWS's."""
        self._find_region()
        used = client.settings(self.bucket)
        if used.ca_bundle:  # beside the system's own, which gs:// needs
            os.environ.setdefault("TENSORSTORE_CA_BUNDLE", used.ca_bundle)
            os.environ.setdefault("TENSORSTORE_CA_PATH", "/etc/ssl/certs")
        address = used.address(self.bucket)
        return {"driver": "s3", "endpoint": address, "aws_region": used.region, "path": self._prefix}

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
        except OSError as error:
            if isinstance(error, FileNotFoundError | BlockingIOError):
                raise
        self._find_region()  # A reply to HEAD has no text. This fetches the reason, or renews the keys.
        return self._on_object("head_object")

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
        depth: Any = {} if re.search(r"/|\*\*", self.key.removeprefix(fixed)) else {"Delimiter": "/"}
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

    def _find_region(self) -> None:
        reply = self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)["ResponseMetadata"]
        if region := reply["HTTPHeaders"].get("x-amz-bucket-region"):
            client.regions[self.bucket] = region

    # Changing

    def write_bytes(self, data: bytes) -> None:
        self._upload([data])

    def create(self, parts: Iterable[Buffer]) -> None:
        self._upload(parts, **_CREATE_ONLY)

    def _upload(self, parts: Iterable[Buffer], **conditions: str) -> None:
        blocks = _blocks(parts)
        if (size := sum(map(len, first := next(blocks)))) == _PART_BYTES:
            bodies = filter(None, map(b"".join, itertools.chain([first], blocks)))
            self._in_parts(((len(body), {"Body": body}) for body in bodies), conditions)
            return
        mode, place = "create" if conditions else "overwrite", {"Bucket": self.bucket, "Key": self.key}
        try:
            self._transfer(
                lambda store: store.put(self.key, iter(first), mode=mode, use_multipart=False),
                lambda boto: boto.put_object(Body=b"".join(first), **place, **conditions),
                size,
            )
        except FileExistsError:
            # A request that succeeded may have been retried, and then finds its own bytes.
            if self.read_bytes(size) != b"".join(first):
                raise

    def append(self, data: bytes) -> None:
        if _LEAST_PART_BYTES <= (size := self.size()) <= _MOST_COPY_BYTES:
            self._in_parts([(size, self._as_source), (len(data), {"Body": data})], {})
        else:
            super().append(data)

    @property
    def _as_source(self) -> dict[str, Any]:
        return {"CopySource": {"Bucket": self.bucket, "Key": self.key}}

    def copy_to(self, target: Self) -> None:
        target._copy_from(self)

    def share_to(self, target: Self) -> None:
        try:
            target._copy_from(self, **_CREATE_ONLY)
        except FileExistsError:  # as in `_upload`
            if target.version() != self.version():
                raise

    def _copy_from(self, source: Self, **conditions: str) -> None:
        if (size := source.size()) <= _MOST_COPY_BYTES:
            self._on_object("copy_object", **source._as_source, **conditions)
            return
        spans = itertools.pairwise([*range(0, size, _PART_BYTES), size])
        parts = ((b - a, source._as_source | {"CopySourceRange": f"bytes={a}-{b - 1}"}) for a, b in spans)
        self._in_parts(parts, conditions)

    def _in_parts(self, parts: Iterable[tuple[int, dict[str, Any]]], conditions: dict[str, str]) -> None:
        """A multipart upload. Each part comes with its size, and has a `Body` or a `CopySource`."""
        mark, total = {"upload": uuid.uuid4().hex}, 0
        upload = {"UploadId": self._on_object("create_multipart_upload", Metadata=mark)["UploadId"]}
        sent: list[dict[str, Any]] = []
        try:
            for number, (size, part) in enumerate(parts, 1):
                operation = "upload_part" if "Body" in part else "upload_part_copy"
                reply = self._on_object(operation, PartNumber=number, **upload, **part)
                sent.append({"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]})
                total += size
            try:
                whole = {"MultipartUpload": {"Parts": sent}, **upload, **conditions}
                self._on_object("complete_multipart_upload", **whole)
            except FileExistsError:  # as in `_upload`
                if self._head()["Metadata"] != mark:
                    raise
            except FileNotFoundError:  # The upload is gone: it was completed, or a lifecycle rule aborted it.
                if not self.is_file() or self.size() != total or self._head()["Metadata"] not in ({}, mark):
                    raise OSError(f"The upload of {self} was aborted by the server.") from None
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
                f"The server at {client.settings().endpoint} ignores create-only writes (If-None-Match), so "
                "a job that was superseded could overwrite its successor's files. Use a newer release of "
                "the server, or a file system that all hosts share."
            )
        self._find_region()
        if (actual := client.settings(self.bucket).region) != (chosen := client.settings().region):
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
        return client.request(self, lambda boto: getattr(boto, operation)(Bucket=self.bucket, **arguments))

    def _transfer(self, native: Callable[[Any], Any], plain: Callable[[Any], Any], sent: int = 0) -> Any:
        with contextlib.suppress(client.WrongRegion):
            return client.request(self, plain, native, sent)
        self._find_region()
        return client.request(self, plain, native, sent)


def parse(text: str) -> S3Location:
    if (place := S3Location.parse(text)).bucket.endswith("--x-s3"):
        raise UsageError(f"{text}: S3 Express is not supported. Use a general purpose bucket.")
    return place


def _blocks(parts: Iterable[Buffer]) -> Iterator[list[memoryview]]:
    """The same bytes with no copy, in blocks of `_PART_BYTES` and a shorter last one."""
    held: list[memoryview] = []
    room = _PART_BYTES
    for part in parts:
        view = memoryview(part)
        while len(view) >= room:
            yield [*held, view[:room]]
            held, view, room = [], view[room:], _PART_BYTES
        held.append(view)
        room -= len(view)
    yield held


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(names[skip:], pattern[1:]) for skip in range(len(names)))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
