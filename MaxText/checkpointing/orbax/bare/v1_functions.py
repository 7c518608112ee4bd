"""The stand-ins for v1's functions that save and load one checkpoint by its path."""

import dataclasses
from typing import Any

from ....runtime.errors import UsageError
from ....runtime.storage import PathLike
from ...format.checkpoint import Checkpoint
from ...options import Options
from ...restoring.loading import read
from ...restoring.matching import Surgery
from ...restoring.step_reader import Request
from .. import internals, supervision
from ..errors import as_orbax_raises, refuse_other_processes
from ..items import v1_items
from ..v1 import Response
from .paths import PathSaver

_AUTO = "AUTO"


def load(
    path: PathLike,
    abstract_state: Any = None,
    *,
    checkpointable_name: str | None = _AUTO,
    flags: Options | None = None,
) -> Any:
    """Reads one tree, under the active `ocp.v1.Context`. All processes must call it.

        params = load("runs/demo/400", abstract_params, checkpointable_name="params")

    Args:
        path: a step, the folder of a tree, or safetensors.
        abstract_state: the structure, types and shardings to return; None for the stored ones.
        checkpointable_name: which of the step's trees. By default its state, or its only tree.
        flags: ours, for the restore mode, the memory cap and the time-out.

    Returns:
        The tree.

    Raises:
        UsageError: there is no such checkpoint.
        MismatchError: it does not fit.
        DamageError: it is damaged.
    """

    def wanted(source: Checkpoint) -> dict[str, Any]:
        name = source.state_item if checkpointable_name in (_AUTO, None) else checkpointable_name
        if name is None:
            raise UsageError(f"{source.location} holds no tree; it has {', '.join(source.items)}.")
        return {name: abstract_state}

    (state,) = load_checkpointables(path, wanted, flags=flags).values()
    return state


def load_checkpointables(
    path: PathLike, abstract_checkpointables: Any = None, *, flags: Options | None = None
) -> dict[str, Any]:
    """As `load`, for several of a step's checkpointables.

        loaded = load_checkpointables("runs/demo/400", {"state": abstract_state, "notes": None})

    Args:
        path: a step.
        abstract_checkpointables: what to read, by name; None for all; or a function that makes such a dict
            from the `Checkpoint`.
        flags: as for `load`.

    Returns:
        The checkpointables, by name.

    Raises:
        KeyError: the step lacks one of them.
        UsageError, MismatchError, DamageError: as for `load`.
    """
    v1_items.check(context := internals.get_context(), reads_safetensors=True)
    refuse_other_processes(context.multiprocessing.v0())
    flags = v1_items.reading_as(context, flags or _flags(context))
    request = Request(
        items=lambda source: v1_items.to_load(abstract_checkpointables, source, context),
        surgery=Surgery(cast=True),
        wants_state=False,
    )
    with as_orbax_raises():
        items = read(path, lambda item: request, flags).items
    supervision.present.running()
    return items


def save_checkpointables_async(
    path: PathLike, checkpointables: Any, *, overwrite: bool = False, custom_metadata: Any = None
) -> Response:
    """As `ocp.v1.save_checkpointables_async`."""
    return _save(path, checkpointables, overwrite, custom_metadata, in_background=True)


def save_checkpointables(
    path: PathLike, checkpointables: Any, *, overwrite: bool = False, custom_metadata: Any = None
) -> None:
    """As `ocp.v1.save_checkpointables`."""
    _save(path, checkpointables, overwrite, custom_metadata, in_background=False)


def save_async(
    path: PathLike, state: Any, *, checkpointable_name: str = "state", **keywords: Any
) -> Response:
    """As `ocp.v1.save_async`."""
    internals.validate_state(state)
    return save_checkpointables_async(path, {checkpointable_name: state}, **keywords)


def save(path: PathLike, state: Any, *, checkpointable_name: str = "state", **keywords: Any) -> None:
    """As `ocp.v1.save`."""
    internals.validate_state(state)
    save_checkpointables(path, {checkpointable_name: state}, **keywords)


def _save(
    path: PathLike, checkpointables: Any, overwrite: bool, metadata: Any, in_background: bool
) -> Response:
    internals.validate_save_checkpointables(checkpointables)
    v1_items.check(context := internals.get_context())
    refuse_other_processes(context.multiprocessing.v0())
    items = v1_items.to_save(checkpointables, None, context)
    flags = dataclasses.replace(_flags(context), async_checkpointing=in_background)
    saver = PathSaver(
        flags, context.file.path_permission_mode, context.asynchronous.post_finalization_callback
    )
    return Response(saver.save(path, items, metadata, replaces=overwrite), None, saver.wait)


def _flags(context: Any) -> Options:
    return supervision.present.applied_to(
        supervision.present.default_flags(context.asynchronous.v0().timeout_secs)
    )
