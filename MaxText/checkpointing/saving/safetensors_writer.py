"""Writing a folder of safetensors from values that come piece by piece.

The library of that name needs all tensors of a file in memory at once.

1. A note marks the folder as unfinished, so that we do not load it, and the next attempt may clear it.
2. Each file of weights is written, and read back. Until the last is whole, no other reader finds a model.
3. The index and the model's other files follow, and the note goes.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from ...runtime.errors import StorageError, UsageError, listing
from ...runtime.storage import Location
from ..arrays.checksums import raw_bytes
from ..arrays.tree import Kind, Leaf
from ..directory import space
from ..directory.listing import NOTE
from ..format.safetensors import CODES, INDEX, METADATA, PACKED, SINGLE_FILE

_WEIGHTS = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors")


def _leftovers(folder: Location, others: Collection[str]) -> list[str]:
    """Refuses a folder that holds anything but a killed attempt's files, and returns those."""
    names, own = folder.children(), {NOTE, INDEX, *(path.partition("/")[0] for path in others)}
    if not folder.is_file() and all(NOTE in names and (x in own or _WEIGHTS.fullmatch(x)) for x in names):
        return [x for x in folder.files() if x in (INDEX, *others) or _WEIGHTS.fullmatch(x)]
    raise UsageError(f"{folder} is not an empty folder. Choose another, or remove it yourself.")


def write(
    folder: Location,
    leaves: Sequence[Leaf],
    pieces: Iterator[np.ndarray],
    file_bytes: float,
    others: Mapping[str, bytes] = {},
) -> None:
    """Writes each leaf under its dotted name; strings go into the metadata.

    Args:
        folder: a new or empty one.
        leaves: those of wider types first, so that every tensor is aligned.
        pieces: the arrays' elements, in that order and in C order. No piece spans two arrays.
        file_bytes: the most for one file, unless the largest tensor is more.
        others: further files by path, which are written last and in this order.
    """
    arrays = [leaf for leaf in leaves if leaf.has_chunks]
    if problems := [f"{leaf.label} {problem}" for leaf in arrays if (problem := _problem(leaf))]:
        raise UsageError(f"Safetensors cannot hold this tree:{listing(problems)}")
    metadata = {f"/{leaf.path}": leaf.text for leaf in leaves if leaf.kind is Kind.STRING} | {"format": "pt"}
    files, total = _files(arrays, file_bytes), sum(map(_size, arrays))
    if len(files) > 1:
        homes = {leaf.name: name for name, held in files.items() for leaf in held}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        others = {INDEX: json.dumps(index, indent=2).encode() + b"\n", **others}

    folder.remove_files(_leftovers(folder, others))
    folder.make_folder()
    space.require_free(folder, total)
    with contextlib.suppress(FileExistsError):
        (folder / NOTE).create([])
    folder.sync()
    try:
        for name, held in files.items():
            _create_checked(folder / name, _content(held, metadata, pieces))
        for path, content in others.items():
            _create_checked(folder / path, iter([content]))
        folder.sync_folders()
    except BaseException:
        with contextlib.suppress(OSError):
            folder.remove_files([*files, *others])
            (folder / NOTE).remove_file()
        raise
    (folder / NOTE).remove_file()
    folder.sync()


def _problem(leaf: Leaf) -> str | None:
    if leaf.dtype not in CODES:
        return f"is {leaf.dtype}, a type that the format lacks"
    if leaf.dtype == PACKED and leaf.nbytes % 2:
        return "has an odd number of 4-bit values"
    return "has the name of the format's own entry" if leaf.name == METADATA else None


def _size(leaf: Leaf) -> int:
    return leaf.nbytes // (2 if leaf.dtype == PACKED else 1)


def _files(arrays: list[Leaf], file_bytes: float) -> dict[str, list[Leaf]]:
    groups: list[list[Leaf]] = [[]]
    total, most = 0, max([file_bytes, *map(_size, arrays)])
    for leaf in arrays:
        if total + _size(leaf) > most:
            groups.append([])
            total = 0
        groups[-1].append(leaf)
        total += _size(leaf)
    if len(groups) == 1:
        return {SINGLE_FILE: arrays}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": held for n, held in enumerate(groups, 1)}


def _content(arrays: list[Leaf], metadata: Mapping[str, Any], pieces: Iterator[np.ndarray]) -> Iterator[Any]:
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for leaf in arrays:
        begin, end = end, end + _size(leaf)
        header[leaf.name] = {"dtype": CODES[leaf.dtype], "shape": leaf.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that readers who map the file get aligned tensors
    yield len(text).to_bytes(8, "little") + text
    for leaf in arrays:
        missing, odd = leaf.nbytes, np.empty(0, np.uint8)
        while missing:
            raw = raw_bytes(next(pieces))
            missing -= len(raw)
            if leaf.dtype == PACKED:
                raw, odd = np.split(np.concatenate([odd, raw]), [(len(odd) + len(raw)) // 2 * 2])
                raw = raw[::2] & 15 | raw[1::2] << 4
            yield raw


def _create_checked(file: Location, parts: Iterator[Any]) -> None:
    crc = 0

    def summed() -> Iterator[memoryview]:
        nonlocal crc
        for part in parts:
            crc = google_crc32c.extend(crc, part)
            yield memoryview(part)

    file.create(summed())
    file.forget_cached()
    if file.crc32c() != crc:
        raise StorageError(f"What was written to {file} does not read back, and is removed.")
