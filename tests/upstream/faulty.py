"""MaxText.upstream, with faults. Each file STEP.KIND[.ANYTHING] in the folder faultsPROCESS counts once."""

import functools
import os
import pathlib
import runpy
import signal
import threading

import jax
import jax.numpy as jnp
from maxtext.trainers.pre_train import train

iterate = train.training_loop_iteration


def spoil(leaf):
    return leaf * jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


@functools.wraps(iterate)
def faulty(on_devices, loop, *args, **keywords):
    for file in sorted(pathlib.Path(f"faults{jax.process_index()}").glob(f"{loop['step']}.*"))[:1]:
        kind = file.name.split(".")[1]
        file.unlink()
        if kind == "nan":
            on_devices["state"] = jax.tree.map(spoil, on_devices["state"])
        elif kind == "hang":
            threading.Event().wait()
        else:
            loop["checkpoint_manager"].wait()
            os.kill(os.getpid(), signal.Signals[kind])
    return iterate(on_devices, loop, *args, **keywords)


train.training_loop_iteration = faulty
runpy.run_module("MaxText.upstream", run_name="__main__")
