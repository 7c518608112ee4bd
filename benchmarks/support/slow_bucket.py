"""A bucket on loopback with a latency for each request, limits on each stream and on all, and a log.

The tests' emulator serves one request at a time, so behind a proxy it would be the thing measured. This
stand-in has a thread for each connection, keeps objects in memory, and speaks as much of Cloud Storage's JSON
API as TensorStore and gcsfs use here.
"""

import contextlib
import dataclasses
import http.server
import itertools
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

from tests.support.bucket import BUCKET, emulator_environment

_BLOCK_BYTES = 2**20
_PAGE_ITEMS = 1000
_LONG_AGO = "2020-01-01T00:00:00.000Z"


class Request(NamedTuple):
    arrived: float
    nbytes: int
    """Of both bodies."""
    method: str
    url: str


class _Object(NamedTuple):
    data: bytes
    generation: int


@dataclasses.dataclass
class _Reply:
    status: int
    body: Any = b""
    """Bytes, or a dict to send as JSON."""
    headers: dict[str, Any] = dataclasses.field(default_factory=dict)


def isolate(module: str) -> None:
    """Starts `module` anew in a network that has only loopback, unless it is in one already.

    Orbax asks Google about a bucket if it finds credentials; from there no request can leave.
    """
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        command = [sys.executable, "-m", module, *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *command])
    if "UP" not in subprocess.check_output(["ip", "link", "show", "lo"], text=True):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def slow_bucket(latency: float, bandwidth: float, stream: float = math.inf) -> Iterator["SlowBucket"]:
    """Serves for the length of the block, and points this process's children at it."""
    with SlowBucket(latency, bandwidth, stream) as bucket, tempfile.TemporaryDirectory() as no_credentials:
        os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        os.environ.update(emulator_environment(bucket.server_port, no_credentials))
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()


class SlowBucket(http.server.ThreadingHTTPServer):
    """`latency` is in seconds. `bandwidth` is in bytes a second for all clients and both directions, and
    `stream` for one request."""

    request_queue_size = 1024
    url = f"gs://{BUCKET}"

    def __init__(self, latency: float, bandwidth: float, stream: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.latency, self.bandwidth, self.stream = latency, bandwidth, stream
        self.settings: dict[str, Any] = {}
        """The bucket's own, such as "softDeletePolicy"."""
        self.log: list[Request] = []
        self._objects: dict[str, _Object] = {}
        self._uploads: dict[str, tuple[dict[str, str], bytearray]] = {}
        self._numbers = itertools.count(1)
        self._store, self._link = threading.Lock(), threading.Lock()
        self._link_free_at = 0.0

    def requests_between(self, start: float, end: float) -> list[Request]:
        return [request for request in list(self.log) if start <= request.arrived <= end]

    def carry(self, nbytes: int, not_before: float) -> None:
        """Waits until the one link that all share has carried these bytes."""
        with self._link:
            done = self._link_free_at = max(self._link_free_at, time.monotonic()) + nbytes / self.bandwidth
        time.sleep(max(0, max(done, not_before) - time.monotonic()))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed on purpose
            super().handle_error(request, client_address)

    def answer(self, method: str, url: str, headers: Any, body: bytes) -> _Reply:
        path, _, query_text = url.partition("?")
        query = dict(urllib.parse.parse_qsl(query_text))
        route = re.fullmatch(rf"(/upload|/download)?/storage/v1/b/{BUCKET}(/o)?(?:/(.*))?", path)
        if not route:
            return _error(404)
        with self._store:
            if route[1] == "/upload":
                return self._upload(query, headers, body)
            if not route[2]:
                return _Reply(200, {"kind": "storage#bucket", "name": BUCKET, **self.settings})
            if not route[3]:
                return self._list(query)
            if method == "POST":
                return self._copy(route[3], query, json.loads(body))
            return self._on_object(method, urllib.parse.unquote(route[3]), query, headers["Range"])

    def _on_object(self, method: str, name: str, query: dict[str, str], span: str | None) -> _Reply:
        if name not in self._objects:
            return _error(404)
        if refusal := self._precondition(name, query):
            return refusal
        if method == "DELETE":
            del self._objects[name]
            return _Reply(204)
        if query.get("alt") != "media":
            return _Reply(200, self._describe(name))
        data, generation = self._objects[name]
        headers: dict[str, Any] = {"x-goog-generation": generation}
        if not span:
            return _Reply(200, data, headers)
        first, last = span.removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        stop = min(len(data), int(last) + 1) if first and last else len(data)
        if start >= len(data):
            return _error(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return _Reply(206, memoryview(data)[start:stop], headers)

    def _copy(self, path: str, query: dict[str, str], request: dict[str, Any]) -> _Reply:
        first, *_, last = map(urllib.parse.unquote, path.split("/"))
        target = first if last == "compose" else last
        sources = [source["name"] for source in request.get("sourceObjects", [{"name": first}])]
        if not self._objects.keys() >= set(sources):
            return _error(404)
        if refusal := self._precondition(target, query):
            return refusal
        self._objects[target] = _Object(b"".join(self._objects[x].data for x in sources), next(self._numbers))
        return _Reply(200, {"done": True, "resource": self._describe(target)})

    def _precondition(self, name: str, query: dict[str, str]) -> _Reply | None:
        generation = str(self._objects[name].generation if name in self._objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        return _Reply(304) if query.get("ifGenerationNotMatch") == generation else None

    def _upload(self, query: dict[str, str], headers: Any, body: bytes) -> _Reply:
        if "upload_id" in query:
            query, received = self._uploads[upload := query["upload_id"]]
            received += body
            if headers["Content-Range"].rpartition("/")[2] != str(len(received)):
                return _Reply(308, headers={"Range": f"bytes=0-{len(received) - 1}"})
            del self._uploads[upload]
            body = bytes(received)
        elif query["uploadType"] == "resumable":
            upload = str(next(self._numbers))
            self._uploads[upload] = query | json.loads(body), bytearray()
            where = f"http://{headers['Host']}/upload/storage/v1/b/{BUCKET}/o?upload_id={upload}"
            return _Reply(200, headers={"Location": where})
        elif query["uploadType"] == "multipart":
            boundary = b"\n--" + headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            description, _, content = body.partition(boundary)
            query = query | json.loads(description.partition(b"\n\n")[2])
            body = content.partition(b"\n\n")[2].rpartition(boundary)[0]
        if refusal := self._precondition(query["name"], query):
            return refusal
        self._objects[query["name"]] = _Object(body, next(self._numbers))
        return _Reply(200, self._describe(query["name"]))

    def _list(self, query: dict[str, str]) -> _Reply:
        prefix, start, end = (query.get(key, "") for key in ("prefix", "startOffset", "endOffset"))
        items: list[dict[str, str]] = []
        folders, more, start = set(), {}, max(start, query.get("pageToken", ""))
        for name in sorted(self._objects):
            if name.startswith(prefix) and start <= name and (not end or name < end):
                if len(items) == _PAGE_ITEMS:
                    more = {"nextPageToken": name}
                    break
                folder, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(self._describe(name))
        return _Reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders), **more})

    def _describe(self, name: str) -> dict[str, str]:
        data, generation = self._objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "timeCreated": _LONG_AGO,
            "updated": _LONG_AGO,
        }


def _error(status: int) -> _Reply:
    return _Reply(status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}})


class _Handler(http.server.BaseHTTPRequestHandler):
    server: SlowBucket
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self) -> None:
        arrived, length = time.time(), int(self.headers["Content-Length"] or 0)
        blocks, started = [], time.monotonic()
        for number in range(math.ceil(length / _BLOCK_BYTES)):
            blocks.append(self.rfile.read(min(_BLOCK_BYTES, length - number * _BLOCK_BYTES)))
            self.server.carry(len(blocks[-1]), started + sum(map(len, blocks)) / self.server.stream)
        if sum(map(len, blocks)) < length:
            raise ConnectionResetError  # half an upload must not become an object
        time.sleep(self.server.latency)
        reply = self.server.answer(self.command, self.path, self.headers, b"".join(blocks))
        is_json = isinstance(reply.body, dict)
        body = memoryview(json.dumps(reply.body).encode() if is_json else reply.body)
        self.server.log.append(Request(arrived, length + len(body), self.command, self.path))
        self.send_response(reply.status)
        kind = "application/json" if is_json else "application/octet-stream"
        for name, value in (reply.headers | {"Content-Length": len(body), "Content-Type": kind}).items():
            self.send_header(name, str(value))
        self.end_headers()
        started = time.monotonic()
        for start in range(0, len(body), _BLOCK_BYTES):
            block = body[start : start + _BLOCK_BYTES]
            self.server.carry(len(block), started + (start + len(block)) / self.server.stream)
            self.wfile.write(block)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *arguments: Any) -> None:
        """Silent."""
