"""The checkpoint that a run began from. Every step records it, so that another origin is told from a move."""

import contextlib
import dataclasses
from typing import Any, Self

from .. import checkpointing
from ..pyconfig import Config
from ..runtime.errors import CheckpointError, MismatchError
from ..runtime.storage import locate

_KEY = "started_from"
_FLAGS = ("load_parameters_path", "load_full_state_path")
_SAMPLE_VALUES = 8
_MOST_CHUNK_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Origin:
    """With no `flag`, the run began from its seed. With no `sample`, only the path is known."""

    flag: str = ""
    path: str = ""
    names_a_run: bool = False
    """Such a path means the run's newest step, which changes while that run goes on."""
    run_id: str | None = None
    sample: dict[str, str] | None = None
    """The first values of some parameters. They survive a move, a copy and a second import of one model."""

    @classmethod
    def named_by(cls, flags: dict[str, Any]) -> Self:
        return next((cls(flag, flags[flag]) for flag in _FLAGS if flags.get(flag)), cls())

    def read_from(self, stored: checkpointing.Checkpoint) -> Self:
        """With what tells `stored`, the checkpoint at `path`, from others."""
        one_of_each_kind = {
            leaf.keys[-2:]: leaf
            for _, leaf in sorted(stored.leaves.items())
            if leaf.keys[0] == "params" and leaf.has_chunks and 0 < leaf.chunk_bytes <= _MOST_CHUNK_BYTES
        }
        leaves = [leaf for leaf in one_of_each_kind.values() if leaf.shape]
        chunks = stored.read_chunks([(leaf, (0,) * len(leaf.shape)) for leaf in leaves])
        sample = {
            leaf.path: chunk[(0,) * (chunk.ndim - 1)][: min(_SAMPLE_VALUES, leaf.shape[-1])].tobytes().hex()
            for leaf, chunk in zip(leaves, chunks, strict=True)
        }
        return dataclasses.replace(
            self,
            names_a_run=locate(self.path) in (stored.location.parent, stored.location.parent.parent),
            run_id=stored.manifest.run_id if stored.manifest else None,
            sample=sample,
        )

    def metadata(self) -> dict[str, Any]:
        return {_KEY: dataclasses.asdict(self)}

    def __str__(self) -> str:
        return f"{self.flag}={self.path}" if self.flag else "its own initial weights"


def continued(stored: checkpointing.Checkpoint, config: Config) -> Origin:
    """The origin of the run that `stored` is a step of. Raises `MismatchError` if `config` names another."""
    now, was = Origin.named_by(config.to_dict()), _recorded(stored)
    if was is None or not now.flag:
        return was or now
    if was.flag == now.flag:
        now = _looked_up(now)
        if was.sample is None and was.path != now.path:
            was = _looked_up(was)
        if _is_same(was, now):
            return now if was.sample is None else dataclasses.replace(was, path=now.path)
    there = "cannot be read" if was.flag == now.flag and now.sample is None else "holds other weights"
    raise MismatchError(
        f"{stored.location} belongs to a run that began from {was}, and {now} {there}. Give a new run its "
        f"own run_name or checkpoint_dir, or leave {now.flag} out to continue this one."
    )


def _recorded(stored: checkpointing.Checkpoint) -> Origin | None:
    """None for a step of another program. Formats 1 and 2 have only the flags of the launch that saved."""
    metadata, flags = (stored.manifest.metadata, stored.manifest.config) if stored.manifest else (None, None)
    if isinstance(metadata, dict) and _KEY in metadata:
        return Origin(**metadata[_KEY])
    return Origin.named_by(flags) if flags and flags.keys() >= {*_FLAGS} else None


def _looked_up(origin: Origin) -> Origin:
    """A run does not need its origin again, so that may be gone."""
    with contextlib.suppress(CheckpointError, OSError):
        return origin.read_from(checkpointing.open_checkpoint(origin.path))
    return origin


def _is_same(was: Origin, now: Origin) -> bool:
    if was.sample is None or now.sample is None:  # one that has gone from its old path is taken to have moved
        return was.path == now.path or now.sample is not None
    is_one_run = was.run_id == now.run_id and (was.run_id or was.path == now.path)  # Stock Orbax has no id.
    if was.names_a_run and now.names_a_run and is_one_run:
        return True
    pairs = [(values, now.sample[name]) for name, values in was.sample.items() if name in now.sample]
    # A narrow chunk gives fewer values.
    agree = all(one.startswith(other) or other.startswith(one) for one, other in pairs)
    return agree if pairs else was.path == now.path
