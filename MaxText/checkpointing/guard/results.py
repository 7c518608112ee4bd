"""The stored results of a run's last steps, and which launch computed each. No I/O.

The file has a JSON list a line, which ends with its checksum:

    [step, digest, loss, data, arithmetic, rounding, metrics, launch]     format 2 lacks the last two
    ["disputed", step, ...]                                               the same, for a result that differed
    ["launch", id, hosts]
"""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

_MOST_HOSTS_NAMED = 64


class Result(NamedTuple):
    step: int
    digest: str
    loss: float
    data: int
    """This and the next two are hashes: of what decides the batch, the loss, and the loss's last bits."""
    arithmetic: int
    rounding: int
    metrics: int | None = None
    """A hash of the step's other metrics."""
    launch: str = ""


@dataclasses.dataclass
class Results:
    steps: list[Result] = dataclasses.field(default_factory=list)
    """Steps in a row."""
    disputed: list[Result] = dataclasses.field(default_factory=list)
    hosts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """By launch."""

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """A step that comes again replaces all from it on, and a damaged line is left out."""
        found = cls()
        for text in content.splitlines():
            with contextlib.suppress(ValueError, TypeError, IndexError):
                *fields, checksum = json.loads(text)
                if checksum != hash_of(*fields):
                    continue
                if fields[0] == "launch":
                    found.hosts[fields[1]] = fields[2]
                elif fields[0] == "disputed":
                    found.disputed.append(Result(*fields[1:]))
                else:
                    found._add(Result(*fields))
        return found

    def _add(self, result: Result) -> None:
        while self.steps and self.steps[-1].step >= result.step:
            self.steps.pop()
        if self.steps and self.steps[-1].step + 1 < result.step:
            self.steps.clear()
        self.steps.append(result)

    def encode(self) -> bytes:
        return b"".join(
            [
                *(line("launch", launch, hosts) for launch, hosts in self.hosts.items()),
                *(line(*result) for result in self.steps),
                *(line("disputed", *result) for result in self.disputed),
            ]
        )


def name_launch(launch: str, hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - _MOST_HOSTS_NAMED} more" * (len(hosts) > _MOST_HOSTS_NAMED)
    return f"launch {launch} (on {', '.join(hosts[:_MOST_HOSTS_NAMED])}{more})"


def line(*fields: Any) -> bytes:
    return json.dumps([*fields, hash_of(*fields)]).encode() + b"\n"


def hash_of(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())
