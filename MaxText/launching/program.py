"""What the words after `--` stand for: a Python file, a module, or the config of our trainer."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..pyconfig import values
from ..runtime.errors import UsageError

PACKAGE = __name__.rsplit(".", 2)[0]
TRAINER = f"{PACKAGE}.train"
STEP_TIMEOUT = "step_timeout_seconds"
_PYTHON = re.compile(r"python[0-9.]*")
_OPTIONS_WITH_A_VALUE = ("-W", "-X")


@dataclasses.dataclass(frozen=True)
class Program:
    python: Sequence[str]
    """The interpreter, and its options."""
    target: Sequence[str]
    """A file, or `-m` and a module."""
    arguments: Sequence[str]
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_our_trainer(self) -> bool:
        return list(self.target) == ["-m", TRAINER]

    @property
    def command(self) -> list[str]:
        standby = ["-m", f"{PACKAGE}.standby", json.dumps(self.flags)]
        return [*self.python, *standby, *self.target, *self.arguments]


def parse(words: Sequence[str], settings: Sequence[str]) -> Program:
    """`settings` are the FLAG=VALUE of `--set`."""
    python, rest = [sys.executable], list(words)
    if names_python := bool(rest and _PYTHON.fullmatch(os.path.basename(rest[0]))):
        first = rest.pop(0)
        python = [first] if os.sep in first else python  # A bare name may be one that lacks this package.
        while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c", "-"):
            python += [rest.pop(0) for _ in range(2 if rest[0] in _OPTIONS_WITH_A_VALUE and rest[1:] else 1)]
    if rest[:1] == ["-m"] and rest[1:]:
        program = Program(python, rest[:2], rest[2:])
    elif names_python or (rest and (rest[0] == "-m" or (rest[0].endswith(".py") and "=" not in rest[0]))):
        if not (rest and os.path.exists(rest[0])):
            raise UsageError(
                f"There is no program {' '.join(rest[:1])}. Name a Python file, or -m and a module."
            )
        program = Program(python, rest[:1], rest[1:])
    else:
        program = Program(python, ["-m", TRAINER], rest)
    if program.is_our_trainer:
        return dataclasses.replace(program, arguments=[*program.arguments, *settings])
    return dataclasses.replace(program, flags=_flags(settings)) if settings else program


def _flags(settings: Sequence[str]) -> dict[str, Any]:
    from ..checkpointing import Options  # It imports JAX, which takes a second but no device.

    kinds = {field.name: field.type for field in dataclasses.fields(Options) if field.name != "read_only"}
    kinds[STEP_TIMEOUT] = float
    flags = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name not in kinds:
            raise UsageError(f"--set takes FLAG=VALUE, not {setting}. The flags are: {', '.join(kinds)}.")
        try:
            flags[name] = values.parse(text, kinds[name])
        except ValueError as error:
            raise UsageError(f"--set {setting}: {error}") from None
    if flags.get(STEP_TIMEOUT, 0) < 0:
        raise UsageError(f"{STEP_TIMEOUT} must be 0 or more.")
    Options(**{name: value for name, value in flags.items() if name != STEP_TIMEOUT})
    return flags
