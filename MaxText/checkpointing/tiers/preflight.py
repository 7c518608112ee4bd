"""Proving, before the first training step, that the checkpoint folder works for every process."""

import errno
import pathlib
import re
import shutil
import time

import numpy as np

from ...runtime.agreement import Channel, Progress, name_processes
from ...runtime.errors import CheckpointError, DamageError, StorageError, UsageError
from ...runtime.log import format_bytes, logger
from ...runtime.storage import DiskLocation, Location, is_lasting
from ..arrays import tree
from ..directory.listing import RunFolder
from ..format.manifest import Manifest
from ..format.native import OwnCheckpoint
from ..options import Options
from ..saving.snapshot import Snapshot
from ..saving.step_writer import Draft, write_step
from . import retention

_VISIBILITY_SECONDS = 5.0
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EACCES)


def refusal(run: Location, error: OSError) -> CheckpointError:
    """Explains why the first write failed."""
    if error.filename2 and error.errno in _CANNOT_RENAME:
        return UsageError(
            f"{run} is on a mount that cannot rename a file ({error.strerror}). Use the bucket's gs:// "
            "address, a gcsfuse mount, or a file system such as NFS or Lustre."
        )
    if not is_lasting(error):
        return StorageError(f"Could not write to {run}: {error}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UsageError(f"The disk that holds {run} is full. Free some space, or choose another folder.")
    return UsageError(
        f"{run} is not a writable folder: {error.strerror or error}. Choose another checkpoint_dir; a "
        "program that only reads can use load(), or Options(read_only=True)."
    )


def must_commit_in_place(scratch: Location) -> bool:
    """Whether folders here cannot be renamed in one step. `scratch` is a free name to try it with."""
    if not isinstance(scratch, DiskLocation) or _is_on_fuse(scratch):
        return True
    (scratch / "before" / "file").write_bytes(b"")
    try:
        (scratch / "before").rename(scratch / "after")
    except OSError:
        return True
    finally:
        scratch.remove()
    return False


def _is_on_fuse(location: Location) -> bool:
    """Trying proves nothing there: gcsfuse may rename a small folder, and refuse a large one."""
    table = pathlib.Path("/proc/self/mounts")
    if not table.exists():
        return False
    path = pathlib.Path(location.path).resolve()
    mounts = [line.split()[1:3] for line in table.read_text(errors="replace").splitlines()]
    above = [(len(point), kind) for point, kind in mounts if path.is_relative_to(point.replace("\\040", " "))]
    return bool(above) and max(reversed(above), key=lambda mount: mount[0])[1].partition(".")[0] == "fuse"


def check_shared(channel: Channel, run: Location, record: Location) -> None:
    """Every process must see the file that process 0 has just written."""

    def look(progress: Progress) -> bool:
        deadline = time.monotonic() + _VISIBILITY_SECONDS  # network file systems cache what is absent
        while not (seen := record.exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
            progress.advance()
        return seen

    blind = channel.run(
        f"looking at {run}", look, lambda votes: [p for p, seen in enumerate(votes) if not seen]
    )
    if blind:
        raise UsageError(
            f"{run} is not shared: {name_processes(blind)} cannot see what process 0 wrote there. "
            "Use gs:// or a file system that all hosts mount at the same path."
        )


def choose_layout(channel: Channel, scratch: RunFolder, options: Options) -> bool:
    """Saves and reads a tiny step. Returns whether steps can be, and should be, written with OCDBT."""
    problem = None
    for use_ocdbt in (True, False) if options.checkpoint_storage_use_ocdbt else (False,):
        try:
            _rehearse(channel, scratch, options, use_ocdbt)
        except (StorageError, DamageError) as error:
            problem = error
            continue
        if problem and channel.is_leader:
            logger.warning("OCDBT does not work here, so each chunk gets a file of its own. %s", problem)
        return use_ocdbt
    kind = UsageError if re.search("PERMISSION_DENIED|Read-only|is full", str(problem)) else StorageError
    raise kind(f"The checkpoint folder failed a trial save. {problem}")


def _rehearse(channel: Channel, scratch: RunFolder, options: Options, use_ocdbt: bool) -> None:
    step, phase = int(use_ocdbt), "trying the checkpoint folder"
    # A chunk for each process, too large to be kept inside the index.
    values = np.arange(channel.process_count * 512, dtype=np.uint32).reshape(-1, 512)
    snapshot = Snapshot(tree.flatten({"trial": values}), channel.members, chunk_limit=values[0].nbytes)
    manifest = Manifest(
        step=step,
        time=time.time(),
        run_id="",
        launch_id=scratch.launch_id,
        use_ocdbt=use_ocdbt,
        leaves=snapshot.leaves,
    )

    def read_a_neighbours_chunk(progress: Progress) -> None:
        stored = OwnCheckpoint(scratch.location / str(step))
        row = (channel.process + 1) % channel.process_count
        if not np.array_equal(stored.read_chunks([(stored.leaves["trial"], (row, 0))])[0][0], values[row]):
            raise DamageError("It gave back other bytes than were written.")

    try:
        write_step(channel, scratch, Draft(manifest, snapshot, []), options, guard=lambda: None)
        channel.run(phase, read_a_neighbours_chunk)
    except (StorageError, DamageError):
        channel.lead(phase, lambda _: scratch.location.remove())
        raise
    channel.lead(phase, lambda _: scratch.location.remove())


def check_space(run: Location, step_bytes: int, have: int, options: Options) -> None:
    """Requires room for the steps that will be kept, of which we `have` some, and one being written."""
    if run.is_bucket or not step_bytes:
        return
    most = retention.most_kept(options)
    more = max(1, most + 1 - have) if most else 1
    # Compression may halve a step; a real shortage is then reported when it comes.
    needed = more * step_bytes // (2 if options.checkpoint_compression else 1)
    free = shutil.disk_usage(run.path).free
    if needed > free:
        raise UsageError(
            f"There is too little space in {run}: {format_bytes(free)} are free, and {more} more "
            f"checkpoint(s) of {format_bytes(step_bytes)} must fit. Free some, or lower "
            "max_num_checkpoints_to_keep."
        )
    if most is None and free < 20 * step_bytes:
        logger.warning(
            "%s has space for only %d more checkpoint(s), and their number has no bound. See "
            "max_num_checkpoints_to_keep.",
            run,
            free // step_bytes,
        )
