"""The manager that MaxText's loop gets: our stand-in for Orbax's, with MaxText's habits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from orbax.checkpoint import v1 as ocp

from ..checkpointing import Checkpoint, Options, Restored, Trouble, orbax
from ..runtime.errors import MismatchError
from .data_position import DataPosition
from .flags import Own
from .judging import Judge
from .stored_state import require_same_leaves

STATE = "items"
"""MaxText's name for the state."""


class NothingSavedError(Exception):
    """Leads out of MaxText's loader, which cannot be told so."""


class Checkpointer(orbax.Checkpointer):
    """MaxText asks for its newest step by number. It gets the newest good one of either tier.

    Attributes:
        position: set before the restore.
        resumed_step: the step that it really got.
        judge: of the steps since then.
    """

    position: DataPosition

    def __init__(self, config: Any, mesh: Any, flags: Options, logger: Any, allow_partial: bool) -> None:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        context.deletion.gcs_deletion_options.todelete_full_path = config.checkpoint_todelete_full_path
        super().__init__(config.checkpoint_dir, context=context, logger=logger, flags=flags)
        self.use_async = flags.async_checkpointing
        self.resumed_step: int | None = None
        self.judge: Judge | None = None
        self._restored: Restored | None = None
        self._allow_partial = allow_partial
        self._state_item = _stock_item_name(config, mesh)
        self._last_step = config.steps - 1 if flags.save_checkpoint_on_completion else None

    @property
    def latest(self) -> Any:
        """None until a step has proved good: MaxText refuses to start if it sees the run's last step."""
        return None if self.resumed_step is None else super().latest

    @property
    def lacks_last_step(self) -> bool:
        """Whether the run has ended, but only the local tier has its result."""
        return self.resumed_step is not None and self.resumed_step == self._last_step and not self._has_last

    @property
    def _has_last(self) -> bool:
        return any(each.step == self._last_step for each in self.checkpoints)

    def begin_judging(self, config: Any, own: Own, mesh: Any) -> Judge:
        self.judge = Judge(self._run.manager, self._restored, config, own, mesh)
        return self.judge

    def roll_back(self, trouble: Trouble) -> None:
        """MaxText must set its loop up again, and so restore."""
        assert self.judge
        self.judge.guard.roll_back(trouble)
        self.judge = self.resumed_step = self._restored = None

    def __exit__(self, *exception: Any) -> None:
        try:
            if self.judge:
                self.judge.guard.close()
        finally:
            super().__exit__(*exception)

    def should_save(self, step: Any) -> bool:
        """MaxText trusts the period to save a last step that it divides, even when saving continuously."""
        return super().should_save(step) or step == self._last_step

    def save_checkpointables_async(
        self, step: int, checkpointables: Mapping[str, Any], *, force: bool = False, **keywords: Any
    ) -> Any:
        items = {self._state_item if name == STATE else name: x for name, x in checkpointables.items()}
        force = force or step == self._last_step
        if self.judge:
            keywords["custom_metadata"] = self.judge.guard.metadata() | (
                keywords.get("custom_metadata") or {}
            )
        return super().save_checkpointables_async(
            step, items | self.position.to_save(), force=force, **keywords
        )

    def load_checkpointables(self, step: Any = None, abstract_checkpointables: Any = None) -> dict[str, Any]:
        """Ignores `step`.

        Raises:
            NothingSavedError: neither tier has a step.
        """
        name = STATE

        def wanted(source: Checkpoint) -> dict[str, Any]:
            nonlocal name
            if source.manifest and not source.has_orbax_layout:
                raise MismatchError(
                    f"{source.location} was saved by python -m MaxText.train, whose model is not MaxText's. "
                    "Use another run_name, with this step as its load_parameters_path."
                )
            if not self._allow_partial:
                require_same_leaves(source, abstract_checkpointables[STATE])
            name = source.state_item or STATE
            return {name: abstract_checkpointables[STATE], **self.position.to_load(source)}

        if not (restored := self._restore(None, wanted)):
            raise NothingSavedError
        self.resumed_step, self._restored = restored.step, dataclasses.replace(restored, state=None, items={})
        return {STATE: restored.items[name]}


def _stock_item_name(config: Any, mesh: Any) -> str:
    """Where stock MaxText, given the same flags, looks for the state. Its emergency manager has two names."""
    if not config.enable_emergency_checkpoint:
        return STATE
    return "default" if mesh.shape.get("data", mesh.devices.shape[0]) > 1 else "state"
