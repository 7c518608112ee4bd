"""Our zarr3 encoding: raw little-endian bytes, optionally zstd, then a CRC-32C that every reader checks."""

import functools
import json
from typing import Any, NamedTuple

import numpy as np
import zstandard

from ...runtime.errors import DamageError
from ..arrays.checksums import checksum, raw_bytes
from ..arrays.tiling import Index
from ..arrays.tree import Leaf, Shape

_WIDER_TYPES = {"uint2": "uint8", "uint4": "uint8"}  # TensorStore lacks these; the bytes are the same
_ZSTD_LEVEL = 3
CHECKSUM_BYTES = 4


class Stored(NamedTuple):
    """A chunk's bytes as they are stored, in two parts that need not lie together."""

    body: memoryview
    tail: memoryview

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Stored":
        view = memoryview(data)
        return cls(view[:-CHECKSUM_BYTES], view[-CHECKSUM_BYTES:])

    @property
    def checksum(self) -> int:
        return int.from_bytes(self.tail, "little")


def chunk_key(leaf: Leaf, index: Index) -> str:
    return "/".join([leaf.name, "c", *map(str, index)])


def header_key(leaf: Leaf) -> str:
    return f"{leaf.name}/zarr.json"


def header(leaf: Leaf, compressed: bool) -> bytes:
    """The array's zarr.json."""
    return _header(leaf.shape, leaf.chunk_shape, _WIDER_TYPES.get(leaf.dtype, leaf.dtype), compressed)


@functools.lru_cache(maxsize=4096)
def _header(shape: Shape, chunk_shape: Shape, dtype: str, compressed: bool) -> bytes:
    zstd = (
        [{"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}] if compressed else []
    )
    fill: Any = False if dtype == "bool" else [0, 0] if "complex" in dtype else 0
    content = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *zstd, {"name": "crc32c"}],
    }
    return json.dumps(content, separators=(",", ":")).encode()


def encode(chunk: np.ndarray, compressed: bool) -> Stored:
    """The body is the chunk's own memory, unless that must be rearranged or compressed."""
    body: Any = zstandard.compress(raw_bytes(chunk), _ZSTD_LEVEL) if compressed else raw_bytes(chunk)
    return Stored(memoryview(body), memoryview(checksum(body).to_bytes(CHECKSUM_BYTES, "little")))


def most_bytes(leaf: Leaf) -> int:
    """No stored chunk is larger, even if zstd has grown it."""
    return leaf.chunk_bytes + leaf.chunk_bytes // 128 + 1024


def decode(stored: Stored, leaf: Leaf, compressed: bool) -> np.ndarray:
    """A whole chunk, edge padding included."""
    body: Any = stored.body
    if len(stored.tail) < CHECKSUM_BYTES or checksum(body) != stored.checksum:
        raise DamageError("its checksum does not match")
    nbytes = leaf.chunk_bytes
    try:
        if compressed and zstandard.frame_content_size(body) == nbytes:
            body = zstandard.decompress(body)
    except zstandard.ZstdError as error:
        raise DamageError(str(error)) from error
    if len(body) != nbytes:
        raise DamageError(f"it has {len(body)} bytes instead of {nbytes}")
    return np.frombuffer(body, leaf.numpy_dtype).reshape(leaf.chunk_shape)
