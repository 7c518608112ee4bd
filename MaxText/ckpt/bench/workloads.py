"""The states that are measured: their shapes, and values that any host can make for any part of them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ... import model
from ...checkpointing.arrays.tiling import Box
from ...model.sharding import array_sharding
from ...runtime.errors import CheckpointError
from .settings import SYNTHETIC_ARRAYS, Settings

_LARGE_BYTES, _LARGE_COLUMNS, _SMALL_SIDE = 2**30, 4096, 64
# A prime number of values, and more than a compressor looks back: no block on storage repeats another.
_PERIOD = 8_388_593
_LEAF_STRIDE = 1_000_003


def abstract_state(settings: Settings, mesh: Mesh) -> Any:
    """Split over the devices of a slice by the trainer's own rules, and replicated across slices."""
    if settings.workload not in SYNTHETIC_ARRAYS:
        config = settings.config()
        scaled = dataclasses.replace(
            config,
            base_num_decoder_layers=_multiple(config.base_num_decoder_layers * settings.scale, 1),
            vocab_size=_multiple(config.vocab_size * settings.scale, 64),
        )
        return model.abstract_state(scaled, mesh)
    count = settings.arrays or SYNTHETIC_ARRAYS[settings.workload]
    if settings.workload == "large":
        rows, columns = _LARGE_BYTES * settings.scale / (4 * count * _LARGE_COLUMNS), _LARGE_COLUMNS
    else:
        rows, columns, count = _SMALL_SIDE, _SMALL_SIDE, _multiple(count * settings.scale, 1)
    shape = (_multiple(rows, mesh.size), columns)
    leaf = jax.ShapeDtypeStruct(shape, np.float32, sharding=array_sharding(mesh, ("embed", "mlp"), shape))
    return {f"array_{number:05}": leaf for number in range(count)}


def _multiple(size: float, unit: int) -> int:
    return max(1, round(size / unit)) * unit


@dataclasses.dataclass(frozen=True)
class Values:
    """An element is a function of the seed, its leaf and its place, so a host can check any shard."""

    kind: str
    seed: int

    def fill(self, template: Any) -> Any:
        """New device arrays, of which no library can have a copy on the host yet."""
        leaves, structure = jax.tree.flatten(template)
        arrays = [
            jax.make_array_from_callback(
                leaf.shape, leaf.sharding, functools.partial(self._part, number, leaf)
            )
            for number, leaf in enumerate(leaves)
        ]
        return jax.block_until_ready(jax.tree.unflatten(structure, arrays))

    def check(self, state: Any, template: Any, what: str) -> None:
        """Raises unless this host's shards of `state` are those of `fill(template)`, bit for bit."""
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves_with_path(template), strict=True)
        for number, (array, (path, leaf)) in enumerate(pairs):
            fits = (array.shape, array.dtype) == (leaf.shape, leaf.dtype)
            if not (fits and array.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)):
                raise CheckpointError(f"{what}: {jax.tree_util.keystr(path)} does not fit its template.")
            for shard in array.addressable_shards:
                if not np.array_equal(_bits(shard.data), _bits(self._part(number, leaf, shard.index))):
                    raise CheckpointError(f"{what}: {jax.tree_util.keystr(path)} is not what was saved.")

    def _part(self, number: int, leaf: jax.ShapeDtypeStruct, box: Box | None) -> np.ndarray:
        spans = [range(*part.indices(size)) for part, size in zip(box or (), leaf.shape, strict=True)]
        *outer, last = spans or [range(1)]
        starts = np.array([(self.seed * 7919 + number) * _LEAF_STRIDE + last.start])
        for axis, span in enumerate(outer):
            steps = np.arange(span.start, span.stop) * math.prod(leaf.shape[axis + 1 :])
            starts = np.add.outer(starts, steps).ravel()
        rows = _rows(self.kind, np.dtype(leaf.dtype), len(last))[starts % _PERIOD]
        return rows.reshape([len(span) for span in spans])


def _bits(array: Any) -> np.ndarray:
    return np.asarray(array).view(f"u{array.dtype.itemsize}")


@functools.cache
def _rows(kind: str, dtype: np.dtype[Any], width: int) -> np.ndarray:
    """Row i is the `width` values of the endless noise from place i on."""
    noise = _noise(kind, dtype)
    while len(noise) < _PERIOD + width:
        noise = np.tile(noise, 2)
    return np.lib.stride_tricks.sliding_window_view(noise, width)


@functools.cache
def _noise(kind: str, dtype: np.dtype[Any]) -> np.ndarray:
    """Two periods."""
    random = np.random.default_rng(0)
    if dtype.kind == "i":
        noise = np.frombuffer(random.bytes(_PERIOD * dtype.itemsize), dtype)
    elif kind == "normal":
        noise = random.standard_normal(_PERIOD, np.float32).astype(dtype)
    else:
        noise = np.frombuffer(bytearray(random.bytes(_PERIOD * dtype.itemsize)), dtype)
        # Orbax broadcasts by summing, which would change NaNs and denormals.
        with np.errstate(invalid="ignore"):
            odd = ~np.isfinite(noise) | (np.abs(noise) < jax.dtypes.finfo(dtype).tiny)
        noise[odd] = random.standard_normal(odd.sum())
    return np.tile(noise, 2)
