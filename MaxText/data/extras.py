"""Optional dependencies, imported when a file or a tokenizer needs them."""

import importlib
from types import ModuleType

from ..runtime.errors import UsageError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UsageError(
            f"{purpose} needs {package}: install this package with its [{extra}] extra."
        ) from None
