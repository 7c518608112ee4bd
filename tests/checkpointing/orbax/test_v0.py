"""Programs for Orbax's `CheckpointManager` see the same on the stand-in, and each resumes the other."""

import dataclasses
import datetime
import fractions
import json

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import CheckpointManagerOptions as Options
from orbax.checkpoint import args

from tests.checkpointing.orbax.both import abstract, attempt, compare, names_in, outline, state
from tests.support.states import mesh_of

pytestmark = pytest.mark.slow
programs = []


def program(function):
    programs.append(function)
    return function


def sharding(shape, *spec):
    return jax.sharding.NamedSharding(mesh_of(shape), jax.sharding.PartitionSpec(*spec))


def small(step):
    return args.JsonSave({"step": step})


@program
def standard_args(first, second, folder):
    with first.CheckpointManager(folder) as manager:
        yield manager.latest_step(), manager.all_steps(), attempt(manager.restore, None)
        yield manager.save(0, args=args.StandardSave(state(), custom_metadata={"of": "tree"}))
        manager.wait_until_finished()
        yield manager.restore(0)
    with second.CheckpointManager(folder) as manager:

        def restore(target, **keywords):
            return attempt(manager.restore, 0, args=args.StandardRestore(target, **keywords))

        yield manager.restore(None)
        yield restore(state(1))
        yield restore(abstract(state(1)))
        yield restore(jax.tree.map(ocp.utils.to_shape_dtype_struct, manager.item_metadata(0)))
        yield outline(manager.item_metadata(0)), manager.item_metadata(0).custom_metadata
        yield restore(jax.tree.map(ocp.utils.to_shape_dtype_struct, state(1)))
        other = abstract(state())
        other["params"]["w"] = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=sharding((4,), None, "x"))
        other["params"]["half"] = jax.ShapeDtypeStruct((8,), jnp.bfloat16)
        other["optimizer"][0].mean = jnp.zeros(8, jnp.float16)
        other["optimizer"][0].count = jnp.array(0)
        other["host"] = [np.zeros(1, np.float32), 0]
        yield restore(other)
        other["params"]["w"] = jax.ShapeDtypeStruct((4, 12), jnp.float32, sharding=sharding((4,), "x"))
        yield restore(other)
        yield restore(other, strict=False)
        yield restore({"params": state()["params"]})
        yield restore({**state(), "new": 1})
        yield attempt(manager.restore, 5, args=args.StandardRestore(state()))


@program
def pytree_args(first, second, folder):
    tree = {**state(), "name": "run", "key": jax.random.key(3)}
    save_args = jax.tree.map(lambda _: ocp.SaveArgs(), tree)
    save_args["optimizer"][0].mean = ocp.SaveArgs(dtype=np.dtype(np.float16))
    with first.CheckpointManager(folder) as manager:
        manager.save(0, args=args.PyTreeSave(tree, save_args))
    with second.CheckpointManager(folder) as manager:

        def restore(*given, **keywords):
            return attempt(manager.restore, 0, args=args.PyTreeRestore(*given, **keywords))

        yield restore()
        yield restore(tree)
        how = ocp.checkpoint_utils.construct_restore_args(tree)
        yield restore(tree, how)
        yield restore(abstract(tree), how)
        how["params"]["w"] = ocp.ArrayRestoreArgs(mesh=mesh_of((4,)), mesh_axes=jax.P("x"))
        how["params"]["half"] = ocp.RestoreArgs(np.ndarray, dtype=np.float32)
        how["host"] = [ocp.ArrayRestoreArgs(sharding=sharding((2,)), dtype=jnp.int32), ocp.RestoreArgs(int)]
        yield restore(tree, how)
        part, part_how = {"params": tree["params"]}, {"params": how["params"]}
        yield restore(part, part_how)
        yield restore(part, part_how, partial_restore=True)
        yield restore(part, part_how, transforms={})
        yield restore(part | {"new": 7}, part_how | {"new": ocp.RestoreArgs()}, partial_restore=True)
        yield restore(tree | {"params": {"w": ocp.PLACEHOLDER, "half": tree["params"]["half"]}})
        renamed = {"v": ocp.Transform(original_key="params/w")}
        yield restore({"v": 0}, {"v": how["params"]["w"]}, transforms=renamed)


@program
def several_items_of_all_kinds(first, second, folder):
    generator = np.random.RandomState(1)
    items = args.Composite(
        state=args.StandardSave(state()),
        notes=args.JsonSave({"epoch": [1, 2]}),
        array=args.ArraySave(state()["params"]["w"]),
        number=args.ArraySave(4),
        key=args.JaxRandomKeySave(jax.random.key(5)),
        generator=args.NumpyRandomKeySave(generator.get_state()),
    )
    with first.CheckpointManager(folder, metadata={"run": "a"}) as manager:
        yield manager.save(1, args=items, custom_metadata={"at": 1})
        yield attempt(manager.save, 2, args=small(2))
    with second.CheckpointManager(folder, metadata={"run": "b"}) as manager:
        yield manager.restore(1)
        how = ocp.ArrayRestoreArgs(sharding=sharding((2,), "x"))
        some = args.Composite(
            array=args.ArrayRestore(restore_args=how),
            key=args.JaxRandomKeyRestore(),
            notes=args.JsonRestore(),
        )
        restored = manager.restore(1, args=some)
        yield restored, restored.notes
        yield attempt(manager.restore, 1, args=args.Composite(absent=args.JsonRestore()))
        manager.restore(1, args=args.Composite(state=args.StandardRestore()))
        described = manager.metadata(1)
        yield described.custom_metadata, described.item_handlers, described.metrics
        yield outline(described.item_metadata["state"]), sorted(described.item_metadata)
        yield manager.metadata().custom_metadata


class Text(ocp.CheckpointHandler):
    def save(self, directory, args):
        if jax.process_index() == 0:
            (directory / "draft").write_text(args.text)

    def finalize(self, directory):
        (directory / "draft").rename(directory / "text")

    def restore(self, directory, args=None):
        return (directory / "text").read_text()

    def metadata(self, directory):
        return {"bytes": (directory / "text").stat().length}


@args.register_with_handler(Text, for_save=True, for_restore=True)
@dataclasses.dataclass
class TextArgs(args.CheckpointArgs):
    text: str = ""


class SlowText(ocp.AsyncCheckpointHandler):
    async def async_save(self, directory, args):
        async def write():
            (directory / "text").write_text(args.text)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]

    def save(self, directory, args):
        raise AssertionError("A manager calls async_save.")

    def restore(self, directory, args=None):
        return (directory / "text").read_text()


@dataclasses.dataclass
class SlowTextArgs(args.CheckpointArgs):
    text: str = ""


@program
def own_handlers_and_grain(first, second, folder):
    def opened(library):
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        registry.add("slow", SlowTextArgs, SlowText())
        return library.CheckpointManager(folder, handler_registry=registry)

    def iterators():
        sampler = grain.samplers.IndexSampler(50, grain.sharding.NoSharding(), shuffle=True, seed=1)
        loader = grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 50, 1), sampler=sampler)
        return {"data": iter(grain.MapDataset.range(50).shuffle(1).to_iter_dataset()), "loader": iter(loader)}

    with opened(first) as manager:
        batches = iterators()
        yield [next(each) for each in batches.values() for _ in range(3)]
        positions = {name: grain.checkpoint.CheckpointSave(each) for name, each in batches.items()}
        manager.save(0, args=args.Composite(text=TextArgs("a"), slow=SlowTextArgs("b"), **positions))
        yield [next(each) for each in batches.values()]
    with opened(second) as manager:
        positions = {name: grain.checkpoint.CheckpointRestore(each) for name, each in iterators().items()}
        restored = manager.restore(0, args=args.Composite(text=TextArgs(), slow=SlowTextArgs(), **positions))
        yield restored.text, restored.slow, next(restored.data), next(restored.loader)
        yield manager.item_metadata(0).text


class Fractions(ocp.type_handlers.TypeHandler):
    def typestr(self):
        return "Fraction"

    async def metadata(self, infos):
        return [ocp.metadata.value.Metadata(name=x.name, directory=x.parent_dir) for x in infos]

    async def serialize(self, values, infos, args=None):
        async def write():
            for value, info in zip(values, infos, strict=True):
                await info.await_path_creation()
                (info.parent_dir / info.name).write_text(str(value))

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]

    async def deserialize(self, infos, args=None):
        return [fractions.Fraction((info.parent_dir / info.name).read_text()) for info in infos]


@program
def own_type_handler(first, second, folder):
    def opened(library):
        known = [(fractions.Fraction, Fractions()), (np.ndarray, ocp.type_handlers.NumpyHandler())]
        registry = ocp.type_handlers.create_type_handler_registry(*known)
        return library.CheckpointManager(
            folder, item_handlers=ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        )

    with opened(first) as manager:
        manager.save(0, args=args.PyTreeSave({"third": fractions.Fraction(1, 3), "w": np.arange(3)}))
    with opened(second) as manager:
        yield manager.restore(0)


class WithoutArgs(ocp.CheckpointHandler):
    def save(self, directory, item, indent=None):
        (directory / "item").write_text(json.dumps(item, indent=indent))

    def restore(self, directory, item=None):
        return (directory / "item").read_text()


@program
def the_older_calls_with_checkpointers_and_items(first, second, folder):
    def opened(library):
        each = {"state": ocp.PyTreeCheckpointer(), "own": ocp.Checkpointer(WithoutArgs())}
        return library.CheckpointManager(folder, each)

    with opened(first) as manager:
        yield manager.save(0, {"state": state(), "own": [1]}, save_kwargs={"own": {"indent": 1}})
        yield manager.is_saving_in_progress()
    with opened(second) as manager:
        yield manager.restore(0)
        how = {"state": {"restore_args": ocp.checkpoint_utils.construct_restore_args(state())}}
        yield manager.restore(0, {"state": state(1)}, how)


@program
def the_best_steps(first, second, folder):
    losses = [5, 2, 2, None, 7, 1, 9, 3, 0.5]
    options = Options(max_to_keep=2, keep_period=4, best_fn=lambda metrics: metrics["loss"], best_mode="min")
    for library, steps in ((first, range(5)), (second, range(5, 9))):
        with library.CheckpointManager(folder, options=options) as manager:
            yield manager.best_step()
            for step in steps:
                manager.save(step, args=small(step), metrics=losses[step] and {"loss": losses[step]})
                yield manager.all_steps(), manager.best_step()
            manager.wait_until_finished()
            yield [manager.metrics(step) for step in manager.all_steps()], manager.metadata(4).metrics
        yield names_in(folder)


@program
def names_periods_and_a_folder_for_deleted_steps(first, second, folder):
    options = Options(
        save_interval_steps=3,
        save_on_steps=[4],
        max_to_keep=2,
        step_prefix="model",
        step_format_fixed_length=4,
        todelete_subdir="bin",
    )
    for library, steps in ((first, range(1, 7)), (second, range(5, 10))):
        with library.CheckpointManager(folder, options=options) as manager:
            yield [(manager.should_save(x), manager.save(x, args=small(x))) for x in steps]
            yield manager.reached_preemption(steps[-1]), str(manager.directory) == str(folder)
        yield names_in(folder), names_in(folder / "bin")


@program
def policies_and_a_name_format(first, second, folder):
    policies, committed = ocp.checkpoint_managers, []
    options = Options(
        save_decision_policy=policies.SpecificStepsPolicy({1, 2, 4, 5, 6}),
        preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), policies.CustomSteps([2])]),
        step_name_format=ocp.step.standard_name_format(step_prefix="checkpoint"),
        async_options=ocp.AsyncOptions(post_finalization_callback=lambda: committed.append(1)),
    )
    for library, steps in ((first, range(5)), (second, range(5, 8))):
        with library.CheckpointManager(folder, options=options) as manager:
            yield [manager.save(jnp.array(step), args=small(step)) for step in steps], manager.all_steps()
        yield names_in(folder), len(committed)


@program
def keeping_by_time_and_saving_by_a_function(first, second, folder):
    options = Options(
        max_to_keep=1,
        keep_time_interval=datetime.timedelta(days=1),
        should_save_fn=lambda step, last: last is None or step >= last + 2,
        enable_async_checkpointing=False,
    )
    for library, steps in ((first, range(1, 5)), (second, range(4, 8))):
        manager = library.CheckpointManager(folder, options=options)
        yield [manager.save(step, args=small(step)) for step in steps], manager.all_steps()
        manager.close()
        yield names_in(folder)


@program
def an_evaluator_beside_a_trainer(first, second, folder):
    early = second.CheckpointManager(folder, options=Options(read_only=True))
    yield early.all_steps(), folder.exists()
    with first.CheckpointManager(folder) as trainer:
        trainer.save(0, args=small(0))
        trainer.wait_until_finished()
        with second.CheckpointManager(folder) as evaluator:
            yield evaluator.restore(0)
            trainer.save(1, args=small(1))
            trainer.wait_until_finished()
            yield evaluator.all_steps(), evaluator.restore(1), evaluator.all_steps(read=True)
        yield trainer.save(2, args=small(2))
    early.reload()
    yield early.latest_step(), early.should_save(3), early.save(3, args=small(3)), early.delete(2)
    yield names_in(folder)


@program
def another_directory(first, second, folder):
    with first.CheckpointManager(folder / "base") as manager:
        for step in (3, 4):
            manager.save(step, args=args.StandardSave(state(step)))
    with second.CheckpointManager(folder / "tuned") as manager:
        target = args.StandardRestore(state())
        yield manager.restore(3, args=target, directory=folder / "base")
        yield manager.restore(None, args=target, directory=str(folder / "base"))
        yield attempt(manager.restore, 9, args=target, directory=folder / "base")
        yield manager.all_steps(), manager.save(0, args=args.StandardSave(state()))


@program
def two_managers_in_one_folder_and_one_that_is_closed(first, second, folder):
    best = first.CheckpointManager(folder, options=Options(step_prefix="best", max_to_keep=1))
    last = second.CheckpointManager(folder, options=Options(step_prefix="last", max_to_keep=1))
    with best, last:
        for step in range(3):
            yield last.save(step, args=small(step)), step < 2 and best.save(step, args=small(-step))
    yield names_in(folder), best.latest_step(), best.restore(1), last.restore(None)


@program
def mistakes(first, second, folder):
    with second.CheckpointManager(folder) as manager:
        yield attempt(manager.save, 0)
        manager.save(2, args=small(2))
        yield attempt(manager.save, 3, small(3))
        yield attempt(manager.save, 3, args={"step": 3})
        yield attempt(manager.save, 3, args=args.Composite(a=small(3)))
        yield attempt(manager.save, 2, args=small(2)), attempt(manager.save, 1, args=small(1))
        yield attempt(manager.delete, 7), attempt(manager.metrics, 7), attempt(manager.item_metadata, None)
        yield attempt(manager.metadata, 7), attempt(manager.save, 2, args=small(2), force=True)
    both = Options(max_to_keep=1, preservation_policy=ocp.checkpoint_managers.LatestN(1))
    yield attempt(second.CheckpointManager, folder, options=both)


@pytest.mark.parametrize("program", programs)
def test_the_program_sees_the_same(program, tmp_path):
    compare(program, tmp_path)
