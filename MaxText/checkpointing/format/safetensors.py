"""Reading safetensors: the header's length in 8 bytes, a JSON header, and the tensors' bytes in C order.

The library of that name maps whole local files into memory. This reads ranges, from a bucket too.
"""

import collections
import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.errors import DamageError, UsageError, listing
from ...runtime.storage import Capabilities, Location
from ..arrays.tiling import Box, Tiling, box_of, whole
from ..arrays.tree import STATE, Kind, Leaf, Shape, name_problems
from .checkpoint import Checkpoint, ChunkId, parsing
from .manifest import MAX_ARRAY_BYTES, MAX_RANK, Item, ItemKind
from .range_reader import reading

SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
SINGLE_FILE, INDEX = f"model{SUFFIX}", f"model{_INDEX_SUFFIX}"
METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit. It holds for an index too."""
TYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
}
CODES = {dtype: code for code, dtype in TYPES.items()}
PACKED = TYPES["F4"]  # two values a byte, the first in the low bits
_SHARD = re.compile(r"(.+-)([0-9]{5})(-of-([0-9]{5})\.safetensors)")


def is_named_so(name: str) -> bool:
    return name.endswith((SUFFIX, _INDEX_SUFFIX)) and not name.startswith(".")  # macOS leaves ._NAME files


class _Tensor(NamedTuple):
    leaf: Leaf
    file: Location
    offset: int


class SafetensorsCheckpoint(Checkpoint):
    """A file, an index, or a folder of either, as one flat tree of NumPy arrays. It has no checksums."""

    def __init__(self, location: Location) -> None:
        self.location, self.step, self.manifest = location, None, None
        self.items = {STATE: Item(ItemKind.TREE)}

    @functools.cached_property
    def _tensors(self) -> dict[str, _Tensor]:
        inside = [name for name in self.location.children() if is_named_so(name)]
        folder, names = (self.location, inside) if inside else (self.location.parent, [self.location.name])
        indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
        if len(indexes) > 1:
            raise UsageError(f"{folder} has several indexes ({', '.join(indexes)}); name one.")
        if indexes:
            return _read_indexed(folder, indexes[0], alone=not inside)
        return _read_all(folder, names, alone=not inside)

    @functools.cached_property
    def _leaves(self) -> dict[str, Leaf]:
        leaves = {name: tensor.leaf for name, tensor in sorted(self._tensors.items())}
        if problems := name_problems(leaves.values()):
            raise UsageError(f"{self.location} cannot be read:{listing(problems)}")
        return leaves

    def tree(self, item: str) -> dict[str, Leaf]:
        return self._leaves

    def chunked_for(self, leaf: Leaf, wanted: Tiling) -> Leaf:
        return _chunked(leaf, wanted, self.location.capabilities)

    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        def read(number: int) -> np.ndarray:
            leaf, index = chunks[number]
            tensor, box = self._tensors[leaf.name], box_of(leaf.shape, leaf.chunk_shape, index)
            what = f"{leaf.name} in {tensor.file.name}"
            return reading(what, lambda: _read_box(tensor, box, places.get(number)))

        numbers = range(len(chunks))
        is_near = self.location.capabilities.reads_in_place
        return list(map(read, numbers)) if is_near or len(chunks) == 1 else for_each(numbers, read)

    def folder(self, item: str) -> Location:
        return self.location

    def positions(self, item: str) -> Sequence[Any] | None:
        return None

    def file(self, item: str, name: str) -> bytes:
        raise DamageError(f"{name} is missing")

    def has_file(self, item: str, name: str) -> bool:
        return False

    def file_names(self, item: str) -> list[str]:
        return []

    @property
    def has_orbax_layout(self) -> bool:
        return False


def _read_indexed(folder: Location, index: str, alone: bool) -> dict[str, _Tensor]:
    """`alone` says that the user has named the index itself."""
    if reading(index, (folder / index).size) > MAX_HEADER_BYTES:
        raise DamageError(f"{index} is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
    data = reading(index, (folder / index).read_bytes)
    with parsing(index):
        homes = json.loads(data, object_pairs_hook=_without_repeats)["weight_map"]
        files, present = sorted(set(homes.values())), folder.children()
    if missing := [str(file) for file in files if file not in present]:
        raise DamageError(f"{index} names files that are not in its folder: {', '.join(missing)}")
    stray = index.removesuffix(".index.json")
    if stray in present and stray not in files and not alone:
        raise UsageError(
            f"{folder} has {stray} beside {index}, which does not name it. One of them is left from another "
            "model: remove it, or name the file that you mean."
        )
    headers = dict(zip(files, for_each(files, lambda file: _read_header(folder / file)), strict=True))
    problems = [f"{name} is not in {file}" for name, file in homes.items() if name not in headers[file]]
    for file, header in headers.items():
        problems += [f"{file} also holds {name}" for name in header if homes.get(name) != file]
    if problems:
        raise DamageError(f"{index} disagrees with its files:{listing(problems)}")
    return {name: headers[file][name] for name, file in homes.items()}


def _read_all(folder: Location, files: list[str], alone: bool) -> dict[str, _Tensor]:
    """Without an index, only the files' names say how many there should be."""
    series = {(x[1], x[3], int(x[4])) for x in map(_SHARD.fullmatch, files) if x and not alone}
    expected = {f"{start}{number:05d}{end}" for start, end, count in series for number in range(1, count + 1)}
    if missing := sorted(expected - set(files)):
        raise DamageError(f"shards are missing:{listing(missing)}")
    found: dict[str, _Tensor] = {}
    for header in for_each(files, lambda file: _read_header(folder / file)):
        if twice := sorted(found.keys() & header.keys()):
            one, other = found[twice[0]].file.name, header[twice[0]].file.name
            raise UsageError(f"{one} and {other} in {folder} both hold {twice[0]}; name one of them.")
        found |= header
    return found


def _read_header(file: Location) -> dict[str, _Tensor]:
    def read(offset: int, length: int) -> bytes:
        return bytes(reading(file.name, lambda: file.read_range(offset, length)))

    try:
        size = reading(file.name, file.size)
        length = int.from_bytes(read(0, 8), "little") if size > 8 else 0
        if not 0 < length <= size - 8:
            raise ValueError("it has no header, or ends within it")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header has {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        header = json.loads(read(8, length), object_pairs_hook=_without_repeats)
        header.pop(METADATA, None)
        tensors, end = {}, 0
        for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            leaf = _leaf(name, entry, file)
            nbytes, half_byte = divmod(leaf.nbytes, 2 if leaf.dtype == PACKED else 1)
            begin, end = end, end + nbytes
            if entry["data_offsets"] != [begin, end] or half_byte:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            if 8 + length + end > size:
                raise ValueError(f"it does not hold all of {name}")
            tensors[name] = _Tensor(leaf, file, 8 + length + begin)
        if 8 + length + end != size:
            raise ValueError("it goes on after its last tensor")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"{file.name} is not a whole safetensors file: {error}") from None
    return tensors


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(
            f"it names {collections.Counter(key for key, _ in pairs).most_common(1)[0][0]} twice"
        )
    return found


def _leaf(name: str, entry: Mapping[str, Any], file: Location) -> Leaf:
    if entry["dtype"] not in TYPES:
        raise UsageError(f"{name} in {file} is {entry['dtype']}; only {', '.join(TYPES)} are read.")
    shape = tuple(entry["shape"])
    is_sound = len(shape) <= MAX_RANK and all(type(size) is int and size >= 0 for size in shape)
    if not is_sound or math.prod(filter(None, shape)) > MAX_ARRAY_BYTES:
        raise ValueError(f"{name} has an impossible shape")
    leaf = Leaf((name,), Kind.NUMPY, shape, TYPES[entry["dtype"]], weak_type=False)
    return _chunked(leaf, whole((0,), len(shape)), file.capabilities)


def _chunked(leaf: Leaf, wanted: Tiling, storage: Capabilities) -> Leaf:
    """A chunk keeps within what one group of hosts wants, unless that makes its ranges too short to be worth
    a request each. On the axis on which it is cut to size it keeps within a cell, to be read in place."""
    least_range = 2**14 if storage.reads_in_place else 2**20
    cell, block = wanted.cell_shape(leaf.shape), wanted.block_shape(leaf.shape)
    widths, nbytes = [1] * len(leaf.shape), leaf.numpy_dtype.itemsize
    for axis in reversed(range(len(leaf.shape))):
        is_short = axis > 0 and block[axis] * nbytes < least_range
        widths[axis] = max(1, leaf.shape[axis]) if is_short else block[axis]
        if widths[axis] > (most := max(1, storage.chunk_bytes // nbytes)):
            widths[axis] = next((x for x in range(most, most // 16, -1) if cell[axis] % x == 0), most)
            break
        nbytes *= widths[axis]
    return dataclasses.replace(leaf, chunk_shape=tuple(widths))


def _read_box(tensor: _Tensor, box: Box, place: np.ndarray | None) -> np.ndarray:
    leaf, shape = tensor.leaf, [part.stop - part.start for part in box]
    itemsize = leaf.numpy_dtype.itemsize
    raw = np.empty(math.prod(shape) * itemsize, np.uint8) if place is None else place
    starts = _starts(leaf.shape, box)
    for start, row in zip(starts, raw.reshape(len(starts), -1), strict=True):
        if leaf.dtype == PACKED:
            _fill(pairs := np.empty((start % 2 + len(row) + 1) // 2, np.uint8), tensor, start // 2)
            row[:] = np.stack([pairs & 15, pairs >> 4], -1).ravel()[start % 2 :][: len(row)]
        else:
            _fill(row, tensor, start * itemsize)
    return raw.view(leaf.numpy_dtype).reshape(shape)


def _starts(shape: Shape, box: Box) -> list[int]:
    """The first element of each range that the box is made of."""
    last_cut = max((axis for axis, part in enumerate(box) if part != slice(0, shape[axis])), default=0)
    starts = np.zeros(1, np.int64)
    for axis, (size, part) in enumerate(zip(shape, box, strict=True)):
        stop = part.stop if axis < last_cut else part.start + 1
        starts = np.add.outer(starts * size, np.arange(part.start, stop))
    return starts.ravel().tolist()


def _fill(raw: np.ndarray, tensor: _Tensor, offset: int) -> None:
    if tensor.file.read_into(tensor.offset + offset, [raw]) < len(raw):
        raise DamageError("the file ends within it")
