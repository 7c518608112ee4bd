"""Moving the program's data iterator past the batches that a rewind has struck out."""

from collections.abc import Iterable
from typing import Any

from ...runtime.errors import UsageError
from ...runtime.log import logger
from ..format.iterator_state import is_iterator
from ..run import Skips
from ..saving.items import Declared

_WAY_OUT = "or take the skip back with `maxtext-ckpt rewind RUN --undo`."


class Skipper:
    """Follows one launch's loop. A step is saved with the data position from before its skip."""

    def __init__(self) -> None:
        self._passed: int | None = None
        """The last step whose skip, if it has one, is done. None until the loop has been seen."""

    def check(self, skips: Skips, step: int) -> None:
        """Before a save: a loop that was not seen at a skip has trained on its batches."""
        for missed in range(self._passed + 1, step) if skips.ranges and self._passed is not None else ():
            if count := skips.after(missed):
                raise UsageError(
                    f"This run skips {count} batches after step {missed}, but the program has gone on "
                    f"without that. Restore its data iterator and call save at every step, {_WAY_OUT}"
                )

    def after_save(self, skips: Skips, step: int, items: Iterable[Any]) -> None:
        if self._passed is None or step > self._passed:
            self._skip(skips, step, iterators_among(items))

    def after_restore(self, skips: Skips, step: int, iterators: list[Any]) -> None:
        """A restore without the data position may be an evaluator's, and is no error yet."""
        self._passed = step - 1
        if iterators:
            self._skip(skips, step, iterators)

    def _skip(self, skips: Skips, step: int, iterators: list[Any]) -> None:
        if count := skips.after(step):
            _advance(iterators, step, count)
        self._passed = step


def iterators_among(items: Iterable[Any]) -> list[Any]:
    return list(filter(is_iterator, (item.value if isinstance(item, Declared) else item for item in items)))


def _advance(iterators: list[Any], step: int, count: int) -> None:
    if len(iterators) != 1 or not any(hasattr(iterators[0], x) for x in ("skip_batches", "__next__")):
        raise UsageError(
            f"This run skips {count} batches after step {step}, but the program has not given the manager "
            f"one data iterator that it can advance. Pass it as data_iterator, {_WAY_OUT}"
        )
    logger.info("Skipping %d batches after step %d.", count, step)
    if hasattr(iterators[0], "skip_batches"):
        iterators[0].skip_batches(count)
    else:
        for _ in range(count):
            next(iterators[0], None)
