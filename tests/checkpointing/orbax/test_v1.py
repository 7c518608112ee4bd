"""Programs for Orbax's v1 `Checkpointer` see the same on the stand-in, and each resumes the other."""

import dataclasses
import threading

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from tests.checkpointing.orbax.both import abstract, attempt, compare, names_in, outline, state
from tests.support.states import mesh_of

pytestmark = pytest.mark.slow
saving, keeping = ocp.training.save_decision_policies, ocp.training.preservation_policies
programs = []


def program(function):
    programs.append(function)
    return function


def listed(checkpointer):
    return [(each.step, each.path.name, each.metrics) for each in checkpointer.checkpoints]


@program
def a_state(first, second, folder):
    tree = {**state(), "name": "run", "key": jax.random.key(3)}
    with first.Checkpointer(folder, custom_metadata={"run": "a"}) as checkpointer:
        yield checkpointer.latest, attempt(checkpointer.load)
        response, done = checkpointer.save_async(3, tree, custom_metadata={"at": 3}), threading.Event()
        response.on_complete(lambda saved: done.set())
        yield response.result(), done.wait(60), checkpointer.is_saving_in_progress()
    with second.Checkpointer(folder) as checkpointer:
        yield checkpointer.load()
        yield checkpointer.load(3, tree)
        yield checkpointer.load(checkpointer.latest, abstract(tree))
        described = checkpointer.metadata()
        yield described.step, described.custom_metadata, outline(described.metadata)
        yield checkpointer.load(3, described.metadata)
        yield checkpointer.root_metadata().custom_metadata
        other, rows = abstract(tree), jax.NamedSharding(mesh_of((4,)), jax.P("x"))
        other["params"]["w"] = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=rows)
        other["params"]["half"] = ocp.PLACEHOLDER
        other["optimizer"][0].mean = jax.ShapeDtypeStruct((8,), jnp.float16, sharding=rows)
        other |= {"host": [np.ndarray, float], "name": str}
        yield checkpointer.load(3, other)
        yield checkpointer.load(3, other | {"host": [np.zeros(1, np.int8), 0]})
        other["params"]["w"] = jax.ShapeDtypeStruct((4, 12), jnp.float32, sharding=rows)
        yield isinstance(attempt(checkpointer.load, 3, other), str)
        context = ocp.Context()
        context.array.loading.enable_padding_and_truncation = True
        with context:
            yield checkpointer.load(3, other)
        yield attempt(checkpointer.load, 4), attempt(checkpointer.load, 3, checkpointable_name="other")


@program
def a_part_of_a_state_by_step_and_by_path(first, second, folder):
    context = ocp.Context()
    context.array.saving.storage_options.dtype = np.dtype(np.float16)
    with first.Checkpointer(folder, context=context) as checkpointer:
        checkpointer.save(0, {"a": jnp.arange(4.0), "b": {"c": jnp.ones(2)}}, checkpointable_name="items")
    part, partial = {"b": {"c": jnp.zeros(2)}, "new": jnp.array(7)}, ocp.Context()
    partial.pytree.loading.partial_load = True
    with second.Checkpointer(folder, context=partial) as checkpointer:
        yield checkpointer.load(0, part, checkpointable_name="items")
    yield attempt(second.load, folder / "0", part, checkpointable_name="items")
    yield second.load(folder / "0")
    with partial:
        yield second.load(folder / "0", part, checkpointable_name="items")
        yield second.load_checkpointables(folder / "0", {"items": part})


@dataclasses.dataclass
class Counter:
    count: int = 0

    async def save(self, directory):
        async def write(count):
            path = await directory.await_creation()
            (path / f"count_{jax.process_index()}").write_text(str(count))

        return write(self.count)

    async def load(self, directory):
        async def read():
            self.count = int((directory / f"count_{jax.process_index()}").read_text())

        return read()


@dataclasses.dataclass
class Point:
    x: int = 0


class Points:
    async def save(self, directory, checkpointable):
        return await Counter(checkpointable.x).save(directory)

    async def load(self, directory, abstract_checkpointable=None):
        async def read():
            await (await (counter := Counter()).load(directory))
            return Point(counter.count)

        return read()

    async def metadata(self, directory):
        return "a point"

    def is_handleable(self, checkpointable):
        return isinstance(checkpointable, Point)

    def is_abstract_handleable(self, abstract_checkpointable):
        return isinstance(abstract_checkpointable, Point)


@program
def checkpointables_of_all_kinds(first, second, folder):
    def batches():
        return iter(grain.MapDataset.range(50).shuffle(1).to_iter_dataset())

    context = ocp.Context()
    context.checkpointables.registry = ocp.handlers.local_registry().add(Points)
    with first.Checkpointer(folder, context=context) as checkpointer:
        data, counter = batches(), Counter(4)
        yield next(data)
        items = {"state": state(), "notes": {"a": None}, "data": data, "counter": counter, "point": Point(2)}
        checkpointer.save_checkpointables_async(0, items, metrics={"loss": 1.5})
        counter.count += 1
        yield next(data)
    with second.Checkpointer(folder, context=context) as checkpointer:
        data, counter = batches(), Counter()
        loaded = checkpointer.load_checkpointables(0, {"data": data, "counter": counter, "point": Point()})
        yield loaded["data"] is data, next(data), loaded["counter"] is counter, counter, loaded["point"]
        yield checkpointer.load_checkpointables(0, {"notes": None, "state": None, "point": None})
        described = checkpointer.checkpointables_metadata()
        yield sorted(described.metadata), described.metadata["point"], described.metrics


@program
def policies_deleting_and_overwriting(first, second, folder):
    keywords = {
        "save_decision_policy": saving.FixedIntervalPolicy(2),
        "preservation_policy": keeping.AnyPreservationPolicy(
            [keeping.LatestN(2), keeping.BestN(get_metric_fn=lambda metrics: -metrics["loss"], n=1)]
        ),
        "step_name_format": ocp.path.step.standard_name_format(
            step_prefix="step", step_format_fixed_length=3
        ),
    }

    def save(step, **more):
        return attempt(checkpointer.save, step, {"x": step}, metrics={"loss": abs(step - 2)}, **more)

    with first.Checkpointer(folder, **keywords) as checkpointer:
        yield [(checkpointer.should_save(step), save(step)) for step in range(7)], listed(checkpointer)
    with second.Checkpointer(folder, **keywords) as checkpointer:
        yield listed(checkpointer), save(6), save(5), save(7, force=True), listed(checkpointer)
        yield checkpointer.save(7, {"x": -1}, overwrite=True, force=True), checkpointer.load(7)
        yield checkpointer.delete(6), attempt(checkpointer.delete, 6), checkpointer.delete(6, missing_ok=True)
        yield checkpointer.delete_async(checkpointer.latest).result(), listed(checkpointer)
        yield attempt(checkpointer.save_checkpointables, 8, {})
        yield attempt(checkpointer.save_checkpointables, 8, {"metrics": {"a": 1}})
        yield attempt(checkpointer.save, 8, {"a": object()})
    yield names_in(folder)


@pytest.mark.parametrize("program", programs)
def test_the_program_sees_the_same(program, tmp_path):
    compare(program, tmp_path)
