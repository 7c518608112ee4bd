"""Writing a step whose chunks come from other steps, a few at a time, and checking it before it counts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from ..checkpointing import Checkpoint, Leaf, Options
from ..checkpointing.arrays.tiling import Index, indices
from ..checkpointing.directory import commit
from ..checkpointing.directory.listing import OUR_TEMPORARY
from ..checkpointing.format import orbax_metadata
from ..checkpointing.format.manifest import Manifest
from ..checkpointing.format.native import checksum_of_file
from ..checkpointing.format.range_reader import reading
from ..checkpointing.restoring.verify import Verification
from ..checkpointing.saving import standalone, step_writer
from ..checkpointing.saving.draft import Draft
from ..checkpointing.saving.items import Items
from ..checkpointing.saving.snapshot import Share, Snapshot
from ..runtime.concurrency.bounded_io import for_each
from ..runtime.concurrency.progress import Progress
from ..runtime.errors import StorageError, UsageError, listing
from ..runtime.log import format_bytes
from ..runtime.storage import Location

ChunkSource = Callable[[Leaf], Callable[[Index], np.ndarray]]
"""For a leaf of the new step, what gives its chunks without their padding. Several threads call that."""
Watch = Callable[[str, int], contextlib.AbstractContextManager[Any]]
"""Takes a label and a number of bytes, and gives a progress bar."""

_WRITING = Options(checkpoint_storage_concurrent_gb=0.5, checkpoint_reuse_unchanged=False)
_BLOCK_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A step to be written."""

    manifest: Manifest
    chunks: ChunkSource
    model: Checkpoint
    """The step that has the items which are not trees, and Orbax's notes on those which are."""
    loose_files: Mapping[str, bytes]
    """Files for people to edit. They lie in the step, and the manifest does not cover them."""

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.manifest.leaves)

    def write(self, out: Location, watch: Watch) -> None:
        """`out` appears whole and verified, or not at all. A killed attempt's leftover is cleared first."""
        progress, step = Progress(), self.manifest.step
        launch_id, renames_folders = standalone.prepare(out, progress)
        strategy = commit.strategy(renames_folders)(out.parent, launch_id, standalone.OneName(out.name))
        for name in out.parent.children() if renames_folders else ():
            if name.startswith(f"{out.name}{OUR_TEMPORARY}"):
                strategy.erase(strategy.disarm(out.parent / name), progress)
        folder = strategy.staging(step)
        try:
            strategy.begin(step, progress)
            self._require_room(folder)
            with watch("Writing", self.nbytes) as bar:
                self._fill(folder, progress, bar.update)
            with watch("Verifying", self.nbytes) as bar:
                _verify(folder, bar.update)
            strategy.commit(step, lambda: None)
        except BaseException:
            with contextlib.suppress(OSError):
                strategy.discard(step, lambda: None, Progress())
            raise

    def _require_room(self, folder: Location) -> None:
        if not self.manifest.compressed and (free := folder.free_bytes()) is not None and free < self.nbytes:
            raise UsageError(
                f"This needs {format_bytes(self.nbytes)}, and {folder.parent} has {format_bytes(free)} free."
            )

    def _fill(self, folder: Location, progress: Progress, on_progress: Callable[[int], None]) -> None:
        described = self.manifest.items
        trees = [name for name, item in described.items() if item.has_leaves]
        notes = {name: self._orbax_file(name, orbax_metadata.TREE_METADATA) for name in trees}
        shardings = {name: self._orbax_file(name, orbax_metadata.SHARDINGS) for name in trees}
        stream = _Stream(
            self,
            [shardings[x.item].get(orbax_metadata.encode_name(x.name)) for x in self.manifest.leaves],
            on_progress,
        )
        custom_metadata = {name: each.get("custom_metadata") for name, each in notes.items()}
        draft = Draft(
            self.manifest, cast(Snapshot, stream), Items(described, dict.fromkeys(trees), custom_metadata)
        )
        receipt = step_writer.write_share(folder, draft, _WRITING, progress, 0)
        files = [(x, name) for x in described if x not in trees for name in self.model.file_names(x)]
        receipt["files"] |= dict(for_each(files, lambda file: self._copy_file(folder, *file)))
        step_writer.write_metadata(folder, draft, [receipt], {}, progress)
        step_writer.write_files(folder, self.loose_files, progress)

    def _orbax_file(self, item: str, name: str) -> dict[str, Any]:
        return self.model.json(item, name) if self.model.has_file(item, name) else {}

    def _copy_file(self, folder: Location, item: str, name: str) -> tuple[str, int]:
        """Returns its path, and the checksum that the copy must have."""
        source, path, manifest = (
            self.model.folder(item) / name,
            f"{item}/{name}",
            self.model.reader_of(item).manifest,
        )
        with reading(path, source.open) as stream:
            (folder / path).create(iter(functools.partial(stream.read, _BLOCK_BYTES), b""))
        return path, manifest.files[path] if manifest else checksum_of_file(source)


@dataclasses.dataclass
class _Stream:
    """Stands in for the `Snapshot` of a save, and holds no values."""

    rewrite: Rewrite
    shardings: list[str | None]
    on_progress: Callable[[int], None]

    @property
    def nbytes(self) -> int:
        return self.rewrite.nbytes

    def drain(self) -> Iterator[Share]:
        for leaf in self.rewrite.manifest.leaves:
            if leaf.has_chunks:
                yield _LazyShare(leaf, self.rewrite.chunks(leaf), self.on_progress)


class _LazyShare(Share):
    """A chunk is read by the thread that writes it."""

    def __init__(self, leaf: Leaf, read: Callable[[Index], np.ndarray], on_progress: Callable[[int], None]):
        super().__init__(leaf, leaf.chunk_shape, list(indices(leaf.chunk_grid)), {})
        self._read, self._on_progress = read, on_progress

    def chunk(self, index: Index) -> np.ndarray:
        values = self._read(index)
        self._on_progress(values.nbytes)
        return Share(self.leaf, self.cell_shape, [index], {index: values}).chunk(index)


def _verify(folder: Location, on_progress: Callable[[int], None]) -> None:
    for_each(folder.files(), lambda name: (folder / name).forget_cached())
    found = Verification(folder).run(on_progress)
    if damage := [each.problem for each in found if each.file != orbax_metadata.MARKER]:  # which comes next
        raise StorageError(
            f"What was written to {folder} does not read back, and is removed:{listing(damage)}"
        )
