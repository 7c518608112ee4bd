"""An array's elements as bytes in C order, and their CRC-32C."""

from typing import Any

import google_crc32c
import numpy as np

_STRIP_BYTES = 2**18
_CACHE_LINE = 64


def checksum(data: bytes | memoryview | np.ndarray) -> int:
    if isinstance(data, memoryview):  # which older releases of the library refuse
        data = np.asarray(data)
    return google_crc32c.value(raw_bytes(data) if isinstance(data, np.ndarray) else data)


def raw_bytes(array: np.ndarray) -> Any:
    """A view if the array is in C order, and else a copy."""
    if array.ndim > 1 and array.strides[-1] > _CACHE_LINE and array.itemsize <= 8:
        array = _untransposed(array.view(f"u{array.itemsize}"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _untransposed(array: np.ndarray) -> np.ndarray:
    """For a shard that left its device with another axis innermost.

    Copied element by element, each would come from a cache line of its own. So a strip that fits the cache is
    first fetched in the order in which it lies, into rows that are padded not to share the cache's sets.
    """
    result = np.empty(array.shape, array.dtype)
    as_stored = np.argsort(array.strides, kind="stable")[::-1]
    width = max(_CACHE_LINE // array.itemsize, _STRIP_BYTES * array.shape[-1] // max(1, array.nbytes))
    for start in range(0, array.shape[-1], width):
        strip = array[..., start : start + width].transpose(as_stored)
        padding = _CACHE_LINE // array.itemsize * (strip.shape[-1] >= _CACHE_LINE)
        near = np.empty((*strip.shape[:-1], strip.shape[-1] + padding), array.dtype)[..., : strip.shape[-1]]
        near[...] = strip
        result[..., start : start + width] = near.transpose(np.argsort(as_stored))
    return result
