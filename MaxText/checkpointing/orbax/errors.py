"""Our errors, as the types that programs written for Orbax catch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from ...runtime import errors


class UsageError(errors.UsageError, ValueError):
    pass


class MismatchError(errors.MismatchError, ValueError):
    pass


class UnservedError(UsageError):
    """Orbax can do this, and we cannot. Once we are installed, it is left to Orbax."""


_BOTH: dict[type, type[Exception]] = {errors.UsageError: UsageError, errors.MismatchError: MismatchError}


def refuse(**given: object) -> None:
    """Takes, by its name, whether each option that we cannot honour was given."""
    if names := [name for name, is_given in given.items() if is_given]:
        raise UnservedError(
            f"Orbax's {', '.join(names)} cannot be honoured here; docs/from_orbax.md lists what differs."
        )


def refuse_other_processes(options: Any) -> None:
    """Takes Orbax's `MultiprocessingOptions`."""
    everyone = options.active_processes is None or options.active_processes == set(range(jax.process_count()))
    refuse(primary_host=options.primary_host != 0, active_processes=not everyone)


@contextlib.contextmanager
def as_orbax_raises() -> Iterator[None]:
    """An error of the user's own handler comes back as itself, on the process where it was raised."""
    try:
        yield
    except errors.CheckpointError as error:
        if kind := _BOTH.get(type(error)):
            raise kind(str(error)) from error.__cause__
        if type(error) is errors.CheckpointError and isinstance(error.__cause__, Exception):
            raise error.__cause__ from None
        raise
