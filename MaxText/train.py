"""Trains a model, and resumes it exactly: python -m MaxText.train [CONFIG.yml] key=value ...

Exit status: 0 finished, or stopped by `maxtext-ckpt stop`; 2 something must be changed first; 75 preempted,
so launch it again; anything else is a failure worth a restart. SIGUSR1 saves the next step.

--print-config prints every flag as it resolves, and --version the version. absl's and JAX's flags work too,
such as --verbosity, --log_dir, --flagfile and --jax_log_compiles; --helpfull lists them.
"""

import pathlib
import sys
from collections.abc import Sequence

if not __package__:  # run as a file, which put this folder on the path instead of the one above it
    sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])

from MaxText.runtime.errors import UsageError
from MaxText.training import command_line
from MaxText.training.job import run_job
from MaxText.training.loop import train


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or {"-h", "--help"} & {*arguments}:
        print(f"{__doc__}\nEvery flag is explained in configs/base.yml. To begin, try quickstart.yml.")
        return 0 if arguments else UsageError.exit_status
    return command_line.run(arguments, lambda rest: run_job(rest, train))


if __name__ == "__main__":
    sys.exit(main())
