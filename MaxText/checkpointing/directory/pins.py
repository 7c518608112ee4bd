"""A pin is a file in a step that keeps retention and `prune` away from it. It goes wherever the step does."""

from collections.abc import Collection, Mapping

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.storage import Location

FILE = "_PINNED"
TEXT = b"Retention keeps this step. `maxtext-ckpt pin RUN STEP --undo` ends that.\n"
_MOST_HELD = 4
_HELD = b"The job keeps this step, since trouble followed it. `maxtext-ckpt pin RUN STEP --undo` ends that.\n"


def is_pinned(step: Location) -> bool:
    return (step / FILE).is_file()


def pin(step: Location) -> None:
    (step / FILE).write_bytes(TEXT)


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
