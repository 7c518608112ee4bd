"""Acting once a program has imported a module, and importing for it beforehand in a standby.

Programs set variables before they import JAX, which reads them then. So nothing is imported for a program
until it has shown how it does that itself.
"""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..runtime.job.launcher import Imports

_SLOW = ("numpy", "jax", "orbax.checkpoint", "flax", "optax", "grain")
"""None of these touches a device when it is imported."""


class Importing(importlib.abc.MetaPathFinder):
    """Creating it puts it first among Python's finders.

    Attributes:
        seen: the slow modules that the program has imported.
    """

    def __init__(self, after: Mapping[str, Callable[[], None]], earlier: Imports) -> None:
        """`after` has what to do once a module is imported. `earlier` were imported for the program."""
        self.seen, self._after, self._variables = list(earlier), after, dict(os.environ)
        self._finding: set[str] = set()
        sys.meta_path.insert(0, self)
        for name in [name for name in after if name in sys.modules]:
            after[name]()

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._finding or (name not in _SLOW and name not in self._after):
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                if name in _SLOW:
                    self.seen.append((name, dict(os.environ.items() - self._variables.items())))
                execute(module)
                self._after.get(name, lambda: None)()

            loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def import_ahead(imports: Imports) -> None:
    """Each under the variables that it would have seen, which are then taken back."""
    before = dict(os.environ)
    for name, variables in imports:
        os.environ.update(variables)
        importlib.import_module(name)
        for key in variables:
            os.environ.pop(key) if key not in before else os.environ.update({key: before[key]})
