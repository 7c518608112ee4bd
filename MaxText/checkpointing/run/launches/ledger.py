"""Where a launch's time went. Process 0 keeps this in memory, and the lease stores it with each renewal."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from ....runtime.errors import StallError
from ....runtime.job import launcher
from ....runtime.redaction import redact

_MOST_ALARMS = 20
_MOST_CAUSE_CHARACTERS = 1000

_last_end = 0.0


def _beginning() -> float:
    """A process may make one launch after another."""
    return max(launcher.started, _last_end)


@dataclasses.dataclass
class Ledger:
    """Times are seconds since the epoch, by process 0's clock."""

    began: float = dataclasses.field(default_factory=_beginning)
    resumed_from: int | None = None
    restore_seconds: float = 0.0
    first_step: int | None = None
    first_step_at: float | None = None
    last_step: int | None = None
    last_step_at: float | None = None
    """The end of the last step, or of the pause after it."""
    pause_seconds: float = 0.0
    """All the time that the loop has spent in saves of both tiers, and waiting for them."""
    saves: int = 0
    save_pause_seconds: float = 0.0
    save_seconds: float = 0.0
    """These three are sums over the saves to the run's folder."""
    hosts: list[str] = dataclasses.field(default_factory=list)
    """By process."""
    last_at_saves: dict[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    """By process: how often it was the last to write, and the sums of its seconds and the others' median."""
    culprits: dict[str, str] = dataclasses.field(default_factory=dict)
    """The processes that ended the launch, each with "died" or "hung"."""
    damaged: int = 0
    """How many steps it has set aside as damaged."""
    ended_at: float | None = None
    cause: str | None = None
    alarms: list[str] = dataclasses.field(default_factory=list)
    earlier: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The ledgers that this launch has closed, one for each rollback."""

    @classmethod
    def decode(cls, content: Mapping[str, Any]) -> Self:
        return cls(**{x.name: content[x.name] for x in dataclasses.fields(cls) if x.name in content})

    @property
    def has_seen_one_step(self) -> bool:
        return self.first_step is not None and self.first_step == self.last_step

    def joined(self, hosts: list[str]) -> None:
        self.hosts = hosts

    def reach(self, step: int) -> None:
        """The loop has trained `step`."""
        if step == self.last_step or (self.first_step is None and step == self.resumed_from):
            return
        now = time.time()
        if self.first_step is None:
            self.first_step_at, self.first_step = now, step
        self.last_step_at, self.last_step = now, step

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        started = time.time()
        yield
        if self.first_step is not None:
            self.last_step_at = time.time()
            self.pause_seconds += self.last_step_at - started

    def restored(self, step: int, seconds: float) -> None:
        """A restore in the middle of a launch counts as training, as do the steps that it brings back."""
        if self.first_step is None:
            self.resumed_from, self.restore_seconds = step, self.restore_seconds + seconds

    def saved(self, pause_seconds: float, seconds: float) -> None:
        self.saves += 1
        self.save_pause_seconds += pause_seconds
        self.save_seconds += seconds

    def written(self, seconds: Sequence[float]) -> None:
        """Takes how long each process needed for its share of a save."""
        if len(seconds) > 1:
            *others, most = sorted(seconds)
            times, own, usual = self.last_at_saves.get(last := str(seconds.index(most)), (0, 0.0, 0.0))
            sums = (times + 1, own + most, usual + statistics.median(others))
            self.last_at_saves = self.last_at_saves | {last: sums}  # anew, since the lease may be reading it

    def blame(self, error: BaseException | None) -> None:
        """The first culprits stay: the others have failed because of them."""
        if isinstance(error, StallError):
            self.culprits = self.culprits or error.culprits

    def alarm(self, text: str) -> None:
        self.alarms = [*self.alarms, redact(text)][:_MOST_ALARMS]

    def end(self, cause: str) -> None:
        """The first cause stays."""
        global _last_end
        self.cause = self.cause or redact(cause)[:_MOST_CAUSE_CHARACTERS]
        self.ended_at = _last_end = time.time()

    def begin_anew(self, cause: str) -> None:
        self.end(cause)
        earlier = [*self.earlier, vars(self) | {"earlier": []}]
        vars(self).update(vars(Ledger(hosts=self.hosts, earlier=earlier)))
