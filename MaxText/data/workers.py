"""Runs streams in child processes that outlast a request to stop, but never their parent.

A preempted trainer still needs a batch or two, so a worker ignores the signals that ask a job to save or
stop. It leaves when its standard input closes, however the parent ends. Workers are not started through
`multiprocessing`, which would run the trainer's main module again in each.

A worker is sent its job as a line of JSON. For each batch it answers with a line that holds its streams'
bookmarks, or an error, and then the bytes of their rows.
"""

import base64
import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from ..runtime import errors
from . import sources, streams
from .streaming.host_rows import Step
from .streaming.schedule import Position, Schedule
from .streams import FIELDS, Bookmark, Recipe

_IGNORED = ("SIGINT", "SIGTERM", "SIGUSR1")
# The signals are ignored before the slow imports; the parent's search path makes them find the same code.
_BOOTSTRAP = f"""
import signal, sys
for number in signal.valid_signals() & {{getattr(signal, name, 0) for name in {_IGNORED}}}:
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import _serve
_serve()
"""


def run_streams(recipe: Recipe, position: Position, count: int) -> Generator[Step, None, None]:
    """Like `streams.run_streams`, with the streams dealt out to `count` processes."""
    marks = sorted(position.bookmarks.items())
    shares = [Position(position.schedule, dict(marks[i::count])) for i in range(min(count, len(marks)))]
    with contextlib.ExitStack() as stack:
        outputs = [_steps(stack.enter_context(_start()), recipe, share) for share in shares]
        for parts in zip(*outputs, strict=True):
            yield {stream: result for part in parts for stream, result in part.items()}


@contextlib.contextmanager
def _start() -> Iterator[subprocess.Popen]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        start_new_session=True,
    )
    with contextlib.suppress(BrokenPipeError), process:
        try:
            yield process
        finally:
            process.kill()


def _steps(process: Any, recipe: Recipe, share: Position) -> Iterator[Step]:
    """The parent's side."""
    shape = (share.schedule.depth, len(FIELDS), recipe.length)
    nbytes = math.prod(shape) * np.int32().nbytes

    def rows() -> np.ndarray:
        if len(data := process.stdout.read(nbytes)) < nbytes:
            raise EOFError
        return np.frombuffer(data, np.int32).reshape(shape)

    with contextlib.suppress(EOFError, BrokenPipeError):
        process.stdin.write(_line([dataclasses.asdict(recipe), dataclasses.asdict(share)]))
        process.stdin.flush()
        while True:
            marks, failure = _parse(process.stdout.readline())
            if failure:
                raise errors.from_record(failure)
            yield {stream: (rows(), mark) for stream, mark in _bookmarks(marks).items()}
    status = process.wait()
    cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    raise errors.CheckpointError(f"A data worker (process {process.pid}) {cause}.")


def _serve() -> None:
    """The worker's side. It runs ahead of its parent until the pipe is full."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not land among the results.
    with contextlib.suppress(EOFError, BrokenPipeError):
        recipe, share = _parse(sys.stdin.buffer.readline())
        threading.Thread(target=_leave_with_parent, daemon=True).start()
        for answer in _answers(recipe, share):
            results.write(answer)
            results.flush()
    os._exit(0)


def _answers(fields: dict[str, Any], share: dict[str, Any]) -> Iterator[bytes]:
    try:
        recipe = Recipe(tuple(map(sources.rebuild, fields.pop("sources"))), **fields)
        position = Position(Schedule(**share["schedule"]), _bookmarks(share["bookmarks"]))
        for step in streams.run_streams(recipe, position):
            marks = {stream: mark for stream, (_, mark) in step.items()}
            yield b"".join([_line([marks, None]), *(rows.tobytes() for rows, _ in step.values())])
    except Exception as error:
        yield _line([None, errors.to_record(error)])


def _bookmarks(marks: dict[str, Any]) -> dict[int, Bookmark]:
    return {int(stream): Bookmark(tuple(cursors), *rest) for stream, (cursors, *rest) in marks.items()}


def _line(message: object) -> bytes:
    """Bytes, such as a tokenizer's model, travel in base64."""
    text = json.dumps(message, default=lambda data: {"base64": base64.b64encode(data).decode()})
    return text.encode() + b"\n"


def _parse(line: bytes) -> Any:
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=lambda d: base64.b64decode(d["base64"]) if "base64" in d else d)


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)
