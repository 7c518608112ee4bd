"""Proving, before the first training step, that the checkpoint folder works for every process."""

import contextlib
import errno
import os
import time

import numpy as np

from ...runtime.concurrency import clock
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import (
    CheckpointError,
    DamageError,
    StorageError,
    UsageError,
    WriteRefusedError,
    is_full,
    is_lasting,
)
from ...runtime.job.agreement import Channel, name_processes
from ...runtime.log import format_bytes, logger
from ...runtime.storage import Location
from ..arrays import tree
from ..directory.commit import Commit
from ..format import manifest
from ..format.native import NativeCheckpoint
from ..options import Options
from ..saving.draft import Contents, take_draft
from ..saving.step_writer import write_step
from . import retention

TOKEN = "token"
"""The file that process 0 writes, and all must see."""

_SHORT_WAIT_SECONDS = 5.0
_NFS_WAIT_SECONDS = 75.0  # a client may remember for a minute that a name is missing
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EACCES)


def refusal(run: Location, error: OSError) -> CheckpointError:
    """Explains why the first write failed."""
    if isinstance(error, CheckpointError):  # such as wrong keys for a bucket, which says what to do
        return error
    if error.filename2 and error.errno in _CANNOT_RENAME:
        return UsageError(
            f"{run} is on a mount that cannot rename a file ({error.strerror}). Use the bucket's gs:// or "
            "s3:// address, a gcsfuse mount, or a file system such as NFS or Lustre."
        )
    if not is_lasting(error):
        return StorageError(f"Could not write to {run}: {error}")
    if is_full(error):
        return WriteRefusedError(
            f"The disk that holds {run} is full. Free some space, or choose another folder."
        )
    return UsageError(
        f"{run} is not a writable folder: {error.strerror or error}. Choose another checkpoint_dir; a "
        "program that only reads can use load(), or Options(read_only=True)."
    )


def check_shared(channel: Channel, run: Location, token: Location, content: str) -> None:
    """Every process must see the file that process 0 has just written."""
    made: list[Location] = []

    def look(progress: Progress) -> bool:
        if not _appears(token, _SHORT_WAIT_SECONDS, progress):
            # NFS asks its server before it creates a file. If that works, this is not process 0's folder.
            if not token.capabilities.file_system or _can_create(token, made):
                return False
            if not _appears(token, _NFS_WAIT_SECONDS, progress):
                return False
        return token.read_bytes() == content.encode()

    try:
        blind = channel.run(
            f"looking at {run}", look, lambda votes: [p for p, seen in enumerate(votes) if not seen]
        )
    finally:
        for location in made:
            with contextlib.suppress(OSError):
                (os.remove if location == token else os.rmdir)(location.path)
    if blind:
        raise UsageError(
            f"{run} is not shared: {name_processes(blind)} cannot see what process 0 wrote there. "
            "Use a bucket, or a file system that all hosts mount at the same path."
        )


def _appears(file: Location, seconds: float, progress: Progress) -> bool:
    deadline = clock.now() + seconds
    while not (seen := file.exists()) and clock.now() < deadline:
        for folder in (file.parent.parent, file.parent):  # To open it makes NFS ask whether it has changed.
            folder.children()
        time.sleep(0.1)
        progress.advance()
    return seen


def _can_create(file: Location, made: list[Location]) -> bool:
    """Adds what it creates to `made`, innermost first."""
    missing = [file]
    while not missing[-1].parent.exists():
        missing.append(missing[-1].parent)
    try:
        for folder in reversed(missing[1:]):
            os.mkdir(folder.path)
            made.insert(0, folder)
        file.create([])
    except FileExistsError:
        return False
    except OSError:  # process 0 could write here
        return True
    made.insert(0, file)
    return True


def rehearse(channel: Channel, scratch: Commit, options: Options) -> None:
    """Saves a tiny step with a chunk from each process, and has each read its neighbour's."""
    values = np.arange(channel.process_count * 256, dtype=np.uint32).reshape(-1, 256)
    phase, contents = "trying the checkpoint folder", Contents(0, {tree.STATE: {"trial": values}})
    draft = take_draft(channel, phase, contents, options, values[0].nbytes)

    def read_a_neighbours_chunk(progress: Progress) -> None:
        _appears(scratch.target(0) / manifest.FILE, _NFS_WAIT_SECONDS, progress)
        stored, row = NativeCheckpoint(scratch.target(0)), (channel.process + 1) % channel.process_count
        if not np.array_equal(stored.read_chunks([(stored.leaves["trial"], (row, 0))])[0][0], values[row]):
            raise DamageError("It gave back other bytes than were written.")

    try:
        write_step(channel, scratch, draft, options)
        channel.run(phase, read_a_neighbours_chunk)
    except (StorageError, DamageError) as error:
        kind = WriteRefusedError if isinstance(error, WriteRefusedError) else StorageError
        raise kind(f"The checkpoint folder failed a trial save. {error}") from error


def room_needed(step_bytes: int, have: int, options: Options) -> tuple[int, int]:
    """The steps and bytes that must still fit: all that will be kept and one more, less those we `have`."""
    most = retention.most_kept(options)
    more = max(1, most + 1 - have) if most else 1
    if options.checkpoint_reuse_unchanged:  # two steps are whole, and the others may add next to nothing
        more = min(more, max(1, 2 - have))
    # Compression may halve a step; a real shortage is then reported when it comes.
    return more, more * step_bytes // (2 if options.checkpoint_compression is True else 1)


def check_space(run: Location, step_bytes: int, have: int, options: Options) -> None:
    if not step_bytes or (free := run.free_bytes()) is None:
        return
    more, needed = room_needed(step_bytes, have, options)
    if needed > free:
        raise UsageError(
            f"There is too little space in {run}: {format_bytes(free)} are free, and {more} more "
            f"checkpoint(s) of {format_bytes(step_bytes)} must fit. Free some, or lower "
            "max_num_checkpoints_to_keep. `maxtext-ckpt prune` deletes the steps that were set aside."
        )
    if (
        retention.most_kept(options) is None
        and not options.checkpoint_reuse_unchanged
        and free < 20 * step_bytes
    ):
        logger.warning(
            "%s has space for only %d more checkpoint(s), and their number has no bound. See "
            "max_num_checkpoints_to_keep.",
            run,
            free // step_bytes,
        )
