"""Taking over an earlier step's files instead of writing their chunks again (`checkpoint_reuse_unchanged`).

A step holds each such file itself, as a hard link or a copy on the server, so it never depends on another
step's folder. Each process decides for its own chunks, in the background:

1. The tier names the `Donors`, and their chunk tables give each chunk's hash and file.
2. Chunks that lie together in a donor's file are bundled, and hashed together.
3. If nearly all of that file is still wanted, it is taken over. Now and then it is first read and checked.
4. The other chunks are written: those that have just changed to one file, and the rest to another.
"""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from ...runtime.errors import DamageError, StorageError
from ...runtime.log import logger
from ...runtime.storage import Location
from ..arrays.checksums import checksum, raw_bytes
from ..arrays.tiling import Index
from ..arrays.tree import Leaf
from ..format import zarr
from ..format.chunk_table import Numbering, Row, span_of
from ..format.manifest import Manifest, is_inside
from ..format.native import NativeCheckpoint
from .source import Share

_LEAST_WANTED = 7 / 8  # of a file's bytes; the rest is carried along for nothing
_CHECK_PERIOD = 8  # a file is read again before every so many-th use

_Name = tuple[str, str, Index]


class Donors(NamedTuple):
    """The earlier steps that a save looks at."""

    source: Location | None = None
    """Its files may be taken over."""
    fallback: Location | None = None
    """The step that a restore would try if the new one were damaged. The two must share no file."""


class Chunk(NamedTuple):
    share: Share
    at: Index
    digest: bytes = b""
    changed: bool = False
    """Whether it differs from the previous step's, and so will probably change again."""

    @property
    def name(self) -> _Name:
        return self.share.leaf.item, self.share.leaf.name, self.at


class _Earlier:
    """What a step's tables say of this process's chunks. One that is damaged, or not ours, says nothing."""

    def __init__(
        self, step: Location | None, new: Manifest, planned: Sequence[tuple[Leaf, list[Index]]]
    ) -> None:
        self.rows: dict[_Name, Row] = {}
        self.origins: set[int] = set()
        self.time, self.is_of_this_launch = 0.0, False
        if step:
            with contextlib.suppress(DamageError):
                self._read(NativeCheckpoint(step), new, planned)

    def _read(
        self, step: NativeCheckpoint, new: Manifest, planned: Sequence[tuple[Leaf, list[Index]]]
    ) -> None:
        old = step.manifest
        self.time = old.time
        self.is_of_this_launch = (old.launch_id, old.resumed_from) == (new.launch_id, new.resumed_from)
        if (old.use_ocdbt, old.codec) != (new.use_ocdbt, new.codec):
            return
        for item in {leaf.item for leaf, _ in planned} & {leaf.item for leaf in old.leaves}:
            table, leaves = step.table(item), step.tree(item)
            alike = [x for x in planned if x[0].item == item and _is_cut_alike(x[0], leaves.get(x[0].name))]
            chunks = [(leaf, at) for leaf, indices in alike for at in indices]
            numbering = Numbering(leaves.values())
            rows = zip(chunks, table.find([numbering.of(*chunk) for chunk in chunks]), strict=True)
            self.rows |= {(item, leaf.name, at): row for (leaf, at), row in rows if row and row.digest}
            self.origins |= table.origins()


def _is_cut_alike(leaf: Leaf, old: Leaf | None) -> bool:
    layout = (leaf.shape, leaf.chunk_shape, leaf.dtype)
    return old is not None and old.has_chunks and (old.shape, old.chunk_shape, old.dtype) == layout


class Reuse:
    """For one save of one process, whose chunks are `planned`."""

    def __init__(
        self,
        folder: Location,
        manifest: Manifest,
        planned: Sequence[tuple[Leaf, list[Index]]],
        donors: Donors,
    ) -> None:
        self._folder, self._source = folder, donors.source or folder
        try:
            source, fallback = (_Earlier(step, manifest, planned) for step in donors)
        except StorageError as error:
            logger.warning("Step %d is written whole. %s", manifest.step, error)
            source = fallback = _Earlier(None, manifest, planned)
        self._previous = max(source, fallback, key=lambda step: step.time).rows
        # A restart may be due to a rotten file, which the source can share with the step that was given up.
        self._checks_all = not source.is_of_this_launch
        self._offered = {
            name: row
            for name, row in source.rows.items()
            if not row.changed and row.origin not in fallback.origins
        }

    def bundles(self, chunks: Iterable[Chunk], file_bytes: int) -> Iterator[list[Chunk]]:
        """The chunks of each file on offer, together. The others come singly, but a file's worth in a row."""
        counts = collections.Counter(row.origin for row in self._offered.values())
        waiting: dict[int, list[Chunk]] = collections.defaultdict(list)
        loose: list[list[Chunk]] = []
        loose_bytes = 0
        for chunk in chunks:
            if row := self._offered.get(chunk.name):
                waiting[row.origin].append(chunk)
                if len(waiting[row.origin]) == counts[row.origin]:
                    yield waiting.pop(row.origin)
                continue
            loose.append([chunk])
            if (loose_bytes := loose_bytes + chunk.share.leaf.chunk_bytes) >= file_bytes:
                yield from loose
                loose, loose_bytes = [], 0
        yield from loose

    def take(self, bundle: list[Chunk]) -> tuple[list[tuple[Chunk, Row]], list[Chunk]]:
        """Returns the chunks that the step now has, with their rows, and those that are left to write."""
        chunks = [self._hashed(chunk) for chunk in bundle]
        offers = [(chunk, self._offered.get(chunk.name)) for chunk in chunks]
        same = [(chunk, row) for chunk, row in offers if row and row.digest == chunk.digest]
        if not (same and self._take_file(same)):
            return [], chunks
        left = [chunk for chunk, row in offers if not row or row.digest != chunk.digest]
        return [(chunk, row._replace(reuses=row.reuses + 1)) for chunk, row in same], left

    def _hashed(self, chunk: Chunk) -> Chunk:
        digest = xxhash.xxh3_128_digest(raw_bytes(chunk.share.chunk(chunk.at)))
        previous = self._previous.get(chunk.name)
        return chunk._replace(digest=digest, changed=previous is not None and previous.digest != digest)

    def _take_file(self, wanted: list[tuple[Chunk, Row]]) -> bool:
        (chunk, first), rows = wanted[0], [row for _, row in wanted]
        path = f"{chunk.share.leaf.item}/{span_of(first, chunk.share.leaf, chunk.at).file}"
        file = self._source / path
        try:
            if not is_inside(path) or (size := file.size()) < max(row.offset + row.length for row in rows):
                raise DamageError("it is cut short")
            if sum(row.length for row in rows) < _LEAST_WANTED * size:
                return False
            if self._checks_all or (first.origin + first.reuses) % _CHECK_PERIOD == 0:  # each in its own turn
                _check(file, size, rows)
            file.share_to(self._folder / path)
        except (DamageError, FileNotFoundError) as error:
            reason = error if isinstance(error, DamageError) else "it is missing"
            logger.warning("%s is damaged (%s), so its arrays are written anew.", file, reason)
            return False
        except OSError as error:
            _warn_of_no_sharing(self._folder.parent, error.strerror or type(error).__name__)
            return False
        return True


def _check(file: Location, size: int, rows: list[Row]) -> None:
    file.forget_cached()
    data = file.read_range(0, size)
    for row in rows:
        stored = zarr.Stored.of(data[row.offset : row.offset + row.length])
        if not checksum(stored.body) == stored.checksum == row.crc32c:
            raise DamageError("its checksum does not match")


@functools.cache
def _warn_of_no_sharing(run: Location, reason: str) -> None:
    logger.warning("A file in %s could not be linked or copied (%s), so it was written again.", run, reason)
