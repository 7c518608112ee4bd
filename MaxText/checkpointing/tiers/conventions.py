"""What a front end decides about a run's folder, beyond the flags."""

import dataclasses
from typing import Literal

from ...runtime.storage import Location
from ..directory.listing import StepNames
from .retention import Keep


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """The defaults are ours. The stand-ins for Orbax's classes choose Orbax's."""

    names: StepNames = dataclasses.field(default_factory=StepNames)
    keep: Keep | None = None
    """Replaces the flags that say what to keep."""
    layout: Literal["native", "orbax"] = "native"
    """With "orbax", `metadata` is Orbax's `custom_metadata` too."""
    sets_others_aside: bool = False
    """Whether other writers' steps that `keep` does not name are set aside. They are never deleted."""
    trash: Location | None = None
    """A folder on the same storage, into which steps are moved instead of being deleted."""
    any_order: bool = False
    """Whether a step may be saved below the newest."""
