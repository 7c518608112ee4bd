"""YAML files and overrides in, one typed and frozen `Config` out. No JAX, so mistakes show at once."""

import os
from collections.abc import Mapping, Sequence

from .resolve import resolve
from .schema import Config
from .sources import configs_folder, gather

__all__ = ["Config", "configs_folder", "initialize"]


def initialize(argv: Sequence[str], environ: Mapping[str, str] | None = None) -> Config:
    """Builds the config of a run, or raises a `UsageError` that names the flag and where it was set.

        config = pyconfig.initialize(["quickstart.yml", "steps=500"])

    `environ`, by default the process's own, may hold further overrides such as `M_STEPS=500`.
    """
    return resolve(gather(argv, os.environ if environ is None else environ))
