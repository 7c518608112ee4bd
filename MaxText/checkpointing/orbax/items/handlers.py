"""Items whose handlers we do not translate: the user's own, Grain's, Orbax's for keys and protos.

Such a handler writes its files into the staged step, and the manifest then covers them.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from ....runtime.concurrency.bounded_io import for_each
from ....runtime.storage import Location
from ...arrays.tiling import indices
from ...format.checkpoint import Checkpoint
from ...format.manifest import Item, ItemKind
from ...restoring.step_reader import SelfLoading
from ...saving.items import Declared
from .. import internals
from . import trees


def name_of(handler: Any) -> str:
    """As Orbax records it in a step."""
    return handler.typestr() if hasattr(handler, "typestr") else internals.default_typestr(type(handler))


def is_grains_position(value: Any) -> bool:
    """Grain saves just the state of such an iterator, as we do. As a data position it can be local too."""
    return type(value).__module__.startswith("grain.") and "elastic" not in type(value).__module__


@dataclasses.dataclass(frozen=True)
class Checked:
    """A tree that Orbax's own handler is to read, since only that can do what the arguments ask.

    Orbax does not know our checksums, and reads an old step's lost chunks as zeros. So the processes first
    check the tree between them.
    """

    loader: SelfLoading
    source: Checkpoint
    item: str

    def load_from(self, folder: Location) -> Any:
        if trees.is_readable(self.source, self.item):
            arrays = [leaf for leaf in self.source.tree(self.item).values() if leaf.has_chunks]
            chunks = [(leaf, index) for leaf in arrays for index in indices(leaf.chunk_grid)]
            share = chunks[jax.process_index() :: jax.process_count()]
            for_each(share, lambda chunk: self.source.read_chunk(*chunk).size)
        return self.loader.load_from(folder)


@dataclasses.dataclass(frozen=True)
class Handled:
    """An item for a v0 handler, with its args for saving or restoring."""

    handler: Any
    args: Any

    def declared(self) -> Declared:
        return Declared(Item(ItemKind.FILES, name_of(self.handler)), self)

    def start_saving(self, folder: Location, created: Future[None]) -> Callable[[], None]:
        created.result()
        futures = []
        if isinstance(self.handler, ocp.AsyncCheckpointHandler):
            futures = jax.tree.leaves(
                internals.run_sync(self.handler.async_save(_path(folder), args=self.args))
            )
        else:
            self.handler.save(_path(folder), args=self.args)

        def finish() -> None:
            for future in futures:
                future.result()

        return finish

    def finalize(self, folder: Location) -> None:
        self.handler.finalize(_path(folder))

    def load_from(self, folder: Location) -> Any:
        return self.handler.restore(_path(folder), args=self.args)


@dataclasses.dataclass(frozen=True)
class Checkpointable:
    """An item for a v1 handler. Each of its calls does what must block, and returns the rest."""

    handler: Any
    value: Any
    context: Any

    def declared(self) -> Declared:
        return Declared(Item(ItemKind.FILES, name_of(self.handler)), self)

    def start_saving(self, folder: Location, created: Future[None]) -> Callable[[], None]:
        rest = self._run(self.handler.save(_AwaitingCreation(_path(folder), created), self.value))
        return lambda: self._run(rest)

    def finalize(self, folder: Location) -> None:
        """There is no such call in v1."""

    def load_from(self, folder: Location) -> Any:
        return self._run(self._run(self.handler.load(_path(folder), self.value)))

    def _run(self, awaitable: Any) -> Any:
        async def in_context() -> Any:
            with ocp.v1.Context(self.context):
                return None if awaitable is None else await awaitable

        return internals.run_sync(in_context())


@dataclasses.dataclass(frozen=True)
class _AwaitingCreation:
    """Orbax's `PathAwaitingCreation`."""

    path: epath.Path
    created: Future[None]

    def __truediv__(self, name: Any) -> "_AwaitingCreation":
        return _AwaitingCreation(self.path / name, self.created)

    async def await_creation(self) -> epath.Path:
        await asyncio.shield(asyncio.wrap_future(self.created))
        return self.path


def _path(folder: Location) -> epath.Path:
    return epath.Path(str(folder))
