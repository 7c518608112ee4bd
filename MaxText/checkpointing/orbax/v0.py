"""The stand-in for `ocp.CheckpointManager`."""

import contextlib
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath

from ...runtime.storage import PathLike
from ..directory.finding import naming_damage, open_folder
from ..format.checkpoint import Checkpoint
from ..options import Options
from . import internals
from .errors import UsageError
from .items import handlers, trees, v0_items
from .items.v0_items import DEFAULT, Handlers
from .translation import METRICS, Translation, metrics_item


class CheckpointManager:
    """Orbax's `CheckpointManager`, with our checksums, votes and speed. Each resumes the other's folder.

        options = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=3)
        with CheckpointManager("runs/demo", options=options) as manager:
            manager.save(step, args=ocp.args.StandardSave(state))
            state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))

    Its arguments and methods are Orbax's, and mean what Orbax's documentation says; docs/from_orbax.md has
    the one table of what differs.

    Args:
        directory: the run's folder, on a disk or in a bucket.
        checkpointers: the older way to name the items: an `ocp.Checkpointer`, or a dict of them.
        options: an `ocp.CheckpointManagerOptions`.
        metadata: JSON that is stored once, for the whole run.
        item_names, item_handlers, handler_registry: Orbax's ways to name the items and their handlers.
        logger: gets a `log_entry(dict)` with Orbax's statistics for each save and restore.
        flags: ours, for what Orbax has no option for: the local tier, saving on SIGTERM, the restore mode.
            Those that say which steps to save by number, and which to keep, count only without `options`.

    Raises:
        UsageError: an option cannot be honoured, or the folder holds what only looks like a checkpoint.
    """

    def __init__(
        self,
        directory: PathLike,
        checkpointers: Any = None,
        options: Any = None,
        metadata: Mapping[str, Any] | None = None,
        item_names: Sequence[str] | None = None,
        item_handlers: Any = None,
        logger: Any = None,
        handler_registry: Any = None,
        *,
        flags: Options | None = None,
    ) -> None:
        by_flags = options is None and flags is not None
        self._options = options = _completed(options or ocp.CheckpointManagerOptions())
        if by_flags:
            options.save_decision_policy = options.preservation_policy = None
        _require_one_way(checkpointers, item_names, item_handlers, handler_registry)
        if checkpointers is not None:
            several = isinstance(checkpointers, Mapping)
            each = checkpointers if several else {DEFAULT: checkpointers}
            if not all(isinstance(x, ocp.Checkpointer) for x in each.values()):
                raise UsageError("checkpointers must be an ocp.Checkpointer, or a dict of them.")
            item_handlers = (
                {name: x.handler for name, x in each.items()} if several else checkpointers.handler
            )
            in_background = [x for x in each.values() if isinstance(x, ocp.AsyncCheckpointer)]
            options.enable_async_checkpointing = bool(in_background)
            if in_background and options.async_options is None:
                timeout = max(internals.options_of_checkpointer(x).timeout for x in in_background)
                options.async_options = ocp.AsyncOptions(timeout_secs=timeout)
        if (
            options.async_options
            and options.async_options.post_finalization_callback
            and not options.enable_async_checkpointing
        ):
            raise UsageError("post_finalization_callback needs saves in the background.")
        # Whether a step is one item with no name. If the arguments do not say, the first call does.
        self._is_single: bool | None = None
        if item_handlers is not None or item_names is not None:
            self._is_single = item_handlers is not None and not isinstance(item_handlers, Mapping)
        named = (
            {DEFAULT: item_handlers}
            if self._is_single
            else dict.fromkeys(item_names or ()) | dict(item_handlers or {})
        )
        self._handlers = Handlers(named, handler_registry)
        self._run = Translation(directory, options, flags, metadata, logger)

    @property
    def directory(self) -> epath.Path:
        """The run's folder."""
        return epath.Path(str(self._run.location))

    # The steps

    def all_steps(self, read: bool = False) -> list[int]:
        """The steps, with one that is being saved. With `read`, the folder is listed anew first."""
        if read:
            self.reload()
        return self._run.steps()

    def latest_step(self) -> int | None:
        """The last of `all_steps`, or None."""
        return self._run.infos[-1].step if self._run.infos else None

    def best_step(self) -> int | None:
        """The best by `best_fn`, or None if no step has metrics. Without a `best_fn`, the latest."""
        if not (best_fn := self._options.best_fn):
            return self.latest_step()
        scored = [info for info in self._run.infos if info.metrics is not None]
        ranked = sorted(
            scored, key=lambda info: best_fn(info.metrics), reverse=self._options.best_mode == "min"
        )
        return ranked[-1].step if ranked else None

    def reload(self) -> None:
        """Lists the folder anew, to see what another job has saved."""
        self._run.reload()

    def delete(self, step: int) -> None:
        """Deletes a step.

        Raises:
            FileNotFoundError: there is no such step.
        """
        if self._options.read_only:
            return
        if step not in self._run.steps():
            raise FileNotFoundError(f"There is no step {step} in {self.directory} to delete.")
        self._run.delete(operator.index(step))

    # Saving

    def should_save(self, step: int) -> bool:
        """Whether `save` would save this step without `force`."""
        return self._run.is_due(operator.index(step))[0]

    def reached_preemption(self, step: int) -> bool:
        """Whether all processes should stop after `step`. See `Checkpointer.reached_preemption`."""
        return self._run.reached_preemption(operator.index(step))

    def save(
        self,
        step: int,
        items: Any = None,
        save_kwargs: Any = None,
        metrics: Any = None,
        force: bool = False,
        args: Any = None,
        custom_metadata: Any = None,
    ) -> bool:
        """Saves if the options say so. All processes call it, and may then go on to change the state.

            manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": 0.5})

        Args:
            step: the step's number.
            items, save_kwargs: the older form of `args`: the values, and keywords for their handlers.
            metrics: JSON, for `best_fn`.
            force: whether to save even if no save is due.
            args: one of `ocp.args`, or a `Composite` of them.
            custom_metadata: JSON that is stored with the step.

        Returns:
            Whether a save has begun.

        Raises:
            StepAlreadyExistsError: Orbax's, if a save is due or forced and the run has this step.
            UsageError: the arguments do not fit, or a leaf cannot be stored. It is a `ValueError`.
            SupersededError: a newer job has taken the folder over.
            StorageError: this save or the one before it has failed.
        """
        step = operator.index(step)
        if items is None and args is None:
            raise UsageError("There is nothing to save: pass args.")
        self._check_form(items, args, is_single=not isinstance(args, ocp.args.Composite))
        is_refused = force and step in self._run.steps()  # so it says nothing of where the loop is
        is_due, durably = (False, False) if is_refused else self._run.is_due(step)
        if not (is_due or force):
            return False
        if step in self._run.steps():
            raise ocp.checkpoint_manager.StepAlreadyExistsError(f"{self.directory} already has step {step}.")
        declared = {
            name: v0_items.to_save(self._handlers.for_args(name, each), each)
            for name, each in self._args_by_item(items, save_kwargs, args, to_save=True).items()
        }
        if metrics is not None and self._options.best_fn and not self._options.prevent_write_metrics:
            declared |= metrics_item(metrics, handlers.name_of(self._handlers.for_stored(METRICS)))
        return self._run.save(step, declared, durably or force, metrics, custom_metadata) is not None

    def is_saving_in_progress(self) -> bool:
        """Whether a save is running in the background."""
        return self._run.manager.is_saving

    def wait_until_finished(self) -> None:
        """Waits for the running save, and raises its error if it has failed."""
        self._run.wait()

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed, and waits for none."""
        if not self.is_saving_in_progress():
            self._run.wait()

    def cancel(self) -> None:
        """The running save is finished instead, as it is in Orbax when this comes too late."""
        self._run.wait()

    # Restoring

    def restore(
        self,
        step: int | None,
        items: Any = None,
        restore_kwargs: Any = None,
        directory: PathLike | None = None,
        args: Any = None,
    ) -> Any:
        """Reads exactly this step, and checks what it reads. All processes must call it.

            state = manager.restore(400, args=ocp.args.StandardRestore(state))

        Args:
            step: its number, or None for the latest.
            items, restore_kwargs: the older form of `args`: the targets, and keywords for their handlers.
            directory: another run's folder to read from.
            args: one of `ocp.args`, or a `Composite` of those for the items to read. None reads all.

        Returns:
            The item, or Orbax's `CompositeResults` if the steps have named items.

        Raises:
            FileNotFoundError: there is no such step.
            KeyError: it lacks an item.
            MismatchError: it does not fit the target. It is a `ValueError`.
            DamageError: it is damaged. If it is the newest, the next start finds the one before it.
        """
        with contextlib.ExitStack() as opened:
            run = self._run
            if directory is not None:
                options = dataclasses.replace(self._options, read_only=True)
                run = opened.enter_context(
                    contextlib.closing(Translation(directory, options, run.flags, None, None))
                )
            step = _existing(run, step)

            def receivers(source: Checkpoint) -> dict[str, Any]:
                self._check_form(items, args, is_single=DEFAULT in source.items)
                wanted = self._args_by_item(items, restore_kwargs, args, to_save=False, source=source)
                if missing := [name for name in wanted if name not in source.items]:
                    raise KeyError(f"Step {step} has no item {missing[0]}; it has {', '.join(source.items)}.")
                return {
                    name: v0_items.to_restore(self._handlers.for_args(name, each), each, source, name)
                    for name, each in sorted(wanted.items())
                }

            restored = run.restore(step, receivers)
        assert restored
        return restored.items[DEFAULT] if self._is_single else ocp.handlers.CompositeResults(**restored.items)

    def metadata(self, step: int | None = None) -> Any:
        """Describes a step or the run, and reads no array. Orbax's own handlers do that.

            notes = manager.metadata(400).custom_metadata

        Args:
            step: its number, or None for the run.

        Returns:
            Orbax's `StepMetadata`, or its `RootMetadata`.

        Raises:
            FileNotFoundError: there is no such step.
            DamageError: its manifest is damaged.
        """
        if step is None:
            return ocp.metadata.RootMetadata(custom_metadata=self._run.root_metadata())
        source = self._open(step)
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name, item in source.items.items():
            if handler := self._handlers.for_stored(name, item):
                registry.add(name, ocp.args.CheckpointArgs, handler)
        if (local := self._run.only_local(step)) and local.manifest:  # which has no folder for Orbax to read
            outlines = ocp.handlers.CompositeResults(**trees.outlines_of(local))
            described = ocp.metadata.StepMetadata(
                item_metadata=outlines, custom_metadata=local.manifest.metadata or {}
            )
        else:
            composite = ocp.CompositeCheckpointHandler(handler_registry=registry)
            described = composite.metadata(epath.Path(str(source.location)))
        self._check_form(None, None, is_single=DEFAULT in source.items)
        if self._is_single:
            described.item_metadata = described.item_metadata[DEFAULT]
        if METRICS in source.items:
            described.metrics = source.json(METRICS, METRICS)
        return described

    def item_metadata(self, step: int) -> Any:
        """The `item_metadata` of `metadata(step)`: each item's shapes, types and shardings."""
        if step is None:
            raise UsageError("item_metadata needs a step.")
        return self.metadata(step).item_metadata

    def metrics(self, step: int) -> Any:
        """The metrics that are stored with a step, or None. They are stored only if there is a `best_fn`."""
        with contextlib.suppress(FileNotFoundError):
            if METRICS in (source := self._open(step)).items:
                return source.json(METRICS, METRICS)
        return None

    def _open(self, step: int) -> Checkpoint:
        self._run.manager.current_save.exception()
        with naming_damage(folder := self._run.folder(_existing(self._run, step))):
            return self._run.only_local(step) or open_folder(folder)

    def _check_form(self, items: Any, args: Any, is_single: bool) -> None:
        if self._is_single is None:
            self._is_single = is_single
        internals.check_form(items, args, self._is_single)

    def _args_by_item(
        self, items: Any, keywords: Any, args: Any, to_save: bool, source: Checkpoint | None = None
    ) -> dict[str, Any]:
        """A restore that names no item gets all, and one with no args for an item gets the default ones."""
        if self._is_single:
            given, items, keywords = {DEFAULT: args}, {DEFAULT: items}, {DEFAULT: keywords}
        else:
            items, keywords = items or {}, keywords or {}
            given = (
                dict(args.items())
                if args
                else dict.fromkeys({**items, **keywords} or (source and source.items) or ())
            )

        def built(name: str) -> Any:
            stored = source.items.get(name) if source else None
            if source and stored is None:
                return None
            kind = self._handlers.args_classes(name, stored)[0 if to_save else 1]
            value = [] if items.get(name) is None else [items[name]]
            return kind(*value, **keywords.get(name) or {})

        return {name: built(name) if each is None else each for name, each in given.items()}

    # Leaving

    def close(self) -> None:
        """Waits for the running save, raises its error, if any, and releases the folder."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._run.close(error)
        self._handlers.close()


def _require_one_way(checkpointers: Any, names: Any, handlers: Any, registry: Any) -> None:
    ways = [checkpointers is not None, names is not None or handlers is not None, registry is not None]
    if sum(ways) > 1:
        raise UsageError(
            "Give only one of checkpointers, item_names with item_handlers, and handler_registry."
        )
    if names and isinstance(handlers, ocp.CheckpointHandler):
        raise UsageError("With item_names, item_handlers must be a dict.")


def _completed(options: Any) -> Any:
    """A copy in which the policies and the name format say all that the simpler options do."""
    simple = options.max_to_keep or options.keep_period or options.keep_time_interval
    if options.preservation_policy and simple:
        raise UsageError("Give either preservation_policy, or max_to_keep and the other keep options.")
    names = ocp.step.standard_name_format(
        step_prefix=options.step_prefix, step_format_fixed_length=options.step_format_fixed_length
    )
    completed = dataclasses.replace(options)
    completed.save_decision_policy = options.save_decision_policy or internals.v0_save_policy(options)
    by_options = internals.PreserveAll() if options.max_to_keep is None else internals.v0_keep_policy(options)
    completed.preservation_policy = options.preservation_policy or by_options
    completed.step_name_format = options.step_name_format or names
    return completed


def _existing(run: Translation, step: int | None) -> int:
    """As in Orbax, a step that another job has saved since the last `reload` can be read."""
    if step is None and not run.infos:
        raise FileNotFoundError(f"There is no step at all in {run.location}.")
    step = run.infos[-1].step if step is None else operator.index(step)
    if not (step in run.steps() or run.folder(step).exists()):
        raise FileNotFoundError(f"There is no step {step} in {run.location}.")
    return step
