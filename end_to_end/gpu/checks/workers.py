"""Running a module of this package in a fresh process, and getting its result back."""

import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Failure(Exception):
    """A check did not hold."""


class Setting(NamedTuple):
    folder: pathlib.Path
    small: bool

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


def work(module: str, setting: Setting, *arguments: str) -> dict[str, Any]:
    """The result of the function that `module` hands to `serve`."""
    command = [sys.executable, "-m", f"{__package__}.{module}", setting.folder, str(setting.small)]
    ended = subprocess.run([*command, *arguments], env=setting.environment(), capture_output=True, text=True)
    require(ended.returncode == 0, f"{module} ended with status {ended.returncode}:\n{ended.stderr[-4000:]}")
    return json.loads(ended.stdout.splitlines()[-1])


def serve(function: Callable[..., dict[str, Any]]) -> None:
    folder, small, *arguments = sys.argv[1:]
    print(json.dumps(function(Setting(pathlib.Path(folder), small == "True"), *arguments)))
