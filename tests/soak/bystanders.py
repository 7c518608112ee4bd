"""What the soak does beside a job that is running."""

import contextlib
import time

import numpy as np
import orbax.checkpoint as ocp
import psutil

from MaxText.checkpointing import StorageError
from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.checkpointing.run import lease
from MaxText.runtime.storage import locate
from tests.checkpointing.manager.front_ends import a_minute_later
from tests.ckpt.tool import ckpt_json


@contextlib.contextmanager
def suspended(launcher):
    """The launcher and all below it, as by `scontrol suspend`."""
    family = [root := psutil.Process(launcher), *root.children(recursive=True)]

    def tell_all(what):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                what(process)

    try:
        tell_all(psutil.Process.suspend)
        yield
    finally:
        tell_all(psutil.Process.resume)


def wait_for_a_save(checkpoints):
    """Until a step appears in the folder, which is then being written. A job that is not saving is let be."""
    run, deadline = locate(checkpoints), time.monotonic() + 5
    before = set(run.entries())
    while set(run.entries()) <= before and time.monotonic() < deadline:
        time.sleep(0.002)


def prune_as_if_silent(checkpoints):
    """Returns whether `prune` has taken the run over, which it does if a save was unfinished."""
    before = lease.Records(locate(checkpoints)).tickets
    with a_minute_later():
        ckpt_json("prune", checkpoints)
    return lease.Records(locate(checkpoints)).tickets != before


def evaluate(checkpoints):
    """As an Orbax program does, which does not say that it only reads."""
    wanted = ocp.args.PyTreeRestore({"step": np.zeros((), np.int32)}, partial_restore=True)
    with CheckpointManager(checkpoints) as reader:
        for _ in range(20):
            step = reader.latest_step()
            with contextlib.suppress(FileNotFoundError, StorageError):  # the job has just deleted it
                assert (
                    reader.restore(step, args=ocp.args.Composite(items=wanted))["items"]["step"] == step + 1
                )
                return
            reader.reload()
    raise AssertionError("No step could be read beside the job.")
