"""One training job for `test_model`, through the library or a stand-in, and what can interrupt it."""

import contextlib
import dataclasses
import re
import threading
import time
import uuid
from unittest import mock

import grain
import numpy as np
import orbax.checkpoint as ocp

from MaxText import checkpointing
from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.runtime.storage import DiskLocation
from tests.support.states import finite_noise

KEEP, KEEP_PERIOD, PERIOD = 2, 6, 2


@dataclasses.dataclass(eq=False)
class Saved:
    step: int
    serial: int
    loss: int | None = None
    is_damaged: bool = False
    cut_off: int | None = None
    """Of a local step: the durable save that never ended."""


def state_of(serial):
    """No two saves have one serial number."""
    return {"w": finite_noise((32,), seed=serial), "serial": np.array([serial], np.int32)}


def batches_from(first):
    """Batch N is the number N."""
    found = iter(grain.MapDataset.range(10**6).to_iter_dataset(grain.ReadOptions(0, 0)))
    found.set_state(found.get_state() | {"next_index": first})
    return found


class Library:
    def __init__(self, folder, local=None):
        flags = {
            "checkpoint_period": PERIOD,
            "max_num_checkpoints_to_keep": KEEP,
            "checkpoint_keep_period": KEEP_PERIOD,
            "checkpoint_keep_best": 1,
            "enable_autocheckpoint": False,
        }
        if local:
            flags |= {"local_checkpoint_period": 1, "local_checkpoint_directory": str(local)}
        options = checkpointing.Options(enable_emergency_checkpoint=bool(local), **flags)
        self.batches, self.saved_locally = batches_from(0), threading.Event()
        self.manager = checkpointing.CheckpointManager(folder, options, on_event=self.on_event)

    def on_event(self, event):
        if event.kind == "local_save":
            self.saved_locally.set()

    def restore(self, step=None):
        """Returns the step and its state, or None."""
        restored = self.manager.restore(state_of(0), self.batches, step)
        return restored and (restored.step, restored.state)

    def save(self, step, state, loss=0, force=False):
        self.saved_locally.clear()
        self.manager.save(step, state, self.batches, {"loss": loss}, force=force)


class StandIn:
    def __init__(self, folder, local=None):
        """Stand-ins of one process that name one folder are one job. So each gets a path of its own."""
        (link := folder.with_name(uuid.uuid4().hex)).symlink_to(folder)
        policy = ocp.checkpoint_managers.FixedIntervalPolicy(PERIOD)
        options = {"save_decision_policy": policy, "max_to_keep": KEEP, "keep_period": KEEP_PERIOD}
        self.batches = batches_from(0)
        self.manager = CheckpointManager(link, options=ocp.CheckpointManagerOptions(**options))

    def restore(self, step=None):
        if (step := self.manager.latest_step() if step is None else step) is None:
            return None
        state, data = ocp.args.StandardRestore(state_of(0)), grain.checkpoint.CheckpointRestore(self.batches)
        return step, self.manager.restore(step, args=ocp.args.Composite(items=state, iter=data))["items"]

    def save(self, step, state, loss=0, force=False):
        state, data = ocp.args.StandardSave(state), grain.checkpoint.CheckpointSave(self.batches)
        self.manager.save(step, args=ocp.args.Composite(items=state, iter=data), force=force)


def a_minute_later():
    """For this thread alone, so that to a command every job seems to have fallen silent."""
    now, thread = time.time, threading.current_thread()
    return mock.patch("time.time", side_effect=lambda: now() + 60 * (threading.current_thread() is thread))


class Suspension:
    """Holds up a save of `step` between its arrays and its metadata. With an `error`, it then fails."""

    def __init__(self, step):
        self.step, self.error = step, None
        self.reached, self.over = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def holding(self):
        create = DiskLocation.create

        def held(file, parts):
            is_in_step = re.search(rf"/{self.step}(\.orbax[^/]*)?/", file.path)
            if is_in_step and not re.search("_launches|_UNFINISHED|ocdbt.process_|iter/process_", file.path):
                self.reached.set()
                assert self.over.wait(120)
                if self.error:
                    raise self.error
            create(file, parts)

        with mock.patch.object(DiskLocation, "create", held):
            try:
                yield self
            finally:
                self.over.set()
