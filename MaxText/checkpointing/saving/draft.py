"""The draft of a step: all that this process has of it, taken at the moment of the call."""

import dataclasses
import datetime
import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax

from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.errors import CheckpointError
from ...runtime.job.agreement import Channel
from ...runtime.storage import Location
from ..arrays import tree
from ..arrays.sharding_checks import validate
from ..arrays.tiling import Group
from ..format.manifest import Manifest
from ..options import Options
from . import items, plan
from .items import Items
from .snapshot import Snapshot
from .source import Source

_LIBRARIES = ("maxtext-checkpointing", "jax", "jaxlib", "orbax-checkpoint", "tensorstore", "grain", "numpy")


@dataclasses.dataclass(frozen=True)
class Contents:
    """What the caller passed to `save`."""

    step: int
    items: Mapping[str, Any]
    """The state and the iterators among them."""
    metrics: Any = None
    metadata: Any = None


@dataclasses.dataclass(frozen=True)
class Draft:
    manifest: Manifest
    source: Source
    items: Items
    loose_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    """They lie in the step, but the manifest does not cover them, since they may change."""
    begun: Future[None] = dataclasses.field(default_factory=Future)
    """Set in the background once the items that save themselves have their folders."""
    started: Future[list[Callable[[], None]]] = dataclasses.field(default_factory=Future)
    """Set in the pause once they have started, to what ends their writing."""

    def stamped(self, **origin: Any) -> "Draft":
        """With the fields of the manifest that say where it came from."""
        return dataclasses.replace(self, manifest=dataclasses.replace(self.manifest, **origin))

    def start_self_saving(self, folder: Location) -> None:
        """For the training thread. An error here fails the save on all processes, so it is not raised."""
        try:
            savers = self.items.self_saving.items()
            self.started.set_result([saver.start_saving(folder / name, self.begun) for name, saver in savers])
        except Exception as error:
            self.started.set_exception(error)
        finally:
            if not self.started.done():
                self.started.set_exception(CheckpointError("Interrupted."))


@gc_paused()
def take_draft(
    channel: Channel,
    phase: str,
    contents: Contents,
    options: Options,
    chunk_bytes: int,
    writers: Group | None = None,
) -> Draft:
    """The pause, and the vote that ends it."""
    with channel.preparing(phase):
        collected = items.collect(contents.items)
        flat = tree.flatten(collected.trees)
        metrics, metadata = (
            items.as_json("metrics", contents.metrics),
            items.as_json("metadata", contents.metadata),
        )
        limit = plan.chunk_limit(flat.nbytes, chunk_bytes, options.memory_cap)
        snapshot = Snapshot(flat, channel.members, limit, options, writers)
    validate(channel, flat, options, contents.step, items=list(contents.items))
    meshes = (x.mesh for x in snapshot.shardings if isinstance(x, jax.sharding.NamedSharding))
    manifest = Manifest(
        step=contents.step,
        time=datetime.datetime.now(datetime.UTC).timestamp(),  # the clock of Orbax's policies
        metrics=metrics,
        metadata=metadata,
        mesh=next(({str(axis): size for axis, size in mesh.shape.items()} for mesh in meshes), None),
        process_count=channel.process_count,
        versions=versions(),
        use_ocdbt=options.checkpoint_storage_use_ocdbt,
        compressed=options.checkpoint_compression is True,  # `write_step` settles auto
        items=collected.described,
        leaves=snapshot.leaves,
    )
    # The trees are the caller's, and must be free to go.
    return Draft(manifest, snapshot, dataclasses.replace(collected, trees=dict.fromkeys(collected.trees)))


@functools.cache
def versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {name: package.version for name, package in zip(_LIBRARIES, found, strict=True) if package}
