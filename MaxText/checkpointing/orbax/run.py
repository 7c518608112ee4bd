"""What both stand-ins do with a run's folder: Orbax's list of steps and its policies, on our manager."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import orbax.checkpoint as ocp

from ...runtime.errors import CheckpointError, DamageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location, PathLike, locate
from ..directory.launches import lease
from ..directory.listing import StepNames
from ..format.checkpoint import Checkpoint
from ..format.manifest import Item, ItemKind
from ..manager.lane import Event
from ..manager.manager import CheckpointManager
from ..options import Options
from ..restoring.matching import Surgery
from ..restoring.step_reader import Restored
from ..saving.items import Declared, as_json
from ..tiers.conventions import Conventions
from ..tiers.durable import DurableSteps
from .errors import UsageError, as_orbax_raises, refuse
from .policies import Departures, Info, Policies, info_now, info_of

METRICS = "metrics"
"""The name of the item that holds a step's metrics, and of its file."""
Receivers = Callable[[Checkpoint], Mapping[str, Any]]

_ROOT_METADATA, _OLD_ROOT_METADATA = "metadata/_ROOT_METADATA", "metadata/metadata"
_writers: dict[Location, "Run"] = {}
"""By folder, the one of this process that has it, among those without flags."""


class Run:
    """Orbax programs open a manager just to read, while another job trains in the folder. So unless `flags`
    are given, which only a trainer does, the folder is not taken over before the first change. They also
    leave managers open, go on using closed ones, and keep two with different prefixes in one folder: so
    our manager is opened again when it is needed, and those of one process hand the folder to each other."""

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
        self._departures, self._has_flags = Departures(), flags is not None
        self._conventions = Conventions(
            names=_step_names(options.step_name_format),
            keep=self._departures.keep,
            sets_others_aside=True,
            layout="orbax",
            trash=self._trash(),
            any_order=True,
        )
        self.flags = self._policies.flags_for_manager
        self._channel = Channel(self.flags.checkpoint_timeout_seconds)
        self._listing = DurableSteps(self.location, self._conventions)
        self._manager: CheckpointManager | None = None
        self._in_flight: Info | None = None
        if options.create and not options.read_only:
            self.location.make_folder()
        self.reload()
        with as_orbax_raises():
            if self.infos:
                self._listing.purged_above(self.infos[-1].step)
            elif not options.read_only:
                self._listing.require_nothing_saved(self._channel)
            self._open(to_write=flags is not None and not options.read_only)
            if self._metadata is not None and options.save_root_metadata and not options.read_only:
                self._channel.lead("writing the run's metadata", lambda _: self._write_root_metadata())

    def _open(self, to_write: bool) -> CheckpointManager:
        if self._manager is None or (to_write and self._manager.options.read_only):
            self.close()
            if to_write and (other := _writers.get(self.location)):
                other.close()
            flags = dataclasses.replace(self.flags, read_only=not to_write)
            self._manager = CheckpointManager(
                self.location, flags, on_event=self._on_event, conventions=self._conventions
            )
            if to_write and not self._has_flags:
                _writers[self.location] = self
        return self._manager

    @property
    def manager(self) -> CheckpointManager:
        return self._open(to_write=False)

    def _trash(self) -> Location | None:
        if subfolder := self._options.todelete_subdir:
            return self.location / subfolder
        if not (path := self._options.todelete_full_path):
            return None
        if self.location.capabilities.file_system:
            raise UsageError("todelete_full_path is for buckets. On a disk, use todelete_subdir.")
        return type(self.location)(self.location.path.partition("/")[0]) / path.strip("/")

    # The steps

    def reload(self) -> None:
        """Lists the folder on this process alone. As in Orbax, a step that is being saved is among them."""
        in_flight = self._in_flight if self._in_flight and self.manager.is_saving else None
        self._listing.look()
        infos = {step: info_of(step, info) for step, info in self._listing.infos().items()}
        self._names = self._listing.steps
        if in_flight:
            infos = {step: info for step, info in infos.items() if step not in self._departures}
            infos[in_flight.step] = in_flight
        else:
            self._departures.forget()
        self.infos = [infos[step] for step in sorted(infos)]
        """As in Orbax, a step that is saved goes to the end, whatever its number."""

    def steps(self) -> list[int]:
        return [info.step for info in self.infos]

    def folder(self, step: int) -> Location:
        return self.location / self._names.get(step, self._conventions.names.of(step))

    def root_metadata(self) -> dict[str, Any]:
        for path in (_ROOT_METADATA, _OLD_ROOT_METADATA):
            with contextlib.suppress(FileNotFoundError):
                content = json.loads((self.location / path).read_bytes())
                return content.get("custom_metadata", content.get("custom", content)) or {}
        return self._metadata or {}

    def _write_root_metadata(self) -> None:
        if not (file := self.location / _ROOT_METADATA).exists():
            file.write_bytes(json.dumps({"custom_metadata": self._metadata}).encode())

    # Saving

    def reached_preemption(self, step: int) -> bool:
        with self._saving_may_fail():
            ours = self.manager.reached_preemption(step)
        return ours or self._jax_says_preempted(step)

    def _jax_says_preempted(self, step: int) -> bool:
        """Our own calls to stop come through `flags_say_save`. Only the program may ask the manager."""
        return not self.flags.enable_autocheckpoint and bool(ocp.utils.reached_preemption(step))

    def policy_says_save(self, step: int, replacing: bool = False) -> bool:
        before = [info for info in self.infos if not (replacing and info.step == step)]
        if self._options.read_only or (before and before[-1].step >= step):
            return False
        busy = self.manager.is_saving
        context = ocp.checkpoint_managers.DecisionContext(
            is_saving_in_progress=busy and self._options.enable_should_save_is_saving_in_progress_check,
            in_progress_step=self._in_flight.step if busy and self._in_flight else None,
            reached_preemption=self._jax_says_preempted(step),
            multiprocessing_options=self._options.multiprocessing_options,
            cancel_in_progress_save=lambda: None,  # it is waited for instead
        )
        return self._policies.say_save(step, before, context)

    def flags_say_save(self, step: int) -> bool:
        """For a period of theirs, the clock or a signal."""
        with self._saving_may_fail():
            return self.manager.should_save(step) and step > max(self.steps(), default=-1)

    def save(
        self, step: int, items: dict[str, Any], durably: bool, metrics: Any, custom_metadata: Any
    ) -> Future[None] | None:
        """Without `durably`, it saves only where the flags ask. Returns the save to the run's folder."""
        started, info = time.time(), info_now(step, metrics)
        infos, names = [*self.infos, info], self._conventions.names
        # Steps under other names can be resumed from, but are not this program's to delete.
        others = {number for number, name in self._names.items() if name != names.of(number)}
        going = {each.step for each in infos} - self._policies.kept(infos) - others
        with self._saving_may_fail():
            manager = self._open(to_write=True)
            if step in self._departures:  # the older step of this number must have gone
                manager.wait_until_finished()
            self._departures.plan(step, going, {*manager.all_steps(), *self.steps()})
            began = False
            try:
                began = manager.save(step, None, None, metrics, custom_metadata, force=durably, items=items)
            finally:
                if not began:
                    self._departures.withdraw()
        if not began:
            return None
        self.infos, self._in_flight = [each for each in infos if each.step not in going], info
        self._names.pop(step, None)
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
        return manager.current_save

    def _on_event(self, event: Event) -> None:
        callback = self._options.async_options and self._options.async_options.post_finalization_callback
        if callback and event.kind == "save" and jax.process_index() == 0:
            callback()

    def _log(self, entry: Any) -> None:
        if self._logger:
            self._logger.log_entry(dataclasses.asdict(entry))

    @contextlib.contextmanager
    def _saving_may_fail(self) -> Iterator[None]:
        """A step whose save has failed leaves the list again."""
        with as_orbax_raises():
            try:
                yield
            except CheckpointError:
                with contextlib.suppress(OSError, CheckpointError):
                    self.reload()
                raise

    def wait(self) -> None:
        with self._saving_may_fail():
            self.manager.wait_until_finished()

    def delete(self, step: int) -> None:
        with self._saving_may_fail():
            self._open(to_write=True).delete(step)
        self.infos = [info for info in self.infos if info.step != step]

    def close(self, error: BaseException | None = None) -> None:
        if _writers.get(self.location) is self:
            del _writers[self.location]
        manager, self._manager = self._manager, None
        if manager:
            with self._saving_may_fail():
                manager.__exit__(None, error, None)

    # Restoring

    def restore(self, step: int | None, receivers: Receivers, one_replica: bool = False) -> Restored | None:
        """With no `step`, the newest good one of either tier."""
        manager, started = self.manager, time.time()
        if one_replica and manager.options.checkpoint_restore_mode == "direct":
            manager.options = dataclasses.replace(manager.options, checkpoint_restore_mode="single_slice")
        with self._saving_may_fail():
            try:
                restored = manager.restore(step=step, items=receivers, surgery=Surgery(cast=True))
            except DamageError as error:
                if step is None:
                    raise
                raise DamageError(f"{error}\n{self._clear_the_way(step)}".strip()) from error
        if step is None:
            self.reload()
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

        def is_anothers(progress: object) -> bool:
            launch = lease.newest_launch(self.location)
            return self.manager.options.read_only and bool(launch and launch.is_alive)

        if self._channel.lead(f"looking at {self.location}", is_anothers):
            return (
                f"It was left in place, since another job has written here within "
                f"{lease.EXPIRY_SECONDS:.0f} s. A later start will set it aside."
            )
        moved = self._open(to_write=True).set_aside(damaged)
        logger.warning("The damaged step %d was set aside as %s.", damaged, moved)
        return f"It was set aside as {moved}, so the next start will find step {older[-1]}."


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
    return dataclasses.replace(flags, async_checkpointing=in_background)
