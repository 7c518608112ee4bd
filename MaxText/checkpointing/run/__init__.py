"""A run as a whole: its `History`, the `Launch` that alone changes it, and what a reader may ask of that.

It may import `tiers` and all below it.
"""

from . import requests, retention, rewinding, view
from .conventions import Conventions
from .history import History, Step
from .launch import Launch
from .launches import goodput, lease, skips, status, steering, unjoined
from .launches.lease import Record
from .launches.ledger import Ledger
from .launches.mailbox import Kind, Mailbox, Note
from .launches.skips import Skips
from .pruning import Pruning
from .rewinding import rewind, undo_rewind
from .shared import SharedRun
from .view import View

__all__ = [
    "Conventions",
    "History",
    "Kind",
    "Launch",
    "Ledger",
    "Mailbox",
    "Note",
    "Pruning",
    "Record",
    "SharedRun",
    "Skips",
    "Step",
    "View",
    "goodput",
    "lease",
    "requests",
    "retention",
    "rewind",
    "rewinding",
    "skips",
    "status",
    "steering",
    "undo_rewind",
    "unjoined",
    "view",
]
