"""Finding the newest step that can be restored, in either tier."""

from ...runtime.agreement import Channel
from ...runtime.errors import DamageError, StorageError, UsageError, listing
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import listing as steps
from ..format.native import Checkpoint
from ..options import Options
from ..restoring.loading import open_folder
from ..restoring.step_reader import Request, Restored, restore
from ..tiers.local import LocalStep
from .background import Saver


class Recovery:
    """One restore by a manager. Without a `saver`, nothing is changed and the local tier is not consulted."""

    def __init__(
        self, channel: Channel, run: Location, saver: Saver | None, options: Options, request: Request
    ) -> None:
        self._channel, self._run, self._saver = channel, run, saver
        self._options, self._request = options, request

    def exactly(self, step: int) -> Restored:
        if step not in (found := self._durable_steps()):
            raise UsageError(f"There is no step {step} in {self._run}; it has {steps.name_steps(found)}.")
        try:
            return self._accept(self._restore_durable(step))
        except DamageError as error:
            raise DamageError(f"Step {step} in {self._run} is damaged: {error}") from error

    def newest(self) -> Restored | None:
        """Sets damaged steps aside only once an older one has proved good, so no restart finds none."""
        durable = self._durable_steps()
        newest_durable = max(durable, default=-1)
        local = []
        if self._saver and self._saver.local:
            with self._saver.tolerating_local_stall():
                local = self._saver.local.survey(self._channel, self._saver.run.inherited_lineage)
        damaged: dict[int, DamageError] = {}
        while durable or local:
            local_step = local.pop() if local and local[-1].step >= max(durable, default=-1) else None
            if local_step:
                restored = self._try_local(local_step, newest_durable)
            else:
                restored = self._try_durable(durable.pop(), damaged)
            if restored:
                self._set_aside(damaged, restored.step)
                return self._accept(restored, local_step)
            if damaged and not self._saver:  # the writer's retention may have moved on meanwhile
                durable = [step for step in self._durable_steps() if step not in damaged]
        if damaged:
            reasons = listing([f"step {step}: {error}" for step, error in damaged.items()])
            raise DamageError(
                f"Every step in {self._run} is damaged:{reasons}\nNothing was changed. To start afresh, "
                "move them away or use another folder."
            )
        return None

    def _durable_steps(self) -> list[int]:
        if self._saver:
            return list(self._saver.run.steps)
        return self._channel.lead(f"listing {self._run}", lambda _: steps.committed_steps(self._run))

    def _restore_durable(self, step: int) -> Restored:
        def open_step() -> Checkpoint:
            source = open_folder(self._run / str(step))
            if source.step != step:
                raise DamageError(f"its manifest is that of step {source.step}")
            return source

        return restore(self._channel, open_step, self._request, self._options, f"step {step}")

    def _try_durable(self, step: int, damaged: dict[int, DamageError]) -> Restored | None:
        try:
            return self._restore_durable(step)
        except DamageError as error:
            message = f"Step {step} in {self._run} is damaged: {error}"
            if not self._options.checkpoint_fallback:
                raise DamageError(
                    f"{message}\nWith checkpoint_fallback=true, an older step would be tried."
                ) from error
            self._warn(message)
            damaged[step] = error
            return None

    def _try_local(self, wanted: LocalStep, newest_durable: int) -> Restored | None:
        assert self._saver
        name, open_step = f"local step {wanted.step}", None
        try:
            with self._saver.tolerating_local_stall():
                if self._saver.local:
                    open_step = self._saver.local.gather(self._channel, wanted, newest_durable)
            if open_step:
                return restore(self._channel, open_step, self._request, self._options, f"the {name}")
        except (DamageError, StorageError) as error:
            self._warn(f"The {name} cannot be used, so falling back to an older one: {error}")
        return None

    def _set_aside(self, damaged: dict[int, DamageError], good: int) -> None:
        for step in damaged:
            message = f"Falling back to step {good} from the damaged step {step}"
            if self._saver:
                message += f", which was set aside as {self._saver.run.set_aside(self._channel, step)}"
            self._warn(f"{message}.")

    def _accept(self, restored: Restored, local_step: LocalStep | None = None) -> Restored:
        if self._saver:
            self._saver.resumed(restored, local_step)
        return restored

    def _warn(self, message: str) -> None:
        if self._channel.is_leader:
            logger.warning("%s", message)
