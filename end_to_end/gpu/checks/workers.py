"""Running a module of this package in a fresh process, and getting its figures back."""

import json
import math
import os
import pathlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Record = Callable[[dict[str, Any]], None]
"""Adds figures to a part's results, and writes the file."""
_MARK = "figures: "
_LATE = "The time is up. Name fewer parts, or raise --seconds."


class Failure(Exception):
    """A check did not hold."""


class Setting(NamedTuple):
    folder: pathlib.Path
    size: str
    deadline: float = math.inf
    """By `time.monotonic`."""

    @property
    def small(self) -> bool:
        return self.size == "small"

    def environment(self) -> dict[str, str]:
        """One GPU, and one cache, so that each program is compiled once."""
        # JAX's usual three quarters of 80 GB leave no room for a snapshot of the large state.
        is_chosen = any(name.endswith("CLIENT_MEM_FRACTION") for name in os.environ)
        return os.environ | {
            **({} if is_chosen else {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
            "JAX_CUDA_VISIBLE_DEVICES": "0",
            "JAX_NUM_CPU_DEVICES": "1",
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def run(
    command: list[Any], setting: Setting, environment: dict[str, str], ends_at: Callable[[str], object]
) -> tuple[int, str]:
    """Returns its status and output. It is killed at the deadline, or when `ends_at` says so of a line."""
    log = ""
    require(time.monotonic() < setting.deadline, _LATE)
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        timer = threading.Timer(setting.deadline - time.monotonic(), process.kill)
        timer.start()
        try:
            for line in process.stdout:
                log += line
                if ends_at(line):
                    process.kill()
        finally:
            timer.cancel()
    require(process.returncode == 0 or time.monotonic() < setting.deadline, _LATE)
    return process.returncode, log


def work(module: str, setting: Setting, record: Record, *arguments: str) -> None:
    """Runs the function that `module` hands to `serve`, and passes on its figures as they come."""

    def take(line: str) -> None:
        if _MARK in line:
            record(json.loads(line.partition(_MARK)[2]))

    command = [sys.executable, "-m", f"{__package__}.{module}", setting.folder, setting.size, *arguments]
    status, log = run(command, setting, setting.environment(), take)
    require(status == 0, f"{module} ended with status {status}:\n{log[-4000:]}")


def emit(**figures: Any) -> None:
    os.write(sys.stdout.fileno(), f"{_MARK}{json.dumps(figures)}\n".encode())


def serve(function: Callable[..., dict[str, Any] | None]) -> None:
    folder, size, *arguments = sys.argv[1:]
    emit(**function(Setting(pathlib.Path(folder), size), *arguments) or {})
