"""The OCDBT index through which stock Orbax finds the chunks in our data files.

TensorStore can only index values that it has written itself, which takes two copies of every byte and leaves
the files' sizes and contents to it. So we write the data files, and encode the index as its page "ocdbt
Key-Value Store driver" specifies under "Storage format": one version, and a B+tree of one or two levels.
Common prefixes are left to zstd.
"""

import struct
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from ..arrays.checksums import checksum

MANIFEST = "manifest.ocdbt"

Reference = tuple[str, int, int]
"""A file below the store's folder, an offset and a length."""

_MANIFEST_MAGIC, _NODE_MAGIC = 0x0CDB3A2A, 0x0CDB20DE
_ENTRIES_PER_LEAF = 2**14
_MOST_INLINE_BYTES, _MOST_NODE_BYTES, _VERSION_ARITY_LOG2 = 1024, 100_000_000, 4  # Orbax's


class _Subtree(NamedTuple):
    first_key: bytes
    offset: int
    length: int
    keys: int
    tree_bytes: int
    value_bytes: int


def new_data_file(process: int) -> str:
    """A name that no other save has, so that two jobs never mix their data."""
    return f"ocdbt.process_{process}/d/{uuid.uuid4().hex}"


def index_files(values: Mapping[str, Reference | bytes]) -> dict[str, bytes]:
    """The manifest and the file of nodes for these values, of which those given as bytes lie in the index."""
    entries = sorted((key.encode(), value) for key, value in values.items())
    file, nodes, level = f"d/{uuid.uuid4().hex}", bytearray(), []
    for start in range(0, len(entries), _ENTRIES_PER_LEAF):
        some = entries[start : start + _ENTRIES_PER_LEAF]
        node, value_bytes = _leaf(some), sum(value[2] for _, value in some if isinstance(value, tuple))
        level.append(_Subtree(some[0][0], len(nodes), len(node), len(some), len(node), value_bytes))
        nodes += node
    root, height = level[0], int(len(level) > 1)
    if height:
        node = _inner_node(file, level)
        keys, tree_bytes, value_bytes = (sum(column) for column in list(zip(*level, strict=True))[3:])
        root = _Subtree(b"", len(nodes), len(node), keys, tree_bytes + len(node), value_bytes)
        nodes += node
    return {MANIFEST: _manifest(file, root, height), file: bytes(nodes)}


def _manifest(file: str, root: _Subtree, height: int) -> bytes:
    single_file, zstd, level, versions, generation, older_versions = 0, 1, 0, 1, 1, 0
    return _framed(
        _MANIFEST_MAGIC,
        uuid.uuid4().bytes,
        _varints([single_file, _MOST_INLINE_BYTES, _MOST_NODE_BYTES, _VERSION_ARITY_LOG2, zstd]),
        struct.pack("<i", level),
        _file_table([file]),
        _varints([versions, generation, height, 0, *root[1:]]),
        struct.pack("<Q", time.time_ns()),
        _varints([older_versions]),
    )


def _leaf(entries: Sequence[tuple[bytes, Reference | bytes]]) -> bytes:
    keys, values = zip(*entries, strict=True)
    outside = [value for value in values if isinstance(value, tuple)]
    files = {file: number for number, file in enumerate(sorted({file for file, _, _ in outside}))}
    return _framed(
        _NODE_MAGIC,
        _varints([0]),  # the height
        _file_table(list(files)),
        _lengths(keys),
        *keys,
        _varints(value[2] if isinstance(value, tuple) else len(value) for value in values),
        _varints(isinstance(value, tuple) for value in values),
        _varints(files[file] for file, _, _ in outside),
        _varints(offset for _, offset, _ in outside),
        *(value for value in values if isinstance(value, bytes)),
    )


def _inner_node(file: str, children: Sequence[_Subtree]) -> bytes:
    keys, *columns = zip(*children, strict=True)
    zeros = bytes(len(children))
    return _framed(
        _NODE_MAGIC,
        _varints([1]),  # the height
        _file_table([file]),
        _lengths(keys),
        zeros,  # no subtree has a common prefix
        *keys,
        zeros,  # all lie in the one file
        *map(_varints, columns),
    )


def _file_table(files: Sequence[str]) -> bytes:
    names = [file.encode() for file in files]
    return b"".join([_lengths(names), bytes(len(names)), *names])  # none has a base path


def _lengths(names: Sequence[bytes]) -> bytes:
    """Their number, how much each shares with the one before it (nothing), and their lengths."""
    return _varints([len(names)]) + bytes(max(0, len(names) - 1)) + _varints(map(len, names))


def _varints(numbers: Iterable[int]) -> bytes:
    """Seven bits a byte, the lowest first; the high bit says that more follow."""
    rest = np.fromiter(numbers, np.uint64)[:, None] >> np.arange(0, 70, 7, dtype=np.uint64)
    more = rest > 0x7F
    used = np.concatenate([np.ones((len(rest), 1), bool), more[:, :-1]], axis=1)
    return (rest.astype(np.uint8) & 0x7F | more.astype(np.uint8) << 7)[used].tobytes()


def _framed(magic: int, *parts: bytes) -> bytes:
    body = bytes([0, 1]) + zstandard.compress(b"".join(parts), 1)  # version 0, compressed with zstd
    content = struct.pack(">I", magic) + struct.pack("<Q", 4 + 8 + len(body) + 4) + body
    return content + struct.pack("<I", checksum(content))
