"""Taking snapshots and writing them in the background, to the run's folder and to the local tier."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal

import jax
import numpy as np

from ...runtime import threads
from ...runtime.agreement import Channel
from ...runtime.errors import StallError, StorageError, UsageError
from ...runtime.gc_pause import collector_paused
from ...runtime.log import format_bytes, logger
from ..arrays import tree
from ..arrays.sharding_checks import validate
from ..directory.lease import Lineage
from ..format import iterator_state as data_position
from ..format.iterator_state import DataIterator
from ..format.manifest import Manifest
from ..options import Options
from ..restoring.step_reader import Restored
from ..saving import plan as save_plan
from ..saving.snapshot import Snapshot
from ..saving.step_writer import Draft
from ..tiers.durable import ClaimedRun
from ..tiers.local import LocalStep, LocalTier

_LIBRARIES = ("maxtext-checkpointing", "jax", "jaxlib", "orbax-checkpoint", "tensorstore", "grain", "numpy")


@dataclasses.dataclass(frozen=True)
class Event:
    """A save that was committed, or a restore that succeeded."""

    kind: Literal["save", "local_save", "restore"]
    step: int
    nbytes: int
    pause_seconds: float
    """How long the training loop stood still, waiting for the previous save included."""
    seconds: float


@dataclasses.dataclass(frozen=True)
class Contents:
    """What the caller passed to `save`."""

    step: int
    state: Any
    data_iterator: DataIterator | None
    metrics: Mapping[str, Any] | None
    metadata: Any


class _Lane:
    """One save at a time, in the background, with a channel of its own."""

    def __init__(self, timeout: float) -> None:
        self.channel = Channel(timeout)
        self.task: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self.task is not None and not self.task.done()

    def start(self, write: Callable[[Channel], None]) -> None:
        self.task = threads.submit(write, self.channel)

    def finish(self) -> None:
        """Waits for the save, and raises its error, once."""
        if self.task is not None:
            error = self.task.exception()
            self.task = None
            if error:
                raise error


class Saver:
    """The two tiers have separate lanes, so that a slow save to the run's folder never delays a local one."""

    def __init__(
        self,
        channel: Channel,
        run: ClaimedRun,
        options: Options,
        config: Any,
        report: Callable[[Event], None],
    ) -> None:
        self._channel, self.run, self._options = channel, run, options
        self._config, self._report = config, report
        self.local = LocalTier(options, run.folder.location) if options.enable_emergency_checkpoint else None
        self._durable_lane = _Lane(options.checkpoint_timeout_seconds)
        self._local_lane = _Lane(options.checkpoint_timeout_seconds)
        self._resumed: Restored | None = None
        self._at_hand: int | None = None  # the step that the caller is known to have: restored, or saved last
        self._last_local: int | None = None
        self._versions = _versions()
        threads.keep_spare(8)

    @property
    def busy(self) -> bool:
        return self._durable_lane.busy

    def resumed(self, restored: Restored, local_step: LocalStep | None) -> None:
        self._resumed = dataclasses.replace(restored, state=None)
        self._at_hand = self._last_local = restored.step
        if self.local:
            self.local.complete = local_step

    def lineage(self) -> Lineage:
        """Once this launch saves, only the older local steps that it built on stay valid."""
        if not self._options.enable_emergency_checkpoint:
            return {}
        manifest = self._resumed.manifest if self._resumed else None
        return ({manifest.launch_id: manifest.step} if manifest else {}) | {self.run.folder.launch_id: None}

    def save(self, contents: Contents) -> bool:
        started, step = time.perf_counter(), contents.step
        with self._channel.preparing(f"saving step {step}"):
            self._durable_lane.finish()
            self.run.raise_if_superseded()
            if step == self._at_hand and step in self.run.steps:
                return False
            if self.run.steps and step <= self.run.steps[-1]:
                raise UsageError(
                    f"Step {step} cannot be saved: {self.run.folder.location} already goes up to step "
                    f"{self.run.steps[-1]}. Restore that step first, or set the later ones aside with "
                    "`python -m MaxText.ckpt rewind`, or use another folder."
                )
            flat, draft = self._draft(contents, local=False)
        validate(self._channel, flat, self._options, step)
        self._at_hand = step
        finished = self._stopwatch("save", draft, started)

        def write(channel: Channel) -> None:
            self._announce_lineage(channel)
            self.run.save(channel, draft, finished)

        self._durable_lane.start(write)
        if not self._options.async_checkpointing:
            self._durable_lane.finish()
        return True

    def is_due_locally(self, step: int) -> bool:
        return (
            bool(self.local)
            and step % self._options.local_checkpoint_period == 0
            and step != self._last_local
        )

    def save_locally(self, contents: Contents) -> None:
        started, step = time.perf_counter(), contents.step
        if not self.is_due_locally(step):
            return
        self._finish_local()
        if not (local := self.local):
            return
        with self._channel.preparing(f"saving step {step} locally"):
            flat, draft = self._draft(contents, local=True)
        validate(self._channel, flat, self._options, step)
        self._last_local = step
        finished = self._stopwatch("local_save", draft, started)

        def write(channel: Channel) -> None:
            self._announce_lineage(channel)
            if local.write(channel, draft):
                finished()

        self._local_lane.start(write)
        if not self._options.async_checkpointing:
            self._finish_local()

    def poll(self) -> None:
        """Raises what the background has found, without waiting."""
        if not self._durable_lane.busy:
            self._durable_lane.finish()
        self.run.raise_if_superseded()

    def wait(self) -> None:
        self._finish_local()
        self._durable_lane.finish()

    @contextlib.contextmanager
    def tolerating_local_stall(self) -> Iterator[None]:
        """A local disk that hangs costs the tier, not the job. One that merely fails is tried again."""
        try:
            yield
        except StallError as error:
            logger.warning("%s This launch goes on without the local tier.", error)
            self.local = None

    def _finish_local(self) -> None:
        try:
            with self.tolerating_local_stall():
                self._local_lane.finish()
        except StorageError as error:
            logger.warning("A local save was skipped. %s", error)

    def _announce_lineage(self, channel: Channel) -> None:
        def announce(_: object) -> None:
            self.run.raise_if_superseded()
            self.run.set_lineage(self.lineage())

        channel.lead("recording this launch", announce)

    @collector_paused()
    def _draft(self, contents: Contents, local: bool) -> tuple[tree.FlatTree, Draft]:
        flat = tree.flatten(contents.state)
        iterator = contents.data_iterator
        data_state = [] if iterator is None else [data_position.to_json(iterator.get_state())]
        metrics, metadata = as_json("metrics", contents.metrics), as_json("metadata", contents.metadata)
        options, writers = self._options, self.local.writers if local and self.local else None
        in_bucket = self.run.folder.location.is_bucket and not local
        limit = save_plan.chunk_limit(flat.nbytes, in_bucket, options.memory_cap)
        snapshot = Snapshot(flat, self._channel.members, limit, options.checkpoint_device_snapshot, writers)
        meshes = (
            sharding.mesh
            for sharding in snapshot.shardings
            if isinstance(sharding, jax.sharding.NamedSharding)
        )
        manifest = Manifest(
            step=contents.step,
            time=time.time(),
            run_id=self.run.run_id,
            launch_id=self.run.folder.launch_id,
            resumed_from=self._resumed.step if self._resumed else None,
            previous_step=self.run.steps[-1] if self.run.steps else None,
            metrics=metrics,
            metadata=metadata,
            config=self._config,
            mesh=next(({str(axis): size for axis, size in mesh.shape.items()} for mesh in meshes), None),
            process_count=self._channel.process_count,
            versions=self._versions,
            use_ocdbt=self.run.use_ocdbt,
            compressed=options.checkpoint_compression,
            leaves=snapshot.leaves,
        )
        return flat, Draft(manifest, snapshot, data_state)

    def _stopwatch(
        self, kind: Literal["save", "local_save"], draft: Draft, started: float
    ) -> Callable[[], None]:
        """Ends the pause, and returns what to call at the commit."""
        step, nbytes = draft.manifest.step, sum(leaf.nbytes for leaf in draft.manifest.leaves)
        pause = time.perf_counter() - started

        def finished() -> None:
            seconds = time.perf_counter() - started
            event = Event(
                kind, step, nbytes, pause if self._options.async_checkpointing else seconds, seconds
            )
            where = "locally" if kind == "local_save" else f"to {self.run.folder.location}"
            sizes = f"{format_bytes(nbytes)}, pause {event.pause_seconds:.3f} s, total {seconds:.2f} s"
            logger.info("Saved step %d %s (%s).", step, where, sizes)
            try:
                self._report(event)
            except Exception:  # to raise it here would take this process alone out of the save's last phase
                logger.exception("on_event failed.")

        return finished


def as_json(name: str, value: Any) -> Any:
    """A copy in plain JSON. Paths become strings, and arrays numbers or lists."""

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, np.generic | np.ndarray | jax.Array):
            return item.tolist()
        if isinstance(item, Mapping):
            return dict(item)
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError) as error:
        raise UsageError(f"`{name}` must be JSON, but {error}.") from None


@functools.cache
def _versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {name: package.version for name, package in zip(_LIBRARIES, found, strict=True) if package}
