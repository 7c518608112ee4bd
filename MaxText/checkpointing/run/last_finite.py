"""Keeping the last finite step from retention, by what the steps in a run's folder say of their values."""

import functools
from collections.abc import Collection, Mapping

from ...runtime.errors import UsageError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..arrays import finite
from ..arrays.finite import Flaws
from ..arrays.tiling import indices
from ..directory.finding import open_folder


def step_to_keep(steps: Mapping[int, Location], going: Collection[int]) -> int | None:
    """While the newest step that stays is finite, this reads that step's manifest and no more."""
    staying = sorted(steps.keys() - set(going))
    if not (going and staying and (flaws := _flaws_of(steps[staying[-1]], {}))):
        return None
    found = finite.last_finite(going, staying, lambda step: _flaws_of(steps[step], flaws))
    if found is not None:
        _warn_once(steps[found])
    return found


def _flaws_of(step: Location, newest: Flaws) -> Flaws:
    """A step that lacks a leaf is no better there than the newest. One that does not say is read."""
    try:
        stored = open_folder(step)
        leaves = {
            leaf.label: leaf
            for tree in map(stored.tree, stored.trees)
            for leaf in tree.values()
            if leaf.has_chunks
        }
        if (noted := stored.manifest.not_finite if stored.manifest else None) is None:
            suspects = [leaves[label] for label in newest if label in leaves]
            chunks = ((x, stored.read_chunk(x, at)) for x in suspects for at in indices(x.chunk_grid))
            noted = finite.worst((x.label, flaw) for x, chunk in chunks if (flaw := finite.flaw_in(chunk)))
    except UsageError:
        return newest
    return {label: flaw for label, flaw in newest.items() if label not in leaves} | noted


@functools.cache
def _warn_once(step: Location) -> None:
    logger.warning("%s is kept, since the steps after it hold NaN or an infinity.", step)
