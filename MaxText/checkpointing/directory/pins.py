"""A pin is a file in a step that keeps retention and `prune` away from it. It goes wherever the step does."""

import time
from collections.abc import Collection, Mapping

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import UsageError
from ...runtime.storage import Location
from . import listing
from .launches import lease
from .listing import State, StepFolder

FILE = "_PINNED"
_SETTLE_SECONDS = 2.0
_MOST_HELD = 4
_HELD = b"The job keeps this step, since trouble followed it. `maxtext-ckpt pin RUN STEP --undo` ends that.\n"


def is_pinned(step: Location) -> bool:
    return (step / FILE).is_file()


def pin(folder: StepFolder) -> None:
    """Pins a committed step. It needs no lease, so a job may be running.

    Raises:
        UsageError: the job's retention had already chosen the step, and has deleted it.
    """
    step = folder.location
    (step / FILE).write_bytes(b"Retention keeps this step. `maxtext-ckpt pin RUN STEP --undo` ends that.\n")
    if (launch := lease.newest_launch(step.parent)) and launch.is_alive:
        time.sleep(_SETTLE_SECONDS)  # the job looks for a pin just before it retires a step
    if listing.examine(step, folder.step).state is not State.COMMITTED:
        unpin(step)
        if step.exists() and not step.files():  # the pin has made the folder anew
            step.remove()
        raise UsageError(f"The running job deleted step {folder.step} before it could be pinned.")


def hold(run: Mapping[int, Location], steps: Collection[int]) -> None:
    """A job's own pins, of which only the newest few stay. A person's pin is left as it is."""
    for step in steps:
        if not is_pinned(run[step]):
            (run[step] / FILE).write_bytes(_HELD)
    ours = for_each(run.values(), lambda step: is_pinned(step) and (step / FILE).read_bytes() == _HELD)
    held = sorted(step for step, is_ours in zip(run, ours, strict=True) if is_ours)
    for step in set(held[:-_MOST_HELD]) - set(steps):
        unpin(run[step])


def unpin(step: Location) -> None:
    (step / FILE).remove_file()
