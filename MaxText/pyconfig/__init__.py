"""YAML files and overrides in, one typed and frozen `Config` out. No JAX, so mistakes show at once.

`sources` collects what was written, `review` judges each setting by itself (those of Google's MaxText by the
tables in `maxtext_flags`), and `resolve` checks them against each other.
"""

import importlib.metadata
import json
import os
from collections.abc import Mapping, Sequence

from ..runtime.log import logger
from .presets import configs_folder
from .resolve import resolve
from .review import review
from .schema import ARITHMETIC, Config
from .setting import Setting, Settings
from .sources import collect

__all__ = [
    "ARITHMETIC",
    "Config",
    "Setting",
    "Settings",
    "configs_folder",
    "initialize",
    "printout",
    "read_settings",
]


def initialize(
    argv: Sequence[str], environ: Mapping[str, str] | None = None, *, quiet: bool = False
) -> Config:
    """Builds the config of a run.

        config = pyconfig.initialize(["quickstart.yml", "steps=500"])

    Args:
        argv: A config file, which may be left out, and `key=value` overrides.
        environ: Further overrides such as `M_STEPS=500`. By default, the process's environment.
        quiet: Whether to hold back the notice about flags of Google's MaxText.

    Raises:
        UsageError: names every flag that is wrong, and where it was set.
    """
    return resolve(read_settings(argv, environ, quiet=quiet))


def read_settings(
    argv: Sequence[str], environ: Mapping[str, str] | None = None, *, quiet: bool = False
) -> Settings:
    """The first half of `initialize`: each flag's text, and whether and where the user has set it."""
    reviewed = review(collect(argv, os.environ if environ is None else environ))
    if reviewed.notice and not quiet:
        logger.info("%s", reviewed.notice)
    return reviewed.settings


def printout(argv: Sequence[str], environ: Mapping[str, str] | None = None) -> str | None:
    """What `--version` or `--print-config` among the arguments asks for; None if there is neither.

    The printed config is a config file for the same run. Raises what `initialize` does.
    """
    if "--version" in argv:
        return f"maxtext-checkpointing {importlib.metadata.version('maxtext-checkpointing')}"
    if "--print-config" not in argv:
        return None
    arguments = [argument for argument in argv if argument != "--print-config"]
    reviewed = review(collect(arguments, os.environ if environ is None else environ))
    lines = [f"# {line}" for line in reviewed.notice.splitlines()]
    for key, value in resolve(reviewed.settings).to_dict().items():
        origin = reviewed.settings[key].origin
        comment = "" if origin == "the default" else f"  # {origin}"
        lines.append(f"{key}: {json.dumps(value, ensure_ascii=False)}{comment}")
    return "\n".join(lines)
