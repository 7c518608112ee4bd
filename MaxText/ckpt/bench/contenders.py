"""Our manager and stock Orbax behind one interface. Entering a context is set-up, and is not timed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax

from ... import checkpointing
from ...runtime.storage import Location

_STEP = 1

# MaxText's defaults.
_CONCURRENT_GB = 96
_DATA_FILE_BYTES = 2**31
_BROADCAST_BYTES = 1000 * 2**20

_orbax_managers = itertools.count()


class Saving(NamedTuple):
    start: Callable[[Any], object]
    """Takes the state, and returns when training could go on."""
    wait: Callable[[], object]
    """Returns when the checkpoint is committed."""


class Contender(Protocol):
    @property
    def modes(self) -> Sequence[str]:
        """The restore modes in which it takes part."""

    def saving(self, folder: Location) -> AbstractContextManager[Saving]: ...

    def restoring(
        self, folder: Location, template: Any, mode: str
    ) -> AbstractContextManager[Callable[[], Any]]: ...


@dataclasses.dataclass(frozen=True)
class Ours:
    options: checkpointing.Options
    modes: Sequence[str]

    @contextlib.contextmanager
    def saving(self, folder: Location) -> Iterator[Saving]:
        with checkpointing.CheckpointManager(folder, self.options) as manager:
            yield Saving(lambda state: manager.save(_STEP, state, force=True), manager.wait_until_finished)

    @contextlib.contextmanager
    def restoring(self, folder: Location, template: Any, mode: Any) -> Iterator[Callable[[], Any]]:
        options = dataclasses.replace(self.options, checkpoint_restore_mode=mode, read_only=True)
        with checkpointing.CheckpointManager(folder, options) as manager:

            def restore() -> Any:
                restored = manager.restore(template, step=_STEP)
                return restored and restored.state

            yield restore


@dataclasses.dataclass(frozen=True)
class Orbax:
    """As MaxText sets it up: async, OCDBT and zarr3. Its `single_slice` is the single-replica restore."""

    compression: bool
    modes: Sequence[str]

    @contextlib.contextmanager
    def saving(self, folder: Location) -> Iterator[Saving]:
        ocp = _orbax()
        with self._manager(folder) as manager:

            def start(state: Any) -> None:
                save_args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_DATA_FILE_BYTES), state)
                items = ocp.args.PyTreeSave(state, save_args, ocdbt_target_data_file_size=_DATA_FILE_BYTES)
                manager.save(_STEP, args=ocp.args.Composite(items=items), force=True)

            yield Saving(start, manager.wait_until_finished)

    @contextlib.contextmanager
    def restoring(self, folder: Location, template: Any, mode: str) -> Iterator[Callable[[], Any]]:
        ocp = _orbax()
        kind, extras = ocp.ArrayRestoreArgs, {}
        if mode == "single_slice":
            handler = ocp.type_handlers.SingleReplicaArrayHandler(
                replica_axis_index=0, broadcast_memory_limit_bytes=_BROADCAST_BYTES
            )
            kind = ocp.type_handlers.SingleReplicaArrayRestoreArgs
            extras["type_handler_registry"] = ocp.type_handlers.create_type_handler_registry(
                (jax.Array, handler)
            )
        restore_args = jax.tree.map(
            lambda leaf: kind(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype), template
        )
        args = ocp.args.Composite(items=ocp.args.PyTreeRestore(template, restore_args))
        with self._manager(folder, **extras) as manager:
            yield lambda: manager.restore(_STEP, args=args)["items"]

    def _manager(self, folder: Location, **extras: Any) -> Any:
        ocp = _orbax()
        # Naming the processes makes Orbax wait through the coordination service, and not by collectives.
        processes = ocp.options.MultiprocessingOptions(
            active_processes=set(range(jax.process_count())) if jax.process_count() > 1 else None,
            barrier_sync_key_prefix=f"bench{next(_orbax_managers)}",
        )
        handler = ocp.PyTreeCheckpointHandler(
            save_concurrent_gb=_CONCURRENT_GB,
            restore_concurrent_gb=_CONCURRENT_GB,
            use_ocdbt=True,
            use_zarr3=True,
            use_compression=self.compression,
            multiprocessing_options=processes,
            **extras,
        )
        options = ocp.CheckpointManagerOptions(
            create=False, enable_async_checkpointing=True, multiprocessing_options=processes
        )
        return ocp.CheckpointManager(
            str(folder), options=options, item_names=("items",), item_handlers={"items": handler}
        )


def _orbax() -> Any:
    """Only --compare pays the seconds that this import takes."""
    import orbax.checkpoint

    return orbax.checkpoint
