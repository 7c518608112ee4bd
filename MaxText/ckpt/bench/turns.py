"""Who does what in a benchmark, and in which order. No devices, no I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from .results.report import FLOOR, ORBAX, ORBAX_UNCOMPRESSED, OURS, TORCH, Operation
from .settings import Settings


class Turn(NamedTuple):
    round: int
    contender: str
    operation: Operation
    is_last: bool
    """Of those that use one checkpoint."""


def modes_by_contender(settings: Settings, on_disk: bool) -> dict[str, list[str]]:
    direct = [mode for mode in settings.modes if mode == "direct"]
    has_replicas = settings.hosts > 1 and settings.slices > 1
    broadcast = [mode for mode in settings.modes if mode == "single_slice" and has_replicas]
    found = {OURS: list(settings.modes)}
    if settings.compare:
        found |= {ORBAX: direct + broadcast, ORBAX_UNCOMPRESSED: direct + broadcast}
        found |= {FLOOR: direct} if on_disk else {}
    return found | ({TORCH: direct} if settings.torch else {})


def turns(settings: Settings, on_disk: bool, rounds: range) -> Iterator[Turn]:
    contenders = list(modes_by_contender(settings, on_disk).items())
    for round_ in rounds:
        first = (round_ - rounds.start) % len(contenders)  # so that nobody always follows the same neighbour
        for name, modes in contenders[first:] + contenders[:first]:
            operations = [Operation("save"), *_restores(modes, bool(settings.other_mesh), on_disk)]
            yield from (Turn(round_, name, each, each is operations[-1]) for each in operations)


def _restores(modes: list[str], other_mesh: bool, on_disk: bool) -> Iterator[Operation]:
    """A warm restore follows its cold one. The other mesh may have no replicas, so it reads directly."""
    for mode, on_other_mesh in [(mode, False) for mode in modes] + [("direct", True)] * other_mesh:
        if on_disk:
            yield Operation("restore", mode, on_other_mesh, "cold")
            yield Operation("restore", mode, on_other_mesh, "warm")
        else:
            yield Operation("restore", mode, on_other_mesh)
