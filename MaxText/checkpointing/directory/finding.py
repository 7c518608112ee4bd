"""From a path that a user gives to the checkpoint that it means, opened."""

import contextlib
from collections.abc import Iterator

from ...runtime.errors import DamageError, StorageError, UsageError
from ...runtime.storage import Location, PathLike, locate
from ..arrays.tree import STATE
from ..format import manifest, safetensors
from ..format import orbax_metadata as orbax
from ..format.checkpoint import Checkpoint
from ..format.native import NativeCheckpoint
from ..format.stock.checkpoint import StockCheckpoint
from ..format.stock.extended import with_added_items
from . import listing


class ManifestError(DamageError):
    """A step is ours, but its manifest is lost or damaged. Its trees may still be readable."""


def find(path: PathLike) -> Location:
    """A step, a tree that is not a step's `items`, or safetensors. A run means its newest step."""
    location = locate(path)
    if location.name == STATE and _is_step(location.parent.children()):
        location = location.parent
    names = location.children()
    if listing.is_unfinished(location, names):
        raise UsageError(f"{location} was never finished.{_nearby(location)}")
    in_no_step = STATE in names and not {manifest.FILE, orbax.STEP_METADATA, orbax.MARKER} & set(names)
    if in_no_step and was_ours(location / STATE, (location / STATE).children()):  # copied out under its name
        return location / STATE
    if _is_step(names) or {orbax.TREE_METADATA, manifest.TREE_FILE} & set(names):
        return location
    for run in (location, location / "checkpoints"):
        if found := listing.committed(listing.scan(run)):
            return found[max(found)].location
    is_old_step = listing.examine(location, 0).state is listing.State.COMMITTED
    if is_old_step or _has_safetensors(location, names):
        return location
    raise UsageError(f"There is no checkpoint at {location}.{_nearby(location)}")


def find_item(path: PathLike) -> tuple[Location, str | None]:
    """As `find`, but for an item that is not a tree: its step, and its name."""
    location = locate(path)
    step, names = location.parent, location.children()
    if names and not {orbax.TREE_METADATA, manifest.FILE} & set(names):
        beside = set(step.children())
        if {manifest.FILE, orbax.STEP_METADATA} & beside and location.name != STATE:
            with naming_damage(step):
                item = open_folder(step).items.get(location.name)
            if item and not item.has_leaves:
                return step, location.name
    return find(location), None


def _is_step(names: list[str]) -> bool:
    return bool({manifest.FILE, orbax.STEP_METADATA, STATE} & set(names))


def _has_safetensors(location: Location, names: list[str]) -> bool:
    if names:
        return any(map(safetensors.is_named_so, names))
    return safetensors.is_named_so(location.name) and location.is_file()


def _nearby(location: Location) -> str:
    for run in (location.parent, location.parent.parent):
        with contextlib.suppress(OSError):
            if found := listing.committed(listing.scan(run)):
                return f" {run} has {listing.name_steps(found)}."
    return " No steps were found nearby either."


def open_folder(location: Location) -> Checkpoint:
    """Opens a step or a tree, with the reader for whoever wrote it."""
    names = location.entries()
    if manifest.FILE in names or manifest.TREE_FILE in names:
        try:
            ours = NativeCheckpoint(location, alone=manifest.FILE not in names)
        except DamageError as error:
            raise ManifestError(str(error)) from error
        return with_added_items(ours, names) if manifest.FILE in names else ours
    if orbax.TREE_METADATA not in names and was_ours(location, names):
        raise ManifestError(f"{manifest.FILE} is missing")
    if _has_safetensors(location, names) and listing.examine(location, 0).state is listing.State.OTHER:
        return safetensors.SafetensorsCheckpoint(location)
    return StockCheckpoint(location, listing.number_in(location.name))


def was_ours(step: Location, names: list[str]) -> bool:
    """For a step with no manifest."""
    signs = {orbax.MARKER: orbax.MARKER_TEXT, orbax.STEP_METADATA: orbax.OUR_TAG.encode()}
    return any(name in names and sign in (step / name).read_bytes() for name, sign in signs.items())


@contextlib.contextmanager
def naming_damage(location: Location) -> Iterator[None]:
    """Adds to a `DamageError` which checkpoint it is about."""
    try:
        yield
    except DamageError as error:
        if not location.exists() or listing.is_unfinished(location, location.entries()):
            raise StorageError(f"{location} was deleted while it was being read.") from error
        raise DamageError(f"{location} is damaged: {error}") from error
