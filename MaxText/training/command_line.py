"""The trainer under `absl.app`: the flags with dashes, which are absl's, JAX's and other libraries'."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from absl import app, flags
from absl import logging as absl_logging

from ..runtime.errors import UsageError
from ..runtime.log import log_to_console, log_to_stream, logger
from ..runtime.redaction import redact
from ..runtime.storage import locate

_OURS = ("--print-config", "--version")
_LOG_NAME = "maxtext"


class _Formatter(absl_logging.PythonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def run(arguments: Sequence[str], main: Callable[[list[str]], int]) -> Any:
    """Calls `main` with the config's arguments, and returns the exit status."""
    log_to_console(timestamps=True)
    logging.getLogger("botocore").setLevel(logging.INFO)  # Its debug lines hold each request's credentials.

    def logged(rest: list[str]) -> int:
        _set_up_logs()
        return main(rest)

    try:
        _define_flags()
        app.run(logged, [sys.argv[0], *arguments], flags_parser=lambda argv: parse(argv[1:]))
    except UsageError as error:
        logger.error("%s", error)
        return error.exit_status
    except SystemExit as end:
        return end.code


def parse(arguments: Sequence[str]) -> list[str]:
    """Sets absl's flags, and returns the other arguments, with those from a `--flagfile`."""
    _define_flags()
    try:
        rest = flags.FLAGS([sys.argv[0], *(x for x in arguments if x not in _OURS)])[1:]
    except (flags.Error, ValueError) as error:
        raise UsageError(
            f"{str(error).rstrip('.')}. The config's flags have no dashes, as in steps=100. --helpfull lists "
            "those that do."
        ) from None
    return [*rest, *(x for x in arguments if x in _OURS)]


def _define_flags() -> None:
    app.define_help_flags()
    if not jax.config.use_absl:
        jax.config.config_with_absl()
    flags.FLAGS.set_default("stderrthreshold", "warning")  # so that --log_dir hides no library's warning


def _set_up_logs() -> None:
    handler = absl_logging.get_absl_handler()
    handler.setFormatter(_Formatter())
    if flags.FLAGS["verbosity"].present:
        logger.setLevel(logging.root.level)
    else:  # At absl's own default, the libraries' lines would bury ours.
        absl_logging.set_verbosity(absl_logging.WARNING)
    if not flags.FLAGS["log_dir"].present or not flags.FLAGS.log_dir or flags.FLAGS.logtostderr:
        return
    if not (folder := locate(flags.FLAGS.log_dir)).capabilities.file_system:
        raise UsageError(f"--log_dir must be a folder in the file system, not {folder}.")
    try:
        os.makedirs(folder.path, exist_ok=True)
        handler.use_absl_log_file(_LOG_NAME, folder.path)
    except OSError as error:
        raise UsageError(f"--log_dir: cannot write to {folder}: {error}") from None
    log_to_stream(handler.python_handler.stream)
