"""What a front end decides about a run's folder, beyond the flags."""

import dataclasses

from ...runtime.storage import Location
from ..directory.listing import StepNames
from .retention import Keep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """The defaults are ours. The stand-ins for Orbax's classes choose Orbax's."""

    names: StepNames = dataclasses.field(default_factory=StepNames)
    keep: Keep | None = None
    """Replaces the flags that say what to keep."""
    trash: Location | None = None
    """A folder on the same storage, into which steps are moved instead of being deleted."""
    like_orbax: bool = False
    """A step may be saved below the newest, retention covers stock Orbax's steps, `metadata` is Orbax's
    `custom_metadata` too, and a manager that was closed opens again when it is used."""
    may_only_read: bool = False
    """Whether the manager is a reader until the program first asks about saving, or deletes."""
    folder_mode: int | None = None
    """The permissions of a step's folders, as for `os.mkdir`."""
