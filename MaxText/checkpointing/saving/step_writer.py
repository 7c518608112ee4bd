"""Writing a draft as a step: what each process writes, what process 0 adds, and the votes around both.

This runs in the background and needs no collectives. The package's `manager` numbers the whole protocol.
"""

import base64
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import (
    CheckpointError,
    StorageError,
    SupersededError,
    UsageError,
    WriteRefusedError,
    is_full,
    is_lasting,
)
from ...runtime.job.agreement import Channel
from ...runtime.storage import Location, SetUpError
from ..arrays import finite
from ..arrays.checksums import checksum
from ..arrays.finite import Flaw
from ..directory.commit import Commit, Guard
from ..format import chunk_table, iterator_state, ocdbt_writer, orbax_metadata, zarr
from ..format import manifest as manifests
from ..format.chunk_table import ChunkTable, Numbering
from ..format.manifest import Manifest
from ..options import Options
from .data_files import write_chunks
from .draft import Draft
from .items import require_small
from .reuse import Donors

_SETTLE_SECONDS = 1.0


class Receipt(TypedDict):
    """What a process has written, as it tells process 0."""

    tables: dict[str, str]
    """Its rows of each tree's chunk table, in base64."""
    files: dict[str, int]
    """The checksums of its other files, by path."""
    positions: dict[str, str]
    """Its entry in each iterator's index."""
    not_finite: dict[str, Flaw]


@dataclasses.dataclass(frozen=True)
class Hooks:
    """What the owner of the folder adds to a save. Process 0 calls them."""

    guard: Guard = lambda: None
    """Before any change."""
    prepare: Callable[[Progress], None] = lambda progress: None
    """Before the step is begun."""
    donors: Donors | None = None
    """Unchanged chunks are taken over from these steps."""
    timed: Callable[[list[float]], None] = lambda seconds: None
    """Is told how long each process took to write."""
    check: Callable[[Location, Progress], None] = lambda folder, progress: None
    """Once all is written to that folder, and before it counts."""
    folder_mode: int | None = None


def write_step(
    channel: Channel, commit: Commit, draft: Draft, options: Options, hooks: Hooks | None = None
) -> None:
    """Writes and commits on all processes."""
    hooks = hooks or Hooks()
    step = draft.manifest.step
    folder, phase = commit.staging(step), f"saving step {step}"
    by_default = options.checkpoint_compression == "auto" and not folder.capabilities.file_system
    fits = all(x.chunk_bytes <= zarr.MOST_COMPRESSED_BYTES for x in draft.manifest.leaves if x.has_chunks)
    draft = draft.stamped(compressed=(draft.manifest.compressed or by_default) and fits)
    receipts: list[Receipt] = []

    def begin(progress: Progress) -> None:
        with _explaining(folder):
            hooks.guard()
            hooks.prepare(progress)
            commit.begin(step, progress, hooks.folder_mode)
            for name in draft.items.self_saving:
                (folder / name).make_folder(hooks.folder_mode)

    def write(progress: Progress) -> tuple[Receipt, float]:
        rank, started = channel.members.index(channel.process), time.monotonic()
        receipt = write_share(folder, draft, options, progress, rank, hooks.donors)
        for finish in draft.started.result() if draft.items.self_saving else ():
            finish()
            progress.advance()
        return receipt, time.monotonic() - started

    def collect(votes: list[tuple[Receipt, float]]) -> None:
        receipts.extend(receipt for receipt, _ in votes)
        hooks.timed([seconds for _, seconds in votes])

    def complete(progress: Progress) -> None:
        def may_commit() -> None:
            hooks.guard()
            progress.advance()  # which raises if the phase was given up, and its files may be going

        hooks.guard()
        entries = {
            name: [receipt["positions"][name] for receipt in receipts] for name in draft.items.positions
        }
        sizes = write_metadata(folder, draft, receipts, entries, progress)
        with _explaining(folder):
            _require_whole(folder, sizes)
            hooks.check(folder, progress)
            commit.commit(step, may_commit)

    try:
        try:
            channel.lead(phase, begin)
        except BaseException as error:
            draft.begun.set_exception(error)
            raise
        draft.begun.set_result(None)
        channel.run(phase, write, collect)
        channel.lead(f"committing step {step}", complete)
    except (CheckpointError, KeyboardInterrupt):
        _clean_up(
            channel, f"removing the unfinished step {step}", lambda p: commit.discard(step, hooks.guard, p)
        )
        raise


def _require_whole(folder: Location, sizes: Mapping[str, int]) -> None:
    """A cleaner or a person may have removed files while the job was suspended."""
    listed = folder.files()
    for path in (path for path, size in sizes.items() if listed.get(path, -1) < size):
        # A mount's listing may be older than another host's file.
        if not (folder / path).is_file() or (folder / path).size() < sizes[path]:
            raise StorageError(f"{folder / path} was removed or cut short while the step was being written.")


def _clean_up(channel: Channel, phase: str, discard: Callable[[Progress], None]) -> None:
    """Briefly, since the real error is waiting to be raised. The next start clears whatever stays."""
    timeout, channel.timeout = channel.timeout, min(channel.timeout, 2 * _SETTLE_SECONDS)
    try:
        with contextlib.suppress(CheckpointError):
            channel.run(phase, lambda _: channel.settle(_SETTLE_SECONDS))
        channel.lead(phase, discard)
    except SupersededError:
        raise  # the true cause: the newer launch cleared away what we were writing
    except CheckpointError:
        pass
    finally:
        channel.timeout = timeout


def write_share(
    folder: Location,
    draft: Draft,
    options: Options,
    progress: Progress,
    rank: int,
    donors: Donors | None = None,
) -> Receipt:
    """Writes this process's chunks, and its iterators' states."""
    positions = draft.items.positions
    files = {f"{item}/{name}": data for item, own in positions.items() for name, data in own.files.items()}
    with _explaining(folder):
        tables, flaws = write_chunks(folder, draft.manifest, draft.source, options, progress, rank, donors)
    return Receipt(
        tables={item: base64.b64encode(table.encode()).decode() for item, table in tables.items()},
        files=write_files(folder, files, progress),
        positions={item: own.entry for item, own in positions.items()},
        not_finite=flaws,
    )


def write_files(folder: Location, files: Mapping[str, bytes], progress: Progress) -> dict[str, int]:
    """Returns their checksums.

    No file is ever replaced, so a superseded job cannot spoil its successor's step.
    """
    for path, data in files.items():
        require_small(path, len(data))
    with _explaining(folder):
        for_each(files, lambda path: (folder / path).create([files[path]]), progress)
    return _checksums(files)


@gc_paused()
def write_metadata(
    folder: Location,
    draft: Draft,
    receipts: list[Receipt],
    entries: Mapping[str, list[str]],
    progress: Progress,
    is_part: bool = False,
) -> dict[str, int]:
    """Writes every other file of the step, given all processes' `entries` for each iterator's index.

    With `is_part`, the receipts are of some processes only, and nothing is written for stock Orbax.
    Returns the least size of each file of the step.
    """
    manifest, files, headers = draft.manifest, dict(draft.items.files), dict[str, bytes]()
    sizes: dict[str, int] = {}
    files |= {f"{item}/{iterator_state.INDEX}": iterator_state.index(each) for item, each in entries.items()}
    for item in draft.items.trees:
        table = ChunkTable.joined([ChunkTable.decode(base64.b64decode(x["tables"][item])) for x in receipts])
        of_tree = {chunk_table.FILE: table.encode()} | ({} if is_part else _for_orbax(draft, item, table))
        files |= {f"{item}/{path}": data for path, data in of_tree.items()}
        sizes |= {} if is_part else _data_file_sizes(manifest, item, table)
        if not (is_part or manifest.use_ocdbt):  # the manifest leaves them out, since it says what they hold
            headers |= {f"{item}/{key}": header for key, header in _headers(manifest, item).items()}
        progress.advance()
    checksums = {path: crc for receipt in receipts for path, crc in receipt["files"].items()}
    if not is_part:
        checksums |= _finalize_self_saving(folder, draft, progress)
        files |= {path: x for path, x in orbax_metadata.step_files(manifest).items() if path not in checksums}
    flaws = finite.worst(flaw for receipt in receipts for flaw in receipt["not_finite"].items())
    manifest = dataclasses.replace(manifest, files=checksums | _checksums(files), not_finite=flaws)
    if not is_part:
        copies = {f"{x}/{manifests.TREE_FILE}": manifest.narrowed(x).encode() for x in draft.items.trees}
        manifest, files = (
            dataclasses.replace(manifest, files=manifest.files | _checksums(copies)),
            files | copies,
        )
    files = {manifest.place_of(path): data for path, data in (files | headers).items()}
    files |= {} if manifest.is_bare else {**draft.loose_files, manifests.FILE: manifest.encode()}
    write_files(folder, files, progress)
    sizes = {manifest.place_of(path): size for path, size in (dict.fromkeys(checksums, 0) | sizes).items()}
    return sizes | {path: len(data) for path, data in files.items()}


def _data_file_sizes(manifest: Manifest, item: str, table: ChunkTable) -> dict[str, int]:
    sizes: dict[str, int] = {}
    chunks = Numbering(leaf for leaf in manifest.leaves if leaf.item == item).chunks()
    for chunk, row in zip(chunks, table.rows(), strict=True):
        path = f"{item}/{row.file or zarr.chunk_key(*chunk)}"
        sizes[path] = max(sizes.get(path, 0), row.offset + row.length)
    return sizes


def _for_orbax(draft: Draft, item: str, table: ChunkTable) -> dict[str, bytes]:
    """A tree's files that only stock Orbax reads: its metadata and its index."""
    manifest = draft.manifest
    pairs = [
        pair for pair in zip(manifest.leaves, draft.source.shardings, strict=True) if pair[0].item == item
    ]
    leaves, shardings = [leaf for leaf, _ in pairs], [sharding for _, sharding in pairs]
    numbering = Numbering(leaves)
    if not table.is_complete(numbering):
        raise UsageError(
            f"The processes wrote {len(table.rows())} chunks instead of {numbering.count}, or some twice, so "
            "their states differ. checkpoint_sharding_validation=fast shows where."
        )
    files = orbax_metadata.tree_files(
        leaves, shardings, manifest.use_ocdbt, draft.items.custom_metadata[item]
    )
    if not (manifest.use_ocdbt and (headers := _headers(manifest, item))):
        return files
    chunks = zip(numbering.chunks(), table.rows(), strict=True)
    references = {zarr.chunk_key(*chunk): (row.file or "", row.offset, row.length) for chunk, row in chunks}
    return files | ocdbt_writer.index_files({**headers, **references})


def _headers(manifest: Manifest, item: str) -> dict[str, bytes]:
    arrays = (leaf for leaf in manifest.leaves if leaf.item == item and leaf.has_chunks)
    return {zarr.header_key(leaf): zarr.header(leaf, manifest.codec) for leaf in arrays}


def _finalize_self_saving(folder: Location, draft: Draft, progress: Progress) -> dict[str, int]:
    """Returns the checksums of all that such items have written."""
    paths = []
    for item, saver in draft.items.self_saving.items():
        saver.finalize(folder / item)
        paths += [f"{item}/{name}" for name in (folder / item).files()]

    def seal(path: str) -> int:
        (folder / path).sync()
        return (folder / path).crc32c()

    return dict(zip(paths, for_each(paths, seal, progress), strict=True))


def _checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {path: checksum(data) for path, data in files.items()}


@contextlib.contextmanager
def _explaining(folder: Location) -> Iterator[None]:
    try:
        yield
    except SetUpError:
        raise
    except FileExistsError as error:
        raise StorageError(f"{error.filename} was written by another job.") from error
    except OSError as error:
        headline = (
            f"The disk that holds {folder} is full" if is_full(error) else f"Could not write to {folder}"
        )
        raise (WriteRefusedError if is_lasting(error) else StorageError)(f"{headline}: {error}") from error
