"""The manifest: what a step holds, where it came from, and the checksums of its small files."""

import dataclasses
import json
import math
import os
import re
from typing import Any

from ...runtime.errors import DamageError, UsageError
from ...runtime.gc_pause import collector_paused
from ..arrays import tree
from ..arrays.tree import Kind, Leaf
from . import zarr

FILE = "_MANIFEST.json"
FORMAT_VERSION = 1

# Metadata that claims more than this is refused before anything is allocated.
MAX_FILE_BYTES = 2**30
MAX_RANK = 32
MAX_ARRAY_BYTES = 2**44
MAX_CHUNK_BYTES = 2**36
MAX_CHUNKS = 2**24

_CHECKSUM = re.compile(rb'"crc32c": "([0-9a-f]{8})"')
_BLANK = b"00000000"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    step: int
    time: float
    run_id: str
    launch_id: str
    resumed_from: int | None = None
    previous_step: int | None = None
    """The newest step in the checkpoint folder when this one was taken."""
    metrics: dict[str, Any] | None = None
    metadata: Any = None
    config: dict[str, Any] | None = None
    mesh: dict[str, int] | None = None
    process_count: int = 1
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    use_ocdbt: bool = True
    compressed: bool = False
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    """The CRC-32C of every file that holds no chunks, by its path in the step."""
    chunk_files: dict[str, int] = dataclasses.field(default_factory=dict)
    """Without OCDBT: the CRC-32C that each chunk ends in, so that one from another save is noticed."""
    leaves: list[Leaf] = dataclasses.field(default_factory=list)

    @collector_paused()
    def encode(self) -> bytes:
        """JSON, whose "crc32c" is that of the whole file with zeros in its place."""
        fields = [field.name for field in dataclasses.fields(Leaf)]
        leaves = [{name: getattr(leaf, name) for name in fields} for leaf in self.leaves]
        content = {
            "format_version": FORMAT_VERSION,
            "crc32c": _BLANK.decode(),
            **vars(self),
            "leaves": leaves,
        }
        blank = json.dumps(content).encode()
        return blank.replace(_BLANK, b"%08x" % zarr.checksum(blank), 1)

    @classmethod
    def decode(cls, data: bytes, where: object) -> "Manifest":
        try:
            content = json.loads(data)
            version = content.pop("format_version")
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{where} has format version {version}, and this release reads up to version "
                    f"{FORMAT_VERSION}. Upgrade maxtext-checkpointing."
                )
            found = _CHECKSUM.search(data)
            if not found or int(found[1], 16) != zarr.checksum(data.replace(found[1], _BLANK, 1)):
                raise ValueError("its checksum does not match")
            del content["crc32c"]
            manifest = cls(**{**content, "leaves": [_leaf(**entry) for entry in content["leaves"]]})
            if outside := [path for path in manifest.files if not is_inside(path)]:
                raise ValueError(f"it names {outside[0]!r}, which is outside the step")
            check_limits(manifest.leaves)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamageError(f"{FILE}: {error}") from error
        return manifest


def _leaf(keys: list[Any], kind: str, shape: list[int], chunk_shape: list[int], **rest: Any) -> Leaf:
    return Leaf(tuple(keys), Kind(kind), tuple(shape), chunk_shape=tuple(chunk_shape), **rest)


def is_inside(path: str) -> bool:
    """Whether a relative path stays below its folder. Only on Windows can ":" and "\\" lead out of it."""
    return not (os.name == "nt" and re.search(r"[\\:]", path)) and not {"", ".", ".."} & set(path.split("/"))


def check_limits(leaves: list[Leaf]) -> None:
    """Raises `ValueError` for names or sizes that no real checkpoint has."""
    if problems := tree.name_problems(leaves):
        raise ValueError(problems[0])
    distinct = {(leaf.shape, leaf.chunk_shape, leaf.dtype): leaf for leaf in leaves if leaf.has_chunks}
    for leaf in distinct.values():
        plausible = (
            leaf.dtype in tree.DTYPES
            and len(leaf.shape) == len(leaf.chunk_shape) <= MAX_RANK
            and all(isinstance(size, int) and size >= 0 for size in leaf.shape)
            and all(isinstance(size, int) and size >= 1 for size in leaf.chunk_shape)
            and leaf.nbytes <= MAX_ARRAY_BYTES
            and leaf.chunk_bytes <= min(MAX_CHUNK_BYTES, max(4 * leaf.nbytes, 2**26))
            and math.prod(leaf.chunk_grid) <= MAX_CHUNKS
        )
        if not plausible:
            raise ValueError(
                f"{leaf.path} claims to be {leaf.type_name} in chunks of {list(leaf.chunk_shape)}"
            )
