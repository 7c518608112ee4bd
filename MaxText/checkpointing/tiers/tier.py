"""What the manager needs of a place that holds steps."""

from typing import Literal, NamedTuple, Protocol

from ...runtime.job.agreement import Channel
from ...runtime.storage import Location
from ..arrays.tiling import Group
from ..saving.draft import Draft


class Offer(NamedTuple):
    """A step that may be restored."""

    step: int
    key: str = ""
    """The branch of a local step. A step in the shared folder has none."""


class Run(Protocol):
    """What the local tier needs of the run whose steps it holds."""

    location: Location
    run_id: str
    branch: str

    def holds(self, local: Offer) -> bool:
        """Whether that step is on the run's line."""

    def check_lease(self) -> None: ...

    def store_history(self) -> None: ...


class Tier(Protocol):
    """A tier, as a save sees it."""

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
