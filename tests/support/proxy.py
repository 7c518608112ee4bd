"""A bucket behind a proxy on loopback, through which a test sees, delays and spoils single requests."""

import concurrent.futures
import contextlib
import http.client
import http.server
import multiprocessing
import os
import sys
import threading
import urllib.parse
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


class Request(NamedTuple):
    method: str
    url: str
    headers: dict
    body: bytes
    port: int

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")

    def names(self, text):
        """gcsfs names a small upload in its body."""
        return text in urllib.parse.unquote(self.url) or text.encode() in self.body[:300]

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            server.request(self.method, self.url, self.body, self.headers)
            reply = server.getresponse()
            return Reply(reply.status, reply.read(), tuple(reply.getheaders()))


class Proxy(http.server.ThreadingHTTPServer):
    """`answer` turns a `Request` into a `Reply`, or into None to hang up."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.answer = port, Request.forward

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed on purpose
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
        request = Request(self.command, self.path, dict(self.headers), body, self.server.behind)
        if len(body) < length or not (reply := self.server.answer(request)):
            self.close_connection = True
            return
        headers = {"content-length": len(reply.body)} | {key.lower(): x for key, x in reply.headers}
        self.send_response_only(reply.status)
        for key in headers.keys() - {"transfer-encoding", "connection"}:
            self.send_header(key, headers[key])
        self.end_headers()
        self.wfile.write(reply.body)
        self.close_connection = self.command != "HEAD" and len(reply.body) < int(headers["content-length"])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *arguments):
        """Silent."""


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def client_process(environment):
    """An executor of one new process, since TensorStore reads its server's address only once.

    The processes are forked from one that has done the imports.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.support.states", "tests.support.bucket", "botocore.session", "obstore", "gcsfs"]
    )
    return concurrent.futures.ProcessPoolExecutor(1, context, _take_environment, (environment,))


def _take_environment(environment):
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    os.environ.update(environment)
