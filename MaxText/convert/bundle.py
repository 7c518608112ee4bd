"""What travels with imported or copied weights: a config that trains from them, and their tokenizer.

The config names both relative to itself, so the folder can be moved.
"""

from collections.abc import Mapping
from typing import Any

import yaml

from ..checkpointing import Checkpoint
from ..checkpointing.format.manifest import Manifest
from ..pyconfig import Config
from ..runtime.errors import UsageError
from ..runtime.log import logger
from . import settings, tokenizers

CONFIG_FILE = "config.yml"
TOKENIZER = "tokenizer"
IMPORTED = "imported_from"
"""In the metadata of a step that `import` wrote, whose tokenizer lies beside it instead of in it."""
_HERE = "{config_dir}"


def files(config: Config, name: str, step: str, tokenizer: tokenizers.Files | None) -> dict[str, bytes]:
    """By path, the config last. `step` is the weights' folder below the config's, or empty."""
    named = {"tokenizer_type": tokenizer.kind, "tokenizer_path": f"{_HERE}/{TOKENIZER}"} if tokenizer else {}
    sections: dict[str, dict[str, Any]] = {
        f"The model. {_HERE} is the folder of this file.": {
            "load_parameters_path": f"{_HERE}/{step}".rstrip("/"),
            **settings.flags_in_use(config),
            "weight_dtype": config.weight_dtype,
            **(named or _external_tokenizer(config)),
        },
        "A start for fine-tuning. Name your own run and your own text.": {
            "run_name": f"{name}-finetune",
            "grain_train_files": "builtin:pydoc_train",
            "learning_rate": 2e-5,
        },
    }
    text = "\n".join(
        f"# {comment}\n{yaml.safe_dump(flags, sort_keys=False, allow_unicode=True)}"
        for comment, flags in sections.items()
    )
    copies = {f"{TOKENIZER}/{file}": data for file, data in (tokenizer.content if tokenizer else {}).items()}
    return copies | {CONFIG_FILE: text.encode()}


def _external_tokenizer(config: Config) -> dict[str, Any]:
    return {flag: getattr(config, flag) for flag in settings.TOKENIZER_FLAGS} if config.tokenizer_path else {}


def saved_flags(stored: Checkpoint) -> dict[str, Any]:
    """The step's config. If its tokenizer has come along, `tokenizer_path` is where that is now."""
    if not (stored.manifest and stored.manifest.config):
        return {}
    flags, metadata = stored.manifest.config, stored.manifest.metadata
    is_imported = isinstance(metadata, Mapping) and IMPORTED in metadata
    homes = [stored.location, stored.location.parent][: 1 + is_imported]
    main = tokenizers.MAIN_FILES.get(str(flags.get("tokenizer_type")))
    found = next((home / TOKENIZER for home in homes if main and (home / TOKENIZER / main).is_file()), None)
    return flags | ({"tokenizer_path": str(found)} if found else {})


def for_copy(source: Checkpoint, manifest: Manifest, name: str) -> dict[str, bytes]:
    """Nothing unless this trainer, or `import`, has described the model."""
    saved = saved_flags(source) | {"weight_dtype": (manifest.config or {}).get("weight_dtype")}
    wanted = (*settings.MODEL_FLAGS, "weight_dtype", *settings.TOKENIZER_FLAGS)
    if (
        manifest.layout != "native"
        or TOKENIZER in manifest.items
        or not saved.keys() >= {*settings.MODEL_FLAGS}
    ):
        return {}
    config = settings.model_config(
        settings.stated({flag: saved[flag] for flag in wanted if saved.get(flag) is not None}, "as saved")
    )
    tokenizer = None
    if config.tokenizer_path:
        try:
            tokenizer = tokenizers.gather(config.tokenizer_type, config.tokenizer_path)
        except (UsageError, OSError) as error:
            logger.warning("The tokenizer does not go along. %s", error)
    return files(config, name, "", tokenizer)
