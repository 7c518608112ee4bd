"""A model's safetensors files: the header's length in 8 bytes, a JSON header, and the tensors' bytes.

The library of that name maps whole local files into memory. This reads one tensor at a time, from a bucket
too, and writes without a second copy.
"""

import dataclasses
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..runtime.errors import DamageError, UsageError
from ..runtime.storage import Location
from .folders import as_json, read_json

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"

_TYPES = {"F32": np.dtype(np.float32), "BF16": np.dtype(jnp.bfloat16), "F16": np.dtype(np.float16)}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    file: Location
    offset: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        with self.file.open() as file:
            file.seek(self.offset)
            return np.frombuffer(file.read(self.nbytes), self.dtype).reshape(self.shape)


def open_model(folder: Location) -> dict[str, StoredTensor]:
    """Reads the headers only."""
    names = folder.children()
    if SINGLE_FILE in names:
        return _read_header(folder / SINGLE_FILE)
    if INDEX not in names:
        raise UsageError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. PyTorch's .bin and .pth files are pickles, "
            "which can run code, and are not read: save the model as safetensors first."
        )
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict):
        raise DamageError(f"{folder / INDEX} has no weight_map.")
    if missing := sorted({str(home) for home in homes.values() if home not in names}):
        raise DamageError(f"{INDEX} names files that are not in {folder}: {', '.join(missing)}.")
    return {
        name: tensor
        for home in sorted(set(homes.values()))
        for name, tensor in _read_header(folder / home).items()
        if homes.get(name, home) == home
    }


def _read_header(file: Location) -> dict[str, StoredTensor]:
    size, tensors = file.size(), {}
    try:
        with file.open() as stream:
            start = 8 + int.from_bytes(stream.read(8), "little")
            if start > min(size, _MAX_HEADER_BYTES):
                raise ValueError("it has no header")
            header = json.loads(stream.read(start - 8))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _TYPES:
                raise UsageError(f"{name} in {file} is {entry['dtype']}; only {', '.join(_TYPES)} are read.")
            begin, end = map(int, entry["data_offsets"])
            tensor = StoredTensor(
                file, start + begin, tuple(map(int, entry["shape"])), _TYPES[entry["dtype"]]
            )
            if begin < 0 or end - begin != tensor.nbytes or start + end > size:
                raise ValueError(f"it does not hold all of {name}")
            tensors[name] = tensor
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"{file} is not a whole safetensors file: {error}.") from None
    return tensors


def write_model(
    folder: Location, shapes: Mapping[str, Shape], dtype: Any, arrays: Iterator[np.ndarray], file_bytes: float
) -> None:
    """Writes `arrays`, which come in the order of `shapes`, with one file in memory at a time.

    A file has at most `file_bytes`, or the size of the largest tensor if that is more.
    """
    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
    groups = _group(sizes, max(file_bytes, *sizes.values()))
    code = next(code for code, known in _TYPES.items() if known == dtype)
    homes: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in names:
            begin, end = end, end + sizes[name]
            header[name] = {"dtype": code, "shape": shapes[name], "data_offsets": [begin, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # so that readers who map the file get aligned tensors
        home = SINGLE_FILE if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        with io.BytesIO() as content:
            content.write(len(text).to_bytes(8, "little") + text)
            for _ in names:
                content.write(next(arrays).reshape(-1).view(np.uint8).data)
            (folder / home).write_bytes(content.getvalue())
        homes |= dict.fromkeys(names, home)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / INDEX).write_bytes(as_json(index))


def _group(sizes: Mapping[str, int], most: float) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    total = 0
    for name, size in sizes.items():
        if total + size > most:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += size
    return groups
