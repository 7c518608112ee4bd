"""Our zarr3 encoding: little-endian bytes, perhaps compressed, then a CRC-32C that every reader checks."""

import functools
import json
import os
import struct
import threading
from typing import Any, Literal, NamedTuple

import numpy as np
import zstandard

from ...runtime.errors import DamageError
from ..arrays.checksums import checksum, raw_bytes
from ..arrays.tiling import Index
from ..arrays.tree import Leaf, Shape

_WIDER_TYPES = {"uint2": "uint8", "uint4": "uint8"}  # TensorStore lacks these; the bytes are the same
CHECKSUM_BYTES = 4

Codec = Literal["blosc", "zstd"] | None
"""zstd is only read: formats 1 and 2 have it."""
MOST_COMPRESSED_BYTES = 2**31 - 17
"""Blosc takes no larger chunk."""
_BLOSC_LEVEL, _BLOSC_BLOCK_BYTES = 1, 2**20
_BLOSC_SIZES = struct.Struct("<4xI4xI")
_SAMPLE_BYTES, _SAMPLE_SPANS, _WORTHWHILE = 2**16, 16, 0.98
# If all of a bucket's streams compressed at once, none would have anything to send until the end.
_cores = threading.Semaphore(os.cpu_count() or 1)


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


def header(leaf: Leaf, codec: Codec) -> bytes:
    """The array's zarr.json."""
    return _header(leaf.shape, leaf.chunk_shape, _WIDER_TYPES.get(leaf.dtype, leaf.dtype), codec)


@functools.lru_cache(maxsize=4096)
def _header(shape: Shape, chunk_shape: Shape, dtype: str, codec: Codec) -> bytes:
    blosc = {"cname": "zstd", "clevel": _BLOSC_LEVEL, "shuffle": "shuffle", "blocksize": _BLOSC_BLOCK_BYTES}
    settings = {"zstd": {"level": 3, "checksum": False}, "blosc": blosc | {"typesize": _word(dtype).itemsize}}
    compressor = [{"name": codec, "configuration": settings[codec]}] if codec else []
    fill: Any = False if dtype == "bool" else [0, 0] if "complex" in dtype else 0
    content = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *compressor, {"name": "crc32c"}],
    }
    return json.dumps(content, separators=(",", ":")).encode()


def encode(chunk: np.ndarray, compressed: bool) -> Stored:
    """The body is the chunk's own memory, unless that must be rearranged or compressed."""
    body: Any = _compress(raw_bytes(chunk).view(_word(chunk.dtype))) if compressed else raw_bytes(chunk)
    return Stored(memoryview(body), memoryview(checksum(body).to_bytes(CHECKSUM_BYTES, "little")))


def _word(dtype: Any) -> np.dtype[Any]:
    """Blosc puts the like bytes of such words together: a float's exponent repeats, and its mantissa not."""
    return np.dtype(f"u{min(8, np.dtype(dtype).itemsize)}")


def _compress(words: np.ndarray) -> bytes:
    """A chunk whose sample does not shrink is only framed, at level 0. So the hosts that share a leaf need
    not agree on its codec."""
    from numcodecs import blosc  # which takes a tenth of a second

    def at_level(level: int, data: np.ndarray) -> bytes:
        return blosc.compress(data, b"zstd", level, blosc.SHUFFLE, _BLOSC_BLOCK_BYTES)

    with _cores:
        if words.nbytes > _BLOSC_BLOCK_BYTES // 2:
            width = _SAMPLE_BYTES // _SAMPLE_SPANS // words.itemsize
            starts = np.linspace(0, len(words) - width, _SAMPLE_SPANS, dtype=int)
            sample = np.concatenate([words[start : start + width] for start in starts])
            if len(at_level(_BLOSC_LEVEL, sample)) > _WORTHWHILE * sample.nbytes:
                return at_level(0, words)
        return at_level(_BLOSC_LEVEL, words)


def most_bytes(leaf: Leaf) -> int:
    """No stored chunk is larger, even if its codec has grown it."""
    return leaf.chunk_bytes + leaf.chunk_bytes // 128 + 1024


def decode(stored: Stored, leaf: Leaf, codec: Codec, place: np.ndarray | None = None) -> np.ndarray:
    """A whole chunk, edge padding included. `place` offers bytes to decompress it into."""
    body: Any = stored.body
    if len(stored.tail) < CHECKSUM_BYTES or checksum(body) != stored.checksum:
        raise DamageError("its checksum does not match")
    nbytes = leaf.chunk_bytes
    try:
        if codec == "blosc":
            body = _decompress(body, np.empty(nbytes, np.uint8) if place is None else place)
        elif codec == "zstd" and zstandard.frame_content_size(body) == nbytes:
            body = zstandard.decompress(body)
    except (zstandard.ZstdError, RuntimeError) as error:
        raise DamageError(str(error)) from error
    if len(body) != nbytes:
        raise DamageError(f"it has {len(body)} bytes instead of {nbytes}")
    return np.frombuffer(body, leaf.numpy_dtype).reshape(leaf.chunk_shape)


def _decompress(frame: memoryview, place: np.ndarray) -> np.ndarray:
    from numcodecs import blosc

    # The library trusts the two sizes in a frame's header.
    if len(frame) < _BLOSC_SIZES.size or _BLOSC_SIZES.unpack_from(frame) != (len(place), len(frame)):
        raise DamageError(f"it is no blosc frame of {len(place)} bytes")
    blosc.decompress(frame, place)
    return place
