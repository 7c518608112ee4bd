"""The stand-in for `ocp.v1.training.Checkpointer`."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath

from ...runtime.storage import PathLike
from ..manager import finished
from ..options import Options
from . import internals
from .errors import as_orbax_raises, refuse
from .items import trees, v1_items
from .translation import Translation

training = ocp.v1.training

_STATE = "state"


class Checkpointer:
    """Orbax's v1 `Checkpointer`, with our checksums, votes and speed. Each resumes the other's folder.

        with Checkpointer("runs/demo", save_decision_policy=FixedIntervalPolicy(100)) as checkpointer:
            checkpointer.save_async(step, state)
            state = checkpointer.load(abstract_state=state)

    Its arguments and methods are Orbax's, and mean what Orbax's documentation says; docs/from_orbax.md has
    the one table of what differs. `resume` and `reached_preemption` are ours.

    Args:
        directory: the run's folder, on a disk or in a bucket.
        context: an `ocp.v1.Context`; by default the active one.
        save_decision_policy, preservation_policy: Orbax's policies for which steps to save, and to keep.
        step_name_format: Orbax's; any that puts a prefix before the number.
        custom_metadata: JSON that is stored once, for the whole run.
        cleanup_tmp_directories, lightweight_initialize: are accepted, and change nothing.
        logger: gets a `log_entry(dict)` with Orbax's statistics for each save and restore.
        flags: ours, for what Orbax has no option for: the local tier, saving on SIGTERM, the restore mode.
            Those that say which steps to save by number, or which to keep, count where no policy is given.

    Raises:
        UsageError: an option cannot be honoured, or the folder holds what only looks like a checkpoint.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        context: Any = None,
        save_decision_policy: Any = None,
        preservation_policy: Any = None,
        step_name_format: Any = None,
        custom_metadata: Any = None,
        cleanup_tmp_directories: bool = False,
        lightweight_initialize: bool = False,
        logger: Any = None,
        flags: Options | None = None,
    ) -> None:
        self._context = context = ocp.v1.Context(context or internals.get_context())
        v1_items.check(context)
        saving, keeping = save_decision_policy, preservation_policy
        if flags is None:
            saving = saving or training.save_decision_policies.ContinuousCheckpointingPolicy()
            keeping = keeping or internals.v1_keep_policy(saving)
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=saving,
            preservation_policy=keeping,
            step_name_format=step_name_format or ocp.step.standard_name_format(),
            cleanup_tmp_directories=cleanup_tmp_directories,
            lightweight_initialize=lightweight_initialize,
            todelete_full_path=context.deletion.gcs_deletion_options.todelete_full_path,
            async_options=context.asynchronous.v0(),
            file_options=context.file.v0(),
            multiprocessing_options=context.multiprocessing.v0(),
        )
        self._run = Translation(directory, options, flags, custom_metadata, logger)

    @property
    def directory(self) -> epath.Path:
        """The run's folder."""
        return epath.Path(str(self._run.location))

    # The steps

    @property
    def checkpoints(self) -> list[Any]:
        """Orbax's `CheckpointMetadata` of each step, oldest first, with one that is being saved."""
        return [self._described(info) for info in sorted(self._run.infos, key=lambda info: info.step)]

    @property
    def latest(self) -> Any:
        """The last of `checkpoints`, or None."""
        return self._find(None) if self._run.infos else None

    def _described(self, info: Any) -> Any:
        path, nanoseconds = epath.Path(str(self._run.folder(info.step))), int(info.time.timestamp() * 1e9)
        return training.CheckpointMetadata(
            info.step, path, metadata=None, metrics=info.metrics, commit_timestamp_nsecs=nanoseconds
        )

    def _find(self, step: Any) -> Any:
        """Takes a number, one of `checkpoints`, or None for the newest."""
        found = [info for info in self._run.infos if step is None or info.step == _number(step)]
        if not found:
            which = "at all" if step is None else _number(step)
            raise training.errors.StepNotFoundError(f"There is no step {which} in {self.directory}.")
        return self._described(max(found, key=lambda info: info.step))

    def reload(self) -> None:
        """Lists the folder anew, to see what another job has saved."""
        self._run.reload()

    def delete(self, step: Any, *, checkpointable_name: str | None = None, missing_ok: bool = False) -> bool:
        """Deletes a step.

        Args:
            step: its number, or one of `checkpoints`.
            checkpointable_name: is refused, since a step is never changed.
            missing_ok: whether the step may be absent.

        Returns:
            Whether there was such a step.

        Raises:
            StepNotFoundError: Orbax's, if there is none and `missing_ok` is false.
        """
        refuse(checkpointable_name=checkpointable_name)
        if missing_ok and _number(step) not in self._run.steps():
            return False
        self._run.delete(self._find(step).step)
        return True

    def delete_async(self, step: Any, **keywords: Any) -> "Response":
        """As `delete`, with the result in a `Response`."""
        return Response(finished(), self.delete(step, **keywords))

    # Saving

    def should_save(self, step: Any) -> bool:
        """Whether this step would be saved without `force`."""
        return self._run.is_due(_number(step))[0]

    def reached_preemption(self, step: int) -> bool:
        """Whether all processes should stop after `step`.

        With `flags.enable_autocheckpoint` that is after a SIGTERM to any of them, and a save of `step` is
        then due. Otherwise JAX's preemption service decides, as it does for Orbax.
        """
        return self._run.reached_preemption(_number(step))

    def save(self, step: int, state: Any, **keywords: Any) -> bool:
        """As `save_async`, but waits for the commit. Returns whether the step was saved."""
        return self._finished(self.save_async(step, state, **keywords))

    def save_checkpointables(self, step: int, checkpointables: Mapping[str, Any], **keywords: Any) -> bool:
        """As `save_checkpointables_async`, but waits for the commit. Returns whether the step was saved."""
        return self._finished(self.save_checkpointables_async(step, checkpointables, **keywords))

    def _finished(self, response: "Response | None") -> bool:
        if response:
            self.wait()
        return response is not None

    def save_async(
        self, step: int, state: Any, *, checkpointable_name: str = _STATE, **keywords: Any
    ) -> "Response | None":
        """As `save_checkpointables_async`, for one tree under the name `checkpointable_name`."""
        internals.validate_state(state)
        return self.save_checkpointables_async(step, {checkpointable_name: state}, **keywords)

    def save_checkpointables_async(
        self,
        step: int,
        checkpointables: Mapping[str, Any],
        *,
        force: bool = False,
        overwrite: bool = False,
        metrics: Any = None,
        custom_metadata: Any = None,
    ) -> "Response | None":
        """Saves if the policy says so. All processes call it, and may then go on to change the state.

            checkpointer.save_checkpointables_async(step, {"state": state, "data": batches})

        Args:
            step: the step's number.
            checkpointables: by name: trees, JSON, iterators, and whatever has a handler or saves itself.
            force: whether to save even if no save is due.
            overwrite: whether a step of this number is deleted first.
            metrics: JSON, for the preservation policy.
            custom_metadata: JSON that is stored with the step.

        Returns:
            A `Response` to wait on, or None if no save was due.

        Raises:
            StepAlreadyExistsError: Orbax's, if the run has this step and `overwrite` is false.
            UsageError: something cannot be stored. It is a `ValueError`.
            SupersededError: a newer job has taken the folder over.
            StorageError: this save or the one before it has failed.
        """
        run, step = self._run, _number(step)
        internals.validate_save_checkpointables(checkpointables)
        if (exists := step in run.steps()) and not overwrite:
            raise training.errors.StepAlreadyExistsError(f"{self.directory} already has step {step}.")
        is_due, durably = run.is_due(step, replacing=exists)
        if not (is_due or force):
            return None
        items = v1_items.to_save(checkpointables, metrics, internals.get_context(self._context))
        if exists:
            run.delete(step)
        saved = run.save(step, items, durably or force, metrics, custom_metadata)
        return None if saved is None else Response(saved, True)

    def is_saving_in_progress(self) -> bool:
        """Whether a save is running in the background."""
        return self._run.manager.is_saving

    def wait(self) -> None:
        """Waits for the running save, and raises its error if it has failed."""
        self._run.wait()

    def cancel(self, step: Any = None) -> None:
        """The running save is finished instead, as it is in Orbax when this comes too late."""
        self.wait()
        if step is not None:
            self.delete(step, missing_ok=True)

    # Restoring

    def load(self, step: Any = None, abstract_state: Any = None, *, checkpointable_name: str = _STATE) -> Any:
        """As `load_checkpointables`, for the one tree under the name `checkpointable_name`."""
        return self.load_checkpointables(step, {checkpointable_name: abstract_state})[checkpointable_name]

    def load_checkpointables(self, step: Any = None, abstract_checkpointables: Any = None) -> dict[str, Any]:
        """Reads exactly this step, and checks what it reads. All processes must call it.

            loaded = checkpointer.load_checkpointables(400, {"state": abstract_state, "data": batches})

        Args:
            step: its number, one of `checkpoints`, or None for the latest.
            abstract_checkpointables: by name, the targets of what to read. None reads all as it is stored.

        Returns:
            The checkpointables, by name. Iterators and stateful ones are also set in place.

        Raises:
            StepNotFoundError: Orbax's, if there is no such step.
            KeyError: it lacks a checkpointable.
            MismatchError: it does not fit the target. It is a `ValueError`.
            DamageError: it is damaged. If it is the newest, the next start finds the one before it.
        """
        restored = self._restore(self._find(step).step, abstract_checkpointables)
        return restored.items

    def resume(self, abstract_checkpointables: Any = None) -> tuple[int, dict[str, Any]] | None:
        """Loads the newest good step, from the local tier too. It falls back from a damaged one at once.

            step, loaded = checkpointer.resume({"state": state}) or (-1, {"state": state})

        Args:
            abstract_checkpointables: as for `load_checkpointables`, or a function that makes them from the
                `Checkpoint` that is about to be tried.

        Returns:
            The step's number and its checkpointables; None only if nothing was ever saved.

        Raises:
            MismatchError: the step does not fit.
            DamageError: no step is good.
        """
        restored = self._restore(None, abstract_checkpointables)
        return restored and (restored.step, restored.items)

    def _restore(self, step: int | None, abstract: Any) -> Any:
        v1_items.check(context := internals.get_context(self._context))
        self._run.manager.options = v1_items.reading_as(context, self._run.flags)
        return self._run.restore(step, lambda source: v1_items.to_load(abstract, source, context))

    def metadata(self, step: Any = None) -> Any:
        """Orbax's `CheckpointMetadata` of a step, by default the latest, with the outline of its state."""
        return self._metadata(step, ocp.v1.metadata)

    def checkpointables_metadata(self, step: Any = None) -> Any:
        """As `metadata`, with the outline of each checkpointable, by name."""
        return self._metadata(step, ocp.v1.checkpointables_metadata)

    def _metadata(self, step: Any, read: Callable[[epath.Path], Any]) -> Any:
        """A step is an ordinary Orbax checkpoint, so Orbax describes it."""
        self._run.manager.current_save.exception()
        found = self._find(step)
        local = self._run.only_local(found.step)
        if local and local.manifest:  # which has no folder for Orbax to read
            outlines = trees.outlines_of(local)
            described = (
                outlines if read is ocp.v1.checkpointables_metadata else outlines[local.state_item or _STATE]
            )
            notes = local.manifest.metadata
            return training.CheckpointMetadata(
                found.step, found.path, metadata=described, custom_metadata=notes, metrics=found.metrics
            )
        with ocp.v1.Context(internals.get_context(self._context)):
            stored = read(found.path)
        return training.CheckpointMetadata(
            found.step,
            stored.path,
            metadata=stored.metadata,
            init_timestamp_nsecs=stored.init_timestamp_nsecs,
            commit_timestamp_nsecs=stored.commit_timestamp_nsecs,
            custom_metadata=stored.custom_metadata,
            metrics=found.metrics,
        )

    def root_metadata(self) -> Any:
        """Orbax's `RootMetadata`, with the run's `custom_metadata`."""
        return training.RootMetadata(directory=self.directory, custom_metadata=self._run.root_metadata())

    save_pytree, save_pytree_async, load_pytree, pytree_metadata = save, save_async, load, metadata

    # Leaving

    def close(self) -> None:
        """Waits for the running save, raises its error, if any, and releases the folder."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._run.close(error)


@dataclasses.dataclass(frozen=True)
class Response:
    """Orbax's `AsyncResponse`."""

    _work: Future[None]
    _value: Any
    _on_result: Callable[[], None] = lambda: None
    """Tells whoever has started the work that the program has seen how it ended."""

    def result(self, timeout: float | None = None) -> Any:
        self._work.exception(timeout)
        self._on_result()
        with as_orbax_raises():
            self._work.result()
        return self._value

    def on_complete(self, callback: Callable[[Any], None]) -> None:
        self._work.add_done_callback(lambda work: None if work.exception() else callback(self._value))


def _number(step: Any) -> int:
    with contextlib.suppress(TypeError):
        return operator.index(step)
    return step.step
