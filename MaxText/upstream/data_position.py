"""MaxText's Grain iterators as the `iter` item of a step, in the files that stock MaxText reads."""

import asyncio
import dataclasses
import fractions
import types
from typing import Any

import jax

from ..checkpointing import Checkpoint
from ..runtime.errors import MismatchError, UsageError
from ..runtime.log import logger
from ..runtime.storage import Location

ITEM = "iter"


def is_one_per_process(config: Any) -> bool:
    """The usual case, which we store ourselves. In the others MaxText's own code writes the files."""
    return not config.grain_use_elastic_iterator and config.expansion_factor_real_data in (-1, 1)


def check(config: Any, allow_fresh: bool = False, rolls_back: bool = False) -> None:
    if rolls_back and config.dataset_type not in ("grain", "synthetic"):
        raise UsageError(f"max_rollbacks cannot be honoured: dataset_type={_name(config)} cannot go back.")
    is_saved = config.dataset_type in ("grain", "synthetic", "olmo_grain")
    if config.enable_checkpointing and not (is_saved or allow_fresh):
        logger.warning(
            "MaxText saves no position for dataset_type=%s. To resume this run you will need "
            "allow_fresh_data=true, which starts the data again.",
            _name(config),
        )
    if (
        config.dataset_type == "grain"
        and config.enable_emergency_checkpoint
        and not is_one_per_process(config)
    ):
        raise UsageError(
            "enable_emergency_checkpoint cannot be honoured together with grain_use_elastic_iterator or "
            "expansion_factor_real_data: the local tier could not hold the data position."
        )


def _name(config: Any) -> str:
    return getattr(config.dataset_type, "value", config.dataset_type)


@dataclasses.dataclass(frozen=True)
class DataPosition:
    """A launch's training data.

    Attributes:
        iterator: MaxText's, or its list of several.
        grain_utility: MaxText's module of that name.
        allow_fresh: whether the data may start again where a step has no position for it.
        newest: the folder of the run's newest step, by which olmo_grain has set its own position.
    """

    config: Any
    iterator: Any
    grain_utility: Any
    allow_fresh: bool = False
    newest: Location | None = None

    def to_save(self) -> dict[str, Any]:
        """What takes the place of MaxText's own checkpointable, if anything does."""
        if self.config.dataset_type != "grain":
            return {}
        if is_one_per_process(self.config):
            return {ITEM: _Plain(self._local)}
        if self._reads_nothing:
            return {ITEM: _NoData()}
        # Given its own float, MaxText writes process_0-of-1.0.json, and then looks for process_0-of-1.json.
        factor = fractions.Fraction(str(self.config.expansion_factor_real_data))
        return {ITEM: self.grain_utility.for_save(self.iterator, factor)}

    @property
    def _local(self) -> Any:
        return getattr(self.iterator, "local_iterator", None)

    @property
    def _reads_nothing(self) -> bool:
        return self._local is None and not isinstance(self.iterator, list)

    def to_load(self, source: Checkpoint) -> dict[str, Any]:
        kind = _name(self.config)
        if kind == "synthetic" or (kind == "olmo_grain" and source.location == self.newest):
            return {}
        if kind != "grain" or ITEM not in source.items or not source.has_orbax_layout:
            lack = f"{source.location} has no data position for MaxText's dataset_type={kind}"
            if not self.allow_fresh:
                raise MismatchError(
                    f"{lack}, so the run would train on the same data again. If that is what you want, set "
                    "allow_fresh_data=true."
                )
            if jax.process_index() == 0:
                logger.warning("%s, so the data starts afresh.", lack)
            return {}
        if not is_one_per_process(self.config):
            return {ITEM: _NoData() if self._reads_nothing else _LoadedByMaxText(self)}
        if (count := len(source.positions(ITEM) or ())) != jax.process_count():
            why = (
                f"by {count} process(es), and this job has {jax.process_count()}. Resume with as many, or "
                "set expansion_factor_real_data as MaxText's guide to Grain says"
                if count
                else "with grain_use_elastic_iterator=true. Set that again"
            )
            raise MismatchError(f"The data position in {source.location} was saved {why}.")
        return self.to_save()


@dataclasses.dataclass(frozen=True)
class _Plain:
    """Grain's iterator without its `save` and `load`, so that the local tier can hold its state too."""

    iterator: Any | None

    def get_state(self) -> Any:
        return {} if self.iterator is None else self.iterator.get_state()

    def set_state(self, state: Any) -> None:
        if self.iterator is not None:
            self.iterator.set_state(state)

    def __next__(self) -> Any:
        """For the batches that a rewind skips."""
        return None if self.iterator is None else next(self.iterator)


class _NoData:
    """Orbax's `StatefulCheckpointable`, for a host that reads no data: all must name the same items."""

    async def save(self, directory: Any) -> None:
        pass

    async def load(self, directory: Any) -> Any:
        return asyncio.sleep(0)  # Orbax awaits the result too, as the work that is left for the background


@dataclasses.dataclass(frozen=True)
class _LoadedByMaxText(_NoData):
    """MaxText counts the step's files, so it must wait until they have been checked."""

    position: DataPosition

    async def load(self, directory: Any) -> Any:
        step, position = directory.parent, self.position
        run = types.SimpleNamespace(directory=step.parent)
        factor = position.config.expansion_factor_real_data
        theirs = position.grain_utility.for_restore(run, step.name, position.iterator, factor)
        return await theirs.load(directory)
