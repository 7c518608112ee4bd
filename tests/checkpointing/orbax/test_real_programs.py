"""The calls that Flax's guides, openpi and MaxText make of Orbax, and seeded random ones."""

import asyncio
import dataclasses
import functools
import json
import random

import flax.linen
import flax.struct
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import orbax_utils, train_state
from orbax.checkpoint import args

from tests.checkpointing.orbax.both import abstract, attempt, compare, names_in, ours, outline, state, stock

pytestmark = pytest.mark.slow

DENSE, ADAM, JSON = flax.linen.Dense(3), optax.adam(0.1), ocp.JsonCheckpointHandler()


def linen_state():
    params = DENSE.init(jax.random.key(0), jnp.ones(4))["params"]
    return train_state.TrainState.create(apply_fn=DENSE.apply, params=params, tx=ADAM)


@jax.jit
def linen_step(current):
    gradients = jax.grad(lambda params: jnp.sum(DENSE.apply({"params": params}, jnp.ones(4)) ** 2))
    return current.apply_gradients(grads=gradients(current.params))


def linen_guide(first, second, folder):
    """A `TrainState` beside a config and data, with the manager's older calls."""

    def opened(library):
        options = ocp.CheckpointManagerOptions(max_to_keep=2, create=True)
        return library.CheckpointManager(str(folder), ocp.PyTreeCheckpointer(), options)

    bundle = {"model": linen_state(), "config": {"widths": np.array([4, 3])}, "data": [jnp.ones(4)]}
    manager = opened(first)
    for step in range(3):
        bundle["model"] = linen_step(bundle["model"])
        manager.save(step, bundle, save_kwargs={"save_args": orbax_utils.save_args_from_target(bundle)})
    yield names_in(folder)
    manager = opened(second)
    yield manager.restore(manager.latest_step())
    empty = {"model": linen_state(), "config": {"widths": np.zeros(2)}, "data": [jnp.zeros(4)]}
    yield (restored := manager.restore(2, items=empty))
    yield linen_step(restored["model"])
    how = {"restore_args": orbax_utils.restore_args_from_target(empty)}
    yield manager.restore(1, items=empty, restore_kwargs=how)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x)))


def nnx_guide(first, second, folder):
    """A module's state with its random keys, into an abstract module; and as a plain dict."""
    model, batch = Network(nnx.Rngs(0)), jnp.arange(8.0).reshape(2, 4)
    model(batch)
    saved = nnx.state(model)
    with first.CheckpointManager(folder) as manager:
        plain = args.StandardSave(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
        manager.save(0, args=args.Composite(state=args.StandardSave(saved), plain=plain))
    yield model(batch)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Network(nnx.Rngs(1))))
    with second.CheckpointManager(folder) as manager:
        wanted = args.Composite(state=args.StandardRestore(shapes), plain=args.StandardRestore())
        restored = manager.restore(0, args=wanted)
    yield jax.tree.leaves(restored.state), restored.plain
    yield nnx.merge(graph, restored.state)(batch)


class Assets(ocp.AsyncCheckpointHandler):
    """Runs a function of the program's on its folder, and cannot restore."""

    def save(self, directory, args):
        if jax.process_index() == 0:
            args.write(directory)

    async def async_save(self, directory, args):
        return [
            ocp.future.CommitFutureAwaitingContractedSignals(asyncio.to_thread(self.save, directory, args))
        ]

    def restore(self, *given, **keywords):
        raise NotImplementedError


@args.register_with_handler(Assets, for_save=True)
@dataclasses.dataclass
class AssetsSave(args.CheckpointArgs):
    write: object


@args.register_with_handler(Assets, for_restore=True)
class AssetsRestore(args.CheckpointArgs):
    pass


@flax.struct.dataclass
class PolicyState:
    step: object
    params: object
    moments: object
    ema: object = None


def openpi(first, second, folder):
    """Named handlers with plain items, parameters apart from the rest, and a server that reads only those."""

    def opened(library):
        trees = {name: ocp.PyTreeCheckpointHandler() for name in ("train_state", "params")}
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, keep_period=2, create=False, async_options=ocp.AsyncOptions(timeout_secs=7200)
        )
        return library.CheckpointManager(folder, item_handlers={"assets": Assets(), **trees}, options=options)

    def write_statistics(directory):
        (directory / "robot").mkdir()
        (directory / "robot/statistics.json").write_text('{"mean": 1}')

    def parts(step):
        rest = PolicyState(jnp.array(step), {}, ADAM.init(state()["params"]))
        return {"train_state": rest, "params": {"params": state(step)["params"]}}

    folder.mkdir(parents=True)
    manager = opened(first)
    for step in (1, 2, 3):
        manager.save(step, {"assets": write_statistics, **parts(step)})
    manager.wait_until_finished()
    manager = opened(second)
    yield tuple(manager.all_steps())
    yield manager.restore(None, items=abstract(parts(0)))
    manager.save(4, {"assets": write_statistics, **parts(4)})
    manager.wait_until_finished()
    yield names_in(folder), json.loads((folder / "4/assets/robot/statistics.json").read_text())
    with ocp.PyTreeCheckpointer() as reader:
        shapes = {"params": reader.metadata(folder / "4/params").item_metadata["params"]}
        how = jax.tree.map(lambda _: ocp.ArrayRestoreArgs(restore_type=np.ndarray, dtype=np.float32), shapes)
        yield reader.restore(folder / "4/params", args.PyTreeRestore(shapes, how))


def maxtext_on_v0(first, second, folder):
    """Before it moved to v1: the state as `items` in zarr3, Grain as `iter`, policies and a logger."""
    entries = []

    class Logger(ocp.logging.AbstractLogger):
        def log_entry(self, entry):
            entries.append((entry["event_type"], entry["step"], sorted(entry)))

    def opened(library):
        policies = ocp.checkpoint_managers
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=policies.FixedIntervalPolicy(2), preservation_policy=policies.LatestN(2)
        )
        handlers = {"items": ocp.PyTreeCheckpointHandler(save_concurrent_gb=1, use_zarr3=True)}
        return library.CheckpointManager(
            folder, item_names=("items", "iter"), item_handlers=handlers, options=options, logger=Logger()
        )

    for library, last in ((first, 3), (second, 7)):
        manager, start = opened(library), 0
        current, data = (
            linen_step(linen_state()),
            iter(grain.MapDataset.range(99).shuffle(0).to_iter_dataset()),
        )
        if (latest := manager.latest_step()) is not None:
            shapes = abstract(current)
            how = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding), shapes)
            wanted = {
                "items": args.PyTreeRestore(shapes, how),
                "iter": grain.checkpoint.CheckpointRestore(data),
            }
            current, start = manager.restore(latest, args=args.Composite(**wanted))["items"], latest + 1
            yield outline(manager.item_metadata(latest)["items"])
        for step in range(start, last + 1):
            current = linen_step(current)
            yield next(data), current
            chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**31), current)
            tree = args.PyTreeSave(current, chunks, ocdbt_target_data_file_size=2**31)
            items = args.Composite(items=tree, iter=grain.checkpoint.CheckpointSave(data))
            yield manager.save(step, args=items, force=step == 7), manager.reached_preemption(step)
        manager.wait_until_finished()
    yield names_in(folder), entries


@pytest.mark.parametrize("program", [linen_guide, nnx_guide, openpi, maxtext_on_v0])
def test_the_program_sees_the_same(program, tmp_path):
    compare(program, tmp_path)


def random_calls(seed, first, second, folder):
    """Each time that it opens the folder, the other library takes its turn."""
    draw = random.Random(seed)
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=draw.choice([1, 2, 3]),
        max_to_keep=draw.choice([None, 1, 2, 3]),
        keep_period=draw.choice([None, 4]),
        best_fn=draw.choice([None, lambda metrics: metrics["score"]]),
        best_mode=draw.choice(["min", "max"]),
        keep_checkpoints_without_metrics=draw.random() < 0.5,
        step_prefix=draw.choice([None, "step"]),
        enable_async_checkpointing=draw.random() < 0.7,
    )
    step = 0
    for library in (first, second, first, second):
        with library.CheckpointManager(folder, options=options, item_handlers=JSON) as manager:
            for call in draw.choices(["save", "force", "restore", "delete", "reload"], [8, 2, 2, 1, 1], k=10):
                near = max(0, step - draw.randrange(4))
                metrics = draw.choice([None, *({"score": score} for score in range(4))])
                saved = args.JsonSave({"value": draw.random()})
                if call == "save":
                    step += draw.choice([0, 1, 1, 2])
                    yield (
                        call,
                        manager.should_save(step),
                        attempt(manager.save, step, args=saved, metrics=metrics),
                    )
                elif call == "force":
                    yield call, attempt(manager.save, near, args=saved, metrics=metrics, force=True)
                else:
                    manager.wait_until_finished()  # or what stock finds depends on timing
                    given = () if call == "reload" else (near,)
                    yield call, attempt(getattr(manager, call), *given), manager.metrics(near)
                    if call == "restore":  # or the next save would go on from the older step
                        attempt(manager.restore, max(manager.all_steps(), default=0))
                yield manager.all_steps(), manager.latest_step(), manager.best_step()
        yield names_in(folder)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_see_the_same(seed, tmp_path):
    pairs = {"in turns": (ours, stock) if seed % 2 else (stock, ours), "ours alone": (ours, ours)}
    compare(functools.partial(random_calls, seed), tmp_path, pairs)
