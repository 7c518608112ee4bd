"""Our functions, in the place of MaxText's. Whatever depends on the model is still done by its own."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from orbax.checkpoint import v1 as ocp

from ..checkpointing import Options, Trouble, open_checkpoint, orbax
from ..checkpointing.orbax import internals
from ..convert import layouts
from ..runtime.errors import UsageError
from ..runtime.log import logger
from ..runtime.storage import locate
from . import data_position, flags, stored_state
from .checkpointer import STATE, Checkpointer, NothingSavedError
from .job import Job

Original = Callable[..., Any]


def install(theirs: types.SimpleNamespace) -> None:
    """`theirs` is what `interface.import_maxtext` returns."""
    ours = _Replacements(theirs)
    for module, name, replacement in (
        (theirs.pyconfig, "_prepare_for_pydantic", ours.take_flags),
        (theirs.train, "run", ours.run),
        (theirs.train, "training_loop_iteration", ours.iterate),
        (theirs.train_utils, "create_checkpoint_manager", ours.create_manager),
        (theirs.train_utils, "create_rampup_manager", ours.create_rampup),
        (theirs.checkpointing, "load_state_if_possible", ours.load_state),
        (theirs.checkpointing, "_should_save_checkpoint_at_step", ours.should_save),
        (theirs.checkpointing, "reached_preemption", ours.reached_preemption),
        (theirs.data_loader, "loader_exception_guard", ours.loading_batch),
    ):
        setattr(module, name, functools.partial(replacement, getattr(module, name)))
    training = _Overlay(ocp.training, Checkpointer=Checkpointer)
    for module in (theirs.checkpointing, theirs.spmd_diloco_checkpointing):
        module.ocp = _Overlay(ocp, load=ours.load_from_path, training=training)


class _Overlay:
    """A module or a config with a few other members, for one user. The original stays as it is."""

    def __init__(self, module: Any, **members: Any) -> None:
        vars(self).update(members, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _FinishedError(Exception):
    """Leads out of MaxText's start-up, which would call a finished run an error."""


class _Replacements:
    """In the order of MaxText's calls. Each takes the function that it replaces, and then its arguments."""

    def __init__(self, theirs: types.SimpleNamespace) -> None:
        self._theirs, self._job = theirs, Job()
        self._own_flags: dict[str, Any] = {}
        self._options, self._own = Options(), flags.Own()
        self._config: Any = None
        self._manager: Checkpointer | None = None
        self._move_rampup: Callable[[int], None] = lambda step: None

    def take_flags(self, original: Original, raw_keys: dict[str, Any], config_class: Any) -> Any:
        """This comes before MaxText joins the job, or waits for a service."""
        with _refusing():
            keys, own = flags.split(raw_keys, config_class.model_fields)
        self._own_flags |= own
        return original(keys, config_class)

    def run(self, original: Original, config: Any, *args: Any, **keywords: Any) -> None:
        with _refusing():
            self._options = orbax.supervision.present.applied_to(flags.options(config, self._own_flags))
            self._config, self._own = config, flags.own(self._own_flags)
            data_position.check(config, self._own.allow_fresh_data, bool(self._own.max_rollbacks))
            if self._own.max_rollbacks and not self._options.enable_checkpointing:
                raise UsageError("max_rollbacks needs enable_checkpointing=true.")
        loop = functools.partial(original, config, *args, **keywords)
        self._job.run(lambda: self._train(loop), self._options, self._own.step_timeout_seconds)

    def _train(self, loop: Callable[[], None]) -> None:
        while True:
            self._job.starting_up()
            try:
                loop()
                if self._manager and self._manager.judge:
                    self._manager.judge.judge()
                return
            except _FinishedError as finished:
                logger.info("%s", finished)
                return
            except Trouble as trouble:
                assert self._manager
                self._job.starting_up()
                self._manager.roll_back(trouble)
            gc.collect()  # The state must leave the devices, and the data its workers, before others come.

    def create_manager(self, original: Original, config: Any, mesh: Any, init_state_fn: Any) -> Any:
        if self._manager or not self._options.enable_checkpointing:
            return self._manager
        if not config.checkpoint_dir:
            raise UsageError("Checkpoints need a run_name and a base_output_directory, or a checkpoint_dir.")
        cloud_logger = self._theirs.checkpointing.setup_checkpoint_logger(config)
        manager = Checkpointer(config, mesh, self._options, cloud_logger, self._own.allow_partial_restore)
        self._manager = self._job.resources.enter_context(manager)
        return manager

    def create_rampup(self, original: Original, config: Any, checkpoint_manager: Any) -> Any:
        """MaxText sets its growing batch size by the newest step, before we know which one is good."""
        rampup = original(config, None)

        def move(step: int) -> None:
            resumed = types.SimpleNamespace(latest=types.SimpleNamespace(step=step))
            rampup.__dict__.update(vars(original(config, resumed)))

        if rampup is not None:
            self._move_rampup = move
        return rampup

    def load_state(self, original: Original, *args: Any, **keywords: Any) -> tuple[Any, Any]:
        given = inspect.signature(original).bind(*args, **keywords).arguments
        manager, iterator = given["checkpoint_manager"], given["data_iterator"]
        config, allow_fresh = self._config, self._own.allow_fresh_data
        position = data_position.DataPosition(config, iterator, self._theirs.grain_utility, allow_fresh)
        if not isinstance(manager, Checkpointer):
            return self._start(original, given, position)
        newest = max((each.step for each in manager.checkpoints), default=0)  # MaxText only logs it
        manager.position = dataclasses.replace(position, newest=locate(config.checkpoint_dir) / str(newest))
        try:
            restored, params = original(**given | {"data_iterator": None, "step": newest})
        except NothingSavedError:
            restored = None
        if manager.resumed_step is None:  # outside the `except`, or each later error would be chained to it
            return self._start(original, given | {"checkpoint_manager": None}, position)
        self._move_rampup(manager.resumed_step)
        if manager.lacks_last_step:
            save = self._theirs.checkpointing.save_checkpoint
            save(manager, manager.resumed_step, restored[STATE], config, iterator)
        if (done := manager.resumed_step + 1) >= config.steps:
            raise _FinishedError(f"Nothing to do: {done} steps are done, and steps={config.steps}.")
        return restored, params

    def _start(self, original: Original, given: dict[str, Any], position: data_position.DataPosition) -> Any:
        """A new run. From a full state MaxText takes the step's number, but not its place in the data."""
        path, config = given["load_full_state_from_path"], self._config
        continues = path and not config.load_parameters_path and config.source_checkpoint_layout == "orbax"
        source = open_checkpoint(path) if continues and not position.allow_fresh else None
        if source and (wanted := position.to_load(source)):
            orbax.load_checkpointables(str(source.location), wanted, flags=self._options)
        return original(**given)

    def load_from_path(self, path: Any, abstract: Any = None, **keywords: Any) -> Any:
        """For `ocp.load`. Safetensors files are no checkpoints of ours, and stay with Orbax."""
        if internals.get_context().checkpoint_layout is ocp.options.CheckpointLayout.SAFETENSORS:
            return ocp.load(path, abstract, **keywords)
        source = open_checkpoint(str(path))
        if not self._own.allow_partial_restore:
            stored_state.require_same_leaves(source, abstract, bool(self._config.load_parameters_path))
        interleaves = stored_state.needs_interleaving(source, self._config)
        state = orbax.load(str(source.location), abstract, flags=self._options, **keywords)
        if not interleaves:
            return state
        logger.info("Reordering query and key features from our pairing to MaxText's llama3.1.")
        return layouts.reorder_heads(layouts.interleave, state)

    def iterate(
        self,
        original: Original,
        on_devices: dict[str, Any],
        loop: dict[str, Any],
        *args: Any,
        **keywords: Any,
    ) -> Any:
        if self._manager and not self._manager.judge:
            judge = self._manager.begin_judging(self._config, self._own, on_devices["mesh"])
            for name in [x for x in on_devices if x.startswith("p_train_step") and on_devices[x] is not None]:
                on_devices[name] = judge.following(on_devices[name], lambda: loop["step"])
            if judge.stops_at_nan:  # MaxText's own check would end the process before any rollback.
                unchecked = _Overlay(self._config, abort_on_nan_loss=False, abort_on_inf_loss=False)
                loop["metric_logger_instance"].config = unchecked
        metrics = original(on_devices, loop, *args, **keywords)
        self._job.watchdog.pulse(f"the work after step {loop['step']}")
        return metrics

    def loading_batch(self, original: Original, config: Any) -> Any:
        return self._job.loading_batch(config, original)

    def should_save(self, original: Original, manager: Checkpointer, step: int, _: Any, force: bool) -> bool:
        """MaxText would ask only at its own periods, and so miss the clock and `maxtext-ckpt save-now`."""
        is_due = manager.reached_preemption(step) | manager.should_save(step) | force
        if manager.judge:
            manager.judge.judge(until=step if is_due else step - 1)
        return is_due

    def reached_preemption(self, original: Original, manager: Checkpointer, step: int) -> bool:
        return manager.reached_preemption(step)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Every process has the same flags, so each leaves by itself."""
    try:
        yield
    except UsageError as error:
        logger.error("%s", error)
        sys.exit(error.exit_status)
