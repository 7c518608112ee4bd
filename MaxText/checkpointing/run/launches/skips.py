"""The batches that a run never trains on. They are part of its history, and are kept beside its launches.

Batches are numbered as an undisturbed run would meet them, so step N trains on batch N until something is
skipped. A range therefore means the same data after a fallback or another rewind, and a step's data
position has gone past exactly the ranges below that step's batch.
"""

import dataclasses
from collections.abc import Iterable
from typing import Self

from ....runtime.errors import DamageError
from ....runtime.storage import Location
from . import lease, sealed

FILE = "skips.json"
IN_STEP = "_SKIPS.json"
"""Each step has a copy, so that they go wherever it does."""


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

    def encode(self) -> bytes:
        return sealed.encode("ranges", self.ranges)

    def for_step(self) -> dict[str, bytes]:
        return {IN_STEP: self.encode()} if self.ranges else {}


def read(records: lease.Records, step: Location | None) -> Skips:
    """The run's or, if it has none, those of a step that was copied without its run."""
    file = records.folder / FILE if FILE in records.names else step and step / IN_STEP
    try:
        return Skips.of(sealed.read(file, "ranges") if file else ())
    except (FileNotFoundError, NotADirectoryError):
        return Skips()
    except DamageError as error:
        raise DamageError(
            f"{error} Bring it back, or remove it if the run's newest step lies beyond all the batches that "
            "it skips."
        ) from None
