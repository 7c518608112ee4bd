"""The errors that we raise on purpose, and the exit status that each one stands for."""

import errno
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from .redaction import redact

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_PREEMPTED = 75


class CheckpointError(Exception):
    """The root of all our errors. Its message is complete without a traceback, and holds no secret."""

    exit_status = EXIT_FAILURE
    names_process = False
    """Whether the message says which process of the job it is about."""

    def __init__(self, *args: object) -> None:
        super().__init__(*redact(args))


class UsageError(CheckpointError):
    """The user must change something; a restart would fail in the same way."""

    exit_status = EXIT_USAGE


class MismatchError(UsageError):
    """A checkpoint is intact, but does not fit the template or the data."""


class DamageError(UsageError):
    """Stored bytes are missing or are not those that were written."""


class SupersededError(UsageError):
    """A newer launch has taken over the checkpoint folder."""


class StorageError(CheckpointError):
    """Storage refused or failed a request. This says nothing about the stored bytes."""


class WriteRefusedError(StorageError):
    """Storage is full, read-only or forbidden, so a write will fail until a person has seen to it."""


class StallError(CheckpointError):
    """A process made no progress within the deadline."""

    names_process = True

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.culprits: dict[str, str] = {}
        """The processes that are behind it, as far as that is known, each with what it did."""

    def blaming(self, processes: Iterable[int], how: Literal["died", "hung"]) -> Self:
        self.culprits = {str(process): how for process in processes}
        return self


class HangError(StallError):
    """A watchdog has run out, or a process has not come to a vote. All show where their threads are."""


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_lasting(error: OSError) -> bool:
    """Whether a failed write needs a person, rather than another try."""
    kinds = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
    numbers = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)
    return isinstance(error, kinds) or error.errno in numbers or is_full(error)


def explain(error: BaseException) -> CheckpointError:
    """Turns any exception into one of ours, keeping its text."""
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return CheckpointError("Interrupted.")
    if isinstance(error, OSError):
        explained: CheckpointError = StorageError(f"{'The disk is full: ' * is_full(error)}{error}")
    else:
        explained = CheckpointError(f"{type(error).__name__}: {error}")
    explained.__cause__ = error
    return explained


def to_record(error: BaseException) -> dict[str, Any]:
    """Describes an error as JSON, for another process."""
    error = explain(error)
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    culprits = {"culprits": error.culprits} if isinstance(error, StallError) else {}
    return {"kind": kind.__name__, "message": str(error), **culprits}


def from_record(record: dict[str, Any], prefix: str = "") -> CheckpointError:
    """The error that `to_record` described."""
    error = _KINDS.get(record["kind"], CheckpointError)(prefix + record["message"])
    if isinstance(error, StallError):
        error.culprits = record["culprits"]
    return error


_KINDS = {
    name: kind
    for name, kind in globals().items()
    if isinstance(kind, type) and issubclass(kind, CheckpointError)
}


def listing(lines: Sequence[str], most: int = 10) -> str:
    """Indents findings under a headline, and counts those that do not fit."""
    shown = [*lines[:most], f"(and {len(lines) - most} more)"] if len(lines) > most else lines
    return "".join(f"\n  {line}" for line in shown)
