"""The loop, in this process, around a step that only counts."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

from MaxText import checkpointing, model, pyconfig
from MaxText.runtime.job.agreement import Channel
from MaxText.training import job, loop
from MaxText.training.metrics import Metrics
from tests.support.training import Run


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Returns the run, with `events`. The three functions give a step's metrics from its number.

    `by_batch` gives the loss from the step's input tokens instead. A flag that is None is left out.
    """

    def train(
        loss=float, grad_norm=float, eval_loss=float, by_batch=None, folder=tmp_path, devices=None, **flags
    ):
        run = Run(folder, **flags)
        run.events = events = []

        def train_step(state, batch):
            events.append(("dispatch", step := int(state["step"])))
            metrics = dict.fromkeys(model.METRICS, 1.0)
            metrics |= {"learning/loss": loss(step), "learning/grad_norm": grad_norm(step)}
            metrics["learning/total_weights"] = jnp.count_nonzero(batch["targets_segmentation"])
            if by_batch:
                metrics["learning/loss"] = by_batch(batch["inputs"])
            return state | {"step": state["step"] + 1}, jax.tree.map(jnp.float32, metrics)

        def eval_step(params, batch):
            return eval_loss(max(step for kind, step in events if kind == "dispatch")), 1

        def create_state(config, mesh, params):
            return jax.tree.map(
                lambda x: jax.device_put(
                    jnp.zeros(x.shape, x.dtype) + config.init_weights_seed * (x.ndim > 0), x.sharding
                ),
                model.abstract_state(config, mesh),
            )

        def record_step(self, step, *others, original=Metrics.record_step):
            events.append(("record", step))
            original(self, step, *others)

        with monkeypatch.context() as patch, checkpointing.Watchdog() as watch:
            patch.setattr(model, "compile_train_step", lambda *_: train_step)
            patch.setattr(model, "make_eval_step", lambda *_: eval_step)
            patch.setattr(model, "create_state", create_state)
            patch.setattr(Metrics, "record_step", record_step)
            patch.setattr(job, "mesh_of", functools.partial(job.mesh_of, devices=jax.devices()[:devices]))
            run.error = None
            with contextlib.ExitStack() as stack:
                try:
                    settings = pyconfig.read_settings(run.arguments(), {})
                    job.set_up_and_train(settings, loop.train, watch, Channel(60), stack, stack)
                except Exception as error:  # which the watch would end this process for
                    run.error = error
        return run

    return train
