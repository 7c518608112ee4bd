"""The private attributes of Orbax's managers that can be answered truly, for subclasses and wrappers.

Those of Orbax's private helpers that need no others work too.
"""

import types
from collections.abc import Callable
from typing import Any

from . import internals, v0, v1


def of(stand_in: v0.CheckpointManager | v1.Checkpointer) -> dict[str, Callable[[], Any]]:
    run, options = stand_in._run, stand_in._run.options
    known = {
        "_preservation_policy": lambda: options.preservation_policy,
        "_save_decision_policy": lambda: options.save_decision_policy,
        "_step_name_format": lambda: options.step_name_format,
    }
    if isinstance(stand_in, v1.Checkpointer):
        return known | {"_context": lambda: stand_in._context, "_manager": lambda: _manager_of(stand_in)}
    return known | {
        "_checkpoints": lambda: internals.CheckpointInfos(list(run.infos)),
        "_default_item": lambda: internals.OptionalRef(stand_in._is_single),
        "_directory": lambda: stand_in.directory,
        "_metadata_dir": lambda: stand_in.directory / "metadata",
        "_multiprocessing_options": lambda: options.multiprocessing_options,
        "_options": lambda: options,
    }


def _manager_of(checkpointer: v1.Checkpointer) -> types.SimpleNamespace:
    """What v1 has no public name for, and what waits for it."""
    return types.SimpleNamespace(
        _options=checkpointer._run.options,
        reached_preemption=checkpointer.reached_preemption,
        is_saving_in_progress=checkpointer.is_saving_in_progress,
        wait_until_finished=checkpointer.wait,
    )
