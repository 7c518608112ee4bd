"""What both stand-ins share: Orbax's options, policies and list of steps, as calls of our manager."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import orbax.checkpoint as ocp

from ...runtime.errors import DamageError
from ...runtime.storage import Location, PathLike, locate
from ..directory.listing import StepNames
from ..format.checkpoint import Checkpoint
from ..format.manifest import Item, ItemKind
from ..manager import CheckpointManager, Event
from ..options import Options
from ..restoring.matching import Surgery
from ..restoring.step_reader import Restored
from ..run import Conventions, Step, view
from ..saving.items import Declared, as_json
from .errors import UsageError, as_orbax_raises, refuse
from .policies import Info, Policies, infos_of

METRICS = "metrics"
"""The name of the item that holds a step's metrics, and of its file."""
Receivers = Callable[[Checkpoint], Mapping[str, Any]]

_ROOT_METADATA, _OLD_ROOT_METADATA = "metadata/_ROOT_METADATA", "metadata/metadata"


class Translation:
    """Orbax programs open a manager just to read, while another job trains in the folder. So unless `flags`
    are given, which only a trainer does, ours is a reader until the program first asks about saving."""

    def __init__(
        self,
        directory: PathLike,
        options: Any,
        flags: Options | None,
        metadata: Mapping[str, Any] | None,
        on_entry: Any,
    ) -> None:
        """`options` are Orbax's, with the name format set; a policy that is None leaves that to the flags.

        `on_entry` is Orbax's logger.
        """
        _refuse_what_cannot_be_honoured(options)
        self.location, self._options, self._logger = locate(directory), options, on_entry
        self._metadata = as_json("metadata", metadata)
        self._policies = Policies(
            options.save_decision_policy, options.preservation_policy, _merged(options, flags)
        )
        self._names = names = _step_names(options.step_name_format)
        conventions = Conventions(
            names=names,
            keep=self._policies.rule(names),
            trash=self._trash(),
            like_orbax=True,
            may_only_read=flags is None,
        )
        self.flags = self._policies.flags_for_manager
        self._infos: tuple[Mapping[int, Step], list[Info]] = ({}, [])
        if options.create and not options.read_only:
            self.location.make_folder()
        with as_orbax_raises():
            self.manager = CheckpointManager(
                self.location, self.flags, on_event=self._on_event, conventions=conventions
            )
            try:
                if (history := self.manager.role.reload()).steps:
                    view.purged_above(self.location, history, history.newest)
                elif not options.read_only:
                    view.require_nothing_saved(self.location)
            except BaseException as error:
                self.close(error)
                raise
        if self._metadata is not None and options.save_root_metadata and not options.read_only:
            self._write_root_metadata()

    def _trash(self) -> Location | None:
        if subfolder := self._options.todelete_subdir:
            return self.location / subfolder
        if not (path := self._options.todelete_full_path):
            return None
        if self.location.capabilities.file_system:
            raise UsageError("todelete_full_path is for buckets. On a disk, use todelete_subdir.")
        return type(self.location)(self.location.path.partition("/")[0]) / path.strip("/")

    # The steps

    @property
    def infos(self) -> list[Info]:
        """As in Orbax, a step that is being saved is among them, and comes last whatever its number."""
        if (steps := self.manager.role.steps_ahead()) is not self._infos[0]:
            self._infos = steps, infos_of(steps)
        return self._infos[1]

    def reload(self) -> None:
        self.manager.role.reload()

    def steps(self) -> list[int]:
        return list(self.manager.role.steps_ahead())

    def folder(self, step: int) -> Location:
        found = self.manager.role.steps_ahead().get(step)
        return self.location / (found.name if found else self._names.of(step))

    def root_metadata(self) -> dict[str, Any]:
        for path in (_ROOT_METADATA, _OLD_ROOT_METADATA):
            with contextlib.suppress(FileNotFoundError):
                content = json.loads((self.location / path).read_bytes())
                return content.get("custom_metadata", content.get("custom", content)) or {}
        return self._metadata or {}

    def _write_root_metadata(self) -> None:
        if jax.process_index() == 0 and not (file := self.location / _ROOT_METADATA).exists():
            file.write_bytes(json.dumps({"custom_metadata": self._metadata}).encode())

    # Saving

    def reached_preemption(self, step: int) -> bool:
        with as_orbax_raises():
            ours = self.manager.reached_preemption(step)
        return ours or self._jax_says_preempted(step)

    def _jax_says_preempted(self, step: int) -> bool:
        """Our own calls to stop come through `is_due`. Only the program may ask the manager."""
        return not self.flags.enable_autocheckpoint and bool(ocp.utils.reached_preemption(step))

    def is_due(self, step: int, replacing: bool = False) -> tuple[bool, bool]:
        """Whether a save to either tier is, and whether Orbax's policy asks for one."""
        with as_orbax_raises():  # by a period of the flags, the clock, a signal or a request
            by_flags = self.manager.should_save(step) and step > max(self.steps(), default=-1)
        by_policy = self._policy_says_save(step, replacing)
        return by_flags or by_policy, by_policy

    def _policy_says_save(self, step: int, replacing: bool) -> bool:
        before = [info for info in self.infos if not (replacing and info.step == step)]
        if self._options.read_only or (before and before[-1].step >= step):
            return False
        busy = self.manager.is_saving
        context = ocp.checkpoint_managers.DecisionContext(
            is_saving_in_progress=busy and self._options.enable_should_save_is_saving_in_progress_check,
            in_progress_step=self.steps()[-1] if busy and self.infos else None,
            reached_preemption=self._jax_says_preempted(step),
            multiprocessing_options=self._options.multiprocessing_options,
            cancel_in_progress_save=lambda: None,  # it is waited for instead
        )
        return self._policies.say_save(step, before, context)

    def save(
        self, step: int, items: dict[str, Any], durably: bool, metrics: Any, custom_metadata: Any
    ) -> Future[None] | None:
        """Without `durably`, it saves only where the flags ask. Returns the save to the run's folder."""
        started = time.time()
        with as_orbax_raises():
            if not self.manager.save(step, None, None, metrics, custom_metadata, force=durably, items=items):
                return None
        entry = ocp.logging.step_statistics.SaveStepStatistics(
            step=step,
            directory=str(self.location),
            synchronous=not self.flags.async_checkpointing,
            reached_preemption=self._jax_says_preempted(step),
            wait_for_prev_start_time=started,
            wait_for_prev_duration_secs=0.0,
            checkpointer_blocking_start_time=started,
            checkpointer_blocking_duration_secs=time.time() - started,
            get_old_steps_start_time=started,
            get_old_steps_duration_secs=0.0,
            checkpoint_manager_blocking_start_time=started,
            checkpoint_manager_blocking_duration_secs=time.time() - started,
        )
        self._log(entry)
        return self.manager.current_save

    def _on_event(self, event: Event) -> None:
        callback = self._options.async_options and self._options.async_options.post_finalization_callback
        if callback and event.kind == "save" and jax.process_index() == 0:
            callback()

    def _log(self, entry: Any) -> None:
        if self._logger:
            self._logger.log_entry(dataclasses.asdict(entry))

    def wait(self) -> None:
        with as_orbax_raises():
            self.manager.wait_until_finished()

    def delete(self, step: int) -> None:
        with as_orbax_raises():
            self.manager.delete(step)

    def close(self, error: BaseException | None = None) -> None:
        with as_orbax_raises():
            self.manager.__exit__(None, error, None)

    # Restoring

    def restore(self, step: int | None, receivers: Receivers) -> Restored | None:
        """With no `step`, the newest good one of either tier."""
        started = time.time()
        with as_orbax_raises():
            try:
                restored = self.manager.restore(step=step, items=receivers, surgery=Surgery(cast=True))
            except DamageError as error:
                if step is None:
                    raise
                raise DamageError(f"{error}\n{self._clear_the_way(step)}".strip()) from error
        entry = ocp.logging.step_statistics.RestoreStepStatistics(
            step=restored and restored.step,
            directory=str(self.location),
            checkpointer_start_time=started,
            checkpointer_duration_secs=time.time() - started,
            checkpoint_manager_start_time=started,
            checkpoint_manager_duration_secs=time.time() - started,
        )
        self._log(entry)
        return restored

    def _clear_the_way(self, damaged: int) -> str:
        """The program has asked for this step, and must not get another. Its next start may."""
        *older, newest = sorted(self.steps()) or [-1]
        if damaged != newest or not older or self._options.read_only or not self.flags.checkpoint_fallback:
            return ""
        self.manager.role.pass_over(damaged)
        return f"It was left in place and marked, so the next start will find step {older[-1]}."


def metrics_item(metrics: Any, handler: str) -> dict[str, Declared]:
    return {METRICS: Declared(Item(ItemKind.JSON, handler), metrics, METRICS)}


def _step_names(name_format: Any) -> StepNames:
    """Any format will do that puts a prefix before the number, with or without zeros."""
    first = name_format.build_name(0)
    prefix = name_format.build_name(10**40).removesuffix(str(10**40))
    names = StepNames(prefix, max(0, len(first) - len(prefix)))
    fits = all(name_format.build_name(step) == names.of(step) for step in (0, 7, 1234, 10**12))
    refuse(step_name_format=not fits or prefix[-1:] not in ("", "_", "-") or "/" in prefix)
    return names


def _refuse_what_cannot_be_honoured(options: Any) -> None:
    processes, timing = options.multiprocessing_options, options.async_options
    refuse(
        primary_host=processes.primary_host != 0,
        active_processes=processes.active_processes not in (None, set(range(jax.process_count()))),
        enable_per_process_directory_creation=options.enable_per_process_directory_creation,
        path_permission_mode=options.file_options.path_permission_mode is not None,
        temporary_path_class=options.temporary_path_class,
        barrier_sync_fn=timing and timing.barrier_sync_fn,
    )


def _merged(options: Any, flags: Options | None) -> Options:
    timeout = (options.async_options or ocp.AsyncOptions()).timeout_secs
    flags = flags or Options(enable_autocheckpoint=False, checkpoint_timeout_seconds=timeout)
    in_background = options.enable_async_checkpointing and flags.async_checkpointing
    read_only = flags.read_only or options.read_only
    return dataclasses.replace(flags, async_checkpointing=in_background, read_only=read_only)
