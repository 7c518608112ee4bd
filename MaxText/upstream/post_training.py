"""MaxText's trainers on Tunix resume their weights, but start their data again. Here the data resumes too.

The launcher calls this once a program has imported their hooks.
"""

import functools
import types
from typing import Any

from ..runtime.errors import UsageError
from ..runtime.log import logger


def resume_data(hooks: types.ModuleType) -> None:
    """Tunix itself reads past the batches that were trained on, unless hooks load them."""
    original = getattr(getattr(hooks, "BaseDataHooks", None), "load_next_train_batch", None)
    if not original:
        logger.warning("This MaxText has other hooks than 0.2.7, so its data may start again on a resume.")
        return

    @functools.wraps(original)
    def load(self: Any, train_ctx: Any) -> Any:
        is_first, self._has_loaded = not hasattr(self, "_has_loaded"), True
        if is_first and (done := train_ctx.iter_steps):
            logger.info("Reading past the %d batches that were trained on.", done)
            for count in range(done):
                if original(self, train_ctx) is None:
                    raise UsageError(f"The run has trained on {done} batches, but its data has only {count}.")
        return original(self, train_ctx)

    hooks.BaseDataHooks.load_next_train_batch = load
