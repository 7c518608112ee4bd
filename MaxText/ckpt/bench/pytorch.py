"""PyTorch's distributed checkpoint as a contender, on one host. Each shard is a tensor of the same memory."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from ...runtime.storage import Location
from . import floor
from .contenders import Saving

_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Torch:
    """It saves in the caller's thread, which spares it a copy, with fsync and without checksums."""

    modes: Sequence[str]

    @contextlib.contextmanager
    def saving(self, folder: Location) -> Iterator[Saving]:
        def save(state: Any) -> None:
            tensors = {f"{leaf} {extent}": _tensor(data) for leaf, extent, data in floor.own_shards(state)}
            writer = dcp.FileSystemWriter(folder.path, thread_count=_THREADS)
            dcp.save(tensors, storage_writer=writer, no_dist=True)

        with warnings.catch_warnings(action="ignore"):  # that there is one process, and read-only memory
            yield Saving(save, lambda: None)

    @contextlib.contextmanager
    def restoring(self, folder: Location, template: Any, mode: str) -> Iterator[Callable[[], Any]]:
        def restore() -> Any:
            leaves, structure = jax.tree.flatten(template)
            cells = [floor.empty_cells(leaf) for leaf in leaves]
            tensors = {f"{leaf} {x}": _tensor(own[x]) for leaf, own in enumerate(cells) for x in own}
            dcp.load(tensors, checkpoint_id=folder.path, no_dist=True)
            return jax.tree.unflatten(structure, map(floor.on_devices, leaves, cells))

        with warnings.catch_warnings(action="ignore"):
            yield restore


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))
