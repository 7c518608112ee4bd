"""The batches that a run never trains on. They are part of its history, and are kept beside its launches.

Batches are numbered as an undisturbed run would meet them, so step N trains on batch N until something is
skipped. A range therefore means the same data after a fallback or another rewind, and a step's data
position has gone past exactly the ranges below that step's batch.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Self

from ....runtime.errors import DamageError
from ....runtime.storage import Location
from . import lease

_FILE = "skips.json"


@dataclasses.dataclass(frozen=True)
class Skips:
    ranges: tuple[tuple[int, int], ...] = ()
    """The first batch of each, and the one after its last. They are in order, and do not touch."""

    @classmethod
    def of(cls, ranges: Iterable[Iterable[int]]) -> Self:
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(map(tuple, ranges)):
            if joined and start <= joined[-1][1]:
                joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
            elif start < stop:
                joined.append((start, stop))
        return cls(tuple(joined))

    def batch_of(self, step: int) -> int:
        batch = step
        for start, stop in self.ranges:
            batch += stop - start if start <= batch else 0
        return batch

    def after(self, step: int) -> int:
        """How many batches are skipped between this step and the next."""
        return self.batch_of(step + 1) - self.batch_of(step) - 1 if self.ranges else 0

    def adding(self, step: int, count: int) -> Self:
        """Also without the batches that the `count` steps after `step` would now train on."""
        return self.of([*self.ranges, (self.batch_of(step) + 1, self.batch_of(step + count) + 1)])


def read(run: Location) -> Skips:
    file = run / lease.FOLDER / _FILE
    try:
        content = json.loads(file.read_bytes())
        if content["crc32"] != _checksum(content["ranges"]):
            raise ValueError("its checksum differs")
    except (FileNotFoundError, NotADirectoryError):
        return Skips()
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(
            f"{file} is damaged ({error}). Bring it back, or remove it if the run's newest step lies beyond "
            "all the batches that it skips."
        ) from None
    return Skips.of(content["ranges"])


def write(run: Location, skips: Skips) -> None:
    content = {"ranges": skips.ranges, "crc32": _checksum(skips.ranges)}
    (run / lease.FOLDER / _FILE).write_bytes(json.dumps(content).encode())


def _checksum(ranges: object) -> int:
    return zlib.crc32(json.dumps(ranges).encode())
