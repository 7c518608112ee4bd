"""Writing a model's safetensors files, from tensors that come one at a time."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..checkpointing.arrays.tree import Shape
from ..checkpointing.format.safetensors import CODES, INDEX, SINGLE_FILE
from ..runtime.storage import Location
from .folders import as_json


def write_model(
    folder: Location, shapes: Mapping[str, Shape], dtype: Any, arrays: Iterator[np.ndarray], file_bytes: float
) -> None:
    """Writes `arrays`, which come in the order of `shapes`, with one file in memory at a time.

    A file has at most `file_bytes`, or the size of the largest tensor if that is more.
    """
    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
    groups = _group(sizes, max(file_bytes, *sizes.values()))
    code = CODES[np.dtype(dtype).name]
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
