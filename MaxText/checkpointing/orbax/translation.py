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
from ...runtime.job.agreement import Channel
from ...runtime.storage import Location, PathLike, locate
from ..directory.listing import StepNames
from ..directory.step_info import StepInfo
from ..format.checkpoint import Checkpoint
from ..format.manifest import Item, ItemKind
from ..manager import CheckpointManager, Event, Writer
from ..options import Options
from ..restoring.matching import Surgery
from ..restoring.step_reader import Restored
from ..run import Conventions, Step, retention, view
from ..saving.items import Declared, as_json
from ..tiers import has_parts
from . import supervision
from .errors import UsageError, as_orbax_raises, refuse, refuse_other_processes
from .policies import Info, Policies, infos_of
from .statistics import Statistics

METRICS = "metrics"
"""The name of the item that holds a step's metrics, and of its file."""
Receivers = Callable[[Checkpoint], Mapping[str, Any]]

_ROOT_METADATA, _OLD_ROOT_METADATA = "metadata/_ROOT_METADATA", "metadata/metadata"
_IS_CONTINUOUS = "/jax/orbax/checkpoint_manager/continuous_checkpointing_enabled"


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
        self.location, self.options = locate(directory), options
        self._metadata = as_json("metadata", metadata)
        merged, overrides = _merged(options, flags), supervision.present.flags
        keeping = None if overrides.keys() & retention.FLAGS else options.preservation_policy
        self._policies = Policies(options.save_decision_policy, keeping, merged, overrides)
        self._statistics = Statistics(self.location, on_entry, merged.async_checkpointing)
        jax.monitoring.record_scalar(_IS_CONTINUOUS, int(self._policies.is_continuous))
        self._names = names = _step_names(options.step_name_format)
        conventions = Conventions(
            names=names,
            keep=self._statistics.timing(self._policies.rule(names)),
            trash=self._trash(),
            like_orbax=True,
            may_only_read=flags is None,
            folder_mode=options.file_options.path_permission_mode,
        )
        self.flags = self._policies.flags_for_manager
        self._local: Checkpoint | None = None
        self._program_asks = False
        self.overridden_preemption: Callable[[int], bool] | None = None
        """A subclass's own `reached_preemption`, which Orbax would ask before each save."""
        self._infos: tuple[Mapping[int, Step], list[Info]] = ({}, [])
        if options.create and not options.read_only:
            self.location.make_folder(conventions.folder_mode)
        with as_orbax_raises():
            self.manager = CheckpointManager(
                self.location, self.flags, on_event=self._on_event, conventions=conventions
            )
            try:
                if (history := self.manager.role.reload()).steps:
                    view.purged_above(self.location, history, history.newest)
                elif not options.read_only:
                    view.require_nothing_saved(self.location)
                if flags is None and self.flags.enable_emergency_checkpoint and not self.flags.read_only:
                    self._offer_local_step()
            except BaseException as error:
                self.close(error)
                raise
        if self._metadata is not None and options.save_root_metadata and not options.read_only:
            self._write_root_metadata()

    def _offer_local_step(self) -> None:
        """An unedited program asks for the latest step by its number, so a newer local one is listed too."""
        channel = Channel(self.flags.checkpoint_timeout_seconds)
        if channel.run("looking for local checkpoints", lambda _: has_parts(self.location, self.flags), any):
            writer = self.manager.as_trainer()
            self._local = writer.newest_local() if isinstance(writer, Writer) else None

    def only_local(self, step: int) -> Checkpoint | None:
        return self._local if self._local and self._local.step == step else None

    def _listed(self) -> Mapping[int, Step]:
        steps = self.manager.role.steps_ahead()
        if not (self._local and (local := self._local.manifest)):
            return steps
        return {**steps, local.step: Step(self._names.of(local.step), True, StepInfo.of(local))}

    def _trash(self) -> Location | None:
        if subfolder := self.options.todelete_subdir:
            return self.location / subfolder
        if not (path := self.options.todelete_full_path):
            return None
        if self.location.capabilities.file_system:
            raise UsageError("todelete_full_path is for buckets. On a disk, use todelete_subdir.")
        return type(self.location)(self.location.path.partition("/")[0]) / path.strip("/")

    # The steps

    @property
    def infos(self) -> list[Info]:
        """As in Orbax, a step that is being saved is among them, and comes last whatever its number."""
        if (steps := self._listed()) is not self._infos[0]:
            self._infos = steps, infos_of(steps)
        return self._infos[1]

    def reload(self) -> None:
        self.manager.role.reload()

    def steps(self) -> list[int]:
        return list(self._listed())

    def folder(self, step: int) -> Location:
        found = self.manager.role.steps_ahead().get(step)
        return self.location / (found.name if found else self._names.of(step))

    def root_metadata(self) -> dict[str, Any]:
        for path in (_ROOT_METADATA, _OLD_ROOT_METADATA):
            with contextlib.suppress(FileNotFoundError):
                content = json.loads((self.location / path).read_bytes())
                return content.get("custom_metadata", content.get("custom", content)) or {}
        return self._metadata or {} if self.options.save_root_metadata or self.options.read_only else {}

    def _write_root_metadata(self) -> None:
        if jax.process_index() == 0 and not (file := self.location / _ROOT_METADATA).exists():
            file.write_bytes(json.dumps({"custom_metadata": self._metadata}).encode())

    # Saving

    def reached_preemption(self, step: int) -> bool:
        self._program_asks = True
        with as_orbax_raises():
            ours = self.manager.reached_preemption(step)
        return ours or self._jax_says_preempted(step)

    def _jax_says_preempted(self, step: int) -> bool:
        """Our own calls to stop come through `is_due`. Only the program may ask the manager."""
        return not self.flags.enable_autocheckpoint and bool(ocp.utils.reached_preemption(step))

    def is_due(self, step: int, replacing: bool = False) -> tuple[bool, bool]:
        """Whether a save to either tier is, and whether Orbax's policy asks for one."""
        with as_orbax_raises():  # by a period of the flags, the clock, a signal or a request
            supervision.present.pulse(self.manager, step)
            self._local = self._local if self._local and step <= (self._local.step or 0) else None
            by_flags = self.manager.should_save(step) and step > max(self._listed(), default=-1)
        by_policy = self._policy_says_save(step, replacing)
        return by_flags or by_policy, by_policy

    def _policy_says_save(self, step: int, replacing: bool) -> bool:
        before = [info for info in self.infos if info.step != step] if replacing else self.infos
        if self.options.read_only or (before and before[-1].step >= step):
            return False
        busy = self.manager.is_saving
        context = ocp.checkpoint_managers.DecisionContext(
            is_saving_in_progress=busy and self.options.enable_should_save_is_saving_in_progress_check,
            in_progress_step=self.steps()[-1] if busy and self.infos else None,
            reached_preemption=(self.overridden_preemption or self._jax_says_preempted)(step),
            multiprocessing_options=self.options.multiprocessing_options,
            cancel_in_progress_save=lambda: None,  # it is waited for instead
        )
        return self._policies.say_save(step, before, context)

    def save(
        self, step: int, items: dict[str, Any], durably: bool, metrics: Any, custom_metadata: Any
    ) -> Future[None] | None:
        """Without `durably`, it saves only where the flags ask. Returns the save to the run's folder."""
        started, self._local = time.time(), None
        with as_orbax_raises():
            began = self.manager.save(step, None, None, metrics, custom_metadata, force=durably, items=items)
            if not (began and isinstance(writer := self.manager.role, Writer)):
                return None
            is_last = writer.has_saved_last or self._jax_says_preempted(step)
            self._statistics.saved(step, started, writer.waited, is_last)
            supervision.present.saved(self.manager, step, self._program_asks)
        return self.manager.current_save

    def _on_event(self, event: Event) -> None:
        if event.kind == "save":
            self._statistics.committed()
            timing = self.options.async_options
            if timing and timing.post_finalization_callback and jax.process_index() == 0:
                timing.post_finalization_callback()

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
        self._statistics.restored(restored.step if restored else None, started)
        supervision.present.running()
        return restored

    def _clear_the_way(self, damaged: int) -> str:
        """The program has asked for this step, and must not get another. Its next start may."""
        *older, newest = sorted(self.steps()) or [-1]
        if damaged != newest or not older or self.options.read_only or not self.flags.checkpoint_fallback:
            return ""
        self.manager.role.pass_over(damaged)
        supervision.present.fell_back(self.manager, damaged)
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
    refuse_other_processes(options.multiprocessing_options)
    timing = options.async_options
    refuse(
        enable_per_process_directory_creation=options.enable_per_process_directory_creation,
        temporary_path_class=options.temporary_path_class,
        barrier_sync_fn=timing and timing.barrier_sync_fn,
    )


def _merged(options: Any, flags: Options | None) -> Options:
    timeout = (options.async_options or ocp.AsyncOptions()).timeout_secs
    flags = flags or supervision.present.default_flags(timeout)
    in_background = options.enable_async_checkpointing and flags.async_checkpointing
    read_only = flags.read_only or options.read_only
    return dataclasses.replace(flags, async_checkpointing=in_background, read_only=read_only)
