"""Installs the compilers for the installed JAX into this environment: python -m MaxText.compiling.plugins"""

import importlib.metadata
import subprocess
import sys


def main() -> None:
    version = importlib.metadata.version("jax")
    for name, requirements in {
        "H100s": [f"jax-cuda13-plugin=={version}", "nvidia-cudnn-cu13>=9.12,<10"],
        "TPUs": [f"jax[tpu]=={version}"],
    }.items():
        print(f"Installing the compiler for {name}.", flush=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
        if (pip := subprocess.run(command, stderr=subprocess.PIPE, text=True)).returncode:
            reason = pip.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
            print(f"It cannot be installed here: {reason}")


if __name__ == "__main__":
    main()
