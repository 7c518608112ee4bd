"""What the manager needs of a place that holds steps."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from ...runtime.job.agreement import Channel
from ...runtime.storage import Location
from ..arrays.tiling import Group
from ..format.checkpoint import Checkpoint
from ..restoring.step_reader import Request
from ..saving.draft import Draft


class Offer(NamedTuple):
    """A step that a tier may be able to restore."""

    step: int
    key: str
    """Whatever tells the tier which one it is."""


class Source(Protocol):
    """A tier, as a restore sees it. All processes make these calls together, on the caller's thread."""

    def offers(self, channel: Channel) -> list[Offer]:
        """Its steps as they are now, oldest first."""

    def open(self, channel: Channel, offer: Offer, request: Request) -> Callable[[], Checkpoint]:
        """What opens a step on this process. The checkpoint's `holders` says who can read which chunk."""


class Tier(Source, Protocol):
    """A tier, as a save sees it too."""

    event: Literal["save", "local_save"]
    location: Location
    writers: Group | None
    """Those who share the writing with this process; None for all."""

    def is_due(self, step: int) -> bool:
        """Whether its period asks for a save at this step."""

    def staging(self, step: int) -> Location:
        """Where this process writes a step."""

    def write(self, channel: Channel, draft: Draft) -> bool:
        """Returns whether the step now counts. All processes call this together, in the background."""

    def tidy(self, channel: Channel) -> None:
        """Follows each such write, and lets go of the steps that are no longer needed."""
