"""Keeping compiled programs for the next launch, wherever that can neither crash nor hang the job."""

import contextlib
import uuid

import jax

from ..runtime import private
from ..runtime.concurrency.progress import Progress
from ..runtime.job.agreement import Channel, name_processes
from ..runtime.log import logger
from ..runtime.storage import Location, locate


def set_up(folder: str, platform: str, channel: Channel) -> None:
    """Has JAX keep its programs in `folder`, or else in the one that JAX's own variable names.

    All processes call this, before anything is compiled.
    """
    # XLA's GPU caches would be given the same path. They cannot open a bucket, and the programs hold all that
    # a restart needs of them.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if not (folder := folder or jax.config.values["jax_compilation_cache_dir"]):
        return
    cache = locate(folder)
    if (problem := why_unusable(cache, platform, channel)) and channel.is_leader:
        logger.warning("Compiled programs are not kept in %s: %s", folder, problem)
    if platform == "cpu" and channel.process_count > 1:  # where no process can use another's programs
        cache /= f"process_{channel.process}-of-{channel.process_count}"
        private.write_to_compilation_cache()
    jax.config.update("jax_compilation_cache_dir", None if problem else str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def why_unusable(folder: Location, platform: str, channel: Channel) -> str | None:
    """The same answer on every process."""
    if not folder.capabilities.file_system and not str(folder).startswith("gs://"):
        return "JAX can use only a file system or gs://. Choose another jax_cache_dir."
    # GPU processes divide the tuning of a program's kernels among them. One that has found the program in its
    # cache takes no part, and the others wait a day for its share.
    if platform == "gpu" and channel.process_count > 1 and (blind := _who_cannot_see(folder, channel)):
        return (
            f"{name_processes(blind)} cannot see a new file there, and GPUs hang unless all have the same "
            "programs. Set jax_cache_dir to a folder that all hosts share."
        )
    return None


def _who_cannot_see(folder: Location, channel: Channel) -> list[int]:
    def leave_a_file(progress: Progress) -> str:
        name = f"shared-{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):  # then nobody sees it
            (folder / name).write_bytes(b"")
        return name

    def look(progress: Progress) -> bool:
        with contextlib.suppress(OSError):
            return name in folder.children()  # A listing makes NFS ask its server.
        return False

    def count(seen: list[bool]) -> list[int]:
        with contextlib.suppress(OSError):
            (folder / name).remove_file()
        return [process for process in channel.members if not seen[process]]

    name = channel.lead(f"writing to {folder}", leave_a_file)
    return channel.run(f"looking at {folder}", look, count)
