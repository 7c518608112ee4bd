"""A program written for Orbax, which knows nothing of this package. Files tell it when to fail."""

import argparse
import os
import pathlib
import sys
import time

os.environ["JAX_ENABLE_X64"] = "1"  # which JAX reads when it is imported

import jax
import numpy as np
from orbax.checkpoint import CheckpointManager, CheckpointManagerOptions, args

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--every", type=int, default=5)
parser.add_argument("--joins", action="store_true")
flags = parser.parse_args()
if flags.joins:
    jax.distributed.initialize()


def is_told(what):
    """Once, by a file."""
    file = pathlib.Path(f"{what}.{jax.process_index()}")
    return file.exists() and (file.unlink() or True)


options = CheckpointManagerOptions(save_interval_steps=flags.every, max_to_keep=3)
manager = CheckpointManager(os.path.abspath("run"), options=options)
state, start = {"sum": np.zeros(64), "x64": np.array(jax.config.jax_enable_x64)}, 0
if (latest := manager.latest_step()) is not None:
    assert manager.metadata(latest).custom_metadata == {"step": latest}
    state, start = manager.restore(latest, args=args.StandardRestore(state)), latest + 1
print("begins at", start, __name__, sys.argv[0], jax.config.jax_enable_x64, jax.process_count())
for step in range(start, flags.steps):
    state["sum"] = state["sum"] + np.arange(64) * step + 0.5
    time.sleep(0.01)
    if is_told(f"hang-at-{step}"):
        time.sleep(1000)
    if is_told(f"die-at-{step}"):
        manager.wait_until_finished()
        os.kill(os.getpid(), 9)
    if is_told(f"raise-at-{step}"):
        raise ZeroDivisionError("its own")
    if is_told(f"exit-at-{step}"):
        sys.exit(3)
    manager.save(step, args=args.StandardSave(state), custom_metadata={"step": step})
    print("trained", step)
manager.close()
print("ends with", state["sum"].sum())
