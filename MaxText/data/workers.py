"""Runs generators in child processes that outlast a request to stop, but never their parent.

A preempted trainer still needs a batch or two, so a worker ignores SIGINT and SIGTERM. It leaves when its
standard input closes, which the kernel sees to however the parent ends. Workers are not started through
`multiprocessing`, which would run the trainer's main module again in each.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..runtime import errors

T = TypeVar("T")

# The signals are ignored before the slow imports; the parent's search path makes them find the same code.
_BOOTSTRAP = f"""
import signal, sys
signal.signal({signal.SIGINT:d}, signal.SIG_IGN)
signal.signal({signal.SIGTERM:d}, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from {__name__} import _serve
_serve()
"""


@contextlib.contextmanager
def running(generator: Callable[..., Iterator[T]], calls: Sequence[tuple]) -> Iterator[list[Iterator[T]]]:
    """One process for each tuple of arguments. Gives what each yields, and raises what it raises."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_start()) for _ in calls]
        yield [_results(process, (generator, call)) for process, call in zip(processes, calls, strict=True)]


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


def _results(process: Any, job: object) -> Iterator[Any]:
    try:
        pickle.dump(job, process.stdin)
        process.stdin.flush()
        while True:
            result, failure = pickle.load(process.stdout)
            if failure:
                raise errors.from_record(failure)
            yield result
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        status = process.wait()
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise errors.CheckpointError(f"A data worker (process {process.pid}) {cause}.") from None


def _serve() -> None:
    """The worker's side. It runs ahead of its parent until the pipe is full."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not land among the results.
    with contextlib.suppress(EOFError, BrokenPipeError):
        generator, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_leave_with_parent, daemon=True).start()
        for outcome in _outcomes(generator(*arguments)):
            pickle.dump(outcome, results, pickle.HIGHEST_PROTOCOL)
            results.flush()
    os._exit(0)


def _outcomes(results: Iterator[T]) -> Iterator[tuple[T | None, dict[str, str] | None]]:
    try:
        for result in results:
            yield result, None
    except Exception as error:
        yield None, errors.to_record(error)


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)
