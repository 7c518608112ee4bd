"""What travels with imported or copied weights: a config that trains from them, and their tokenizer.

The config names both relative to itself, so the folder can be moved.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import yaml

from ..checkpointing import Checkpoint
from ..checkpointing.format.manifest import ITERATOR, Manifest
from ..data.tokenizer import PRETOKENIZED
from ..pyconfig import Config
from ..runtime.errors import DamageError, MismatchError, UsageError
from ..runtime.log import logger
from ..runtime.redaction import redact
from . import settings, tokenizers

CONFIG_FILE = "config.yml"
TOKENIZER = "tokenizer"
IMPORTED = "imported_from"
"""In the metadata of a step that `import` wrote, whose tokenizer lies beside it instead of in it."""
TRAINED_WITH = "trained_with"
"""In the config of a step that has no data position: what `trained_with` gives."""
_HERE = "{config_dir}"


def files(config: Config, name: str, step: str, tokenizer: tokenizers.Files | None) -> dict[str, bytes]:
    """By path, the config last. `step` is the weights' folder below the config's, or empty.

    A `tokenizer` with no files leaves its place empty, so that the trainer asks for it.
    """
    named = {"tokenizer_type": tokenizer.kind, "tokenizer_path": f"{_HERE}/{TOKENIZER}"} if tokenizer else {}
    external = {flag: getattr(config, flag) for flag in settings.TOKENIZER_FLAGS if config.tokenizer_path}
    sections: dict[str, dict[str, Any]] = {
        f"The model. {_HERE} is the folder of this file.": {
            "load_parameters_path": f"{_HERE}/{step}".rstrip("/"),
            **settings.flags_in_use(config),
            "weight_dtype": config.weight_dtype,
            **(named or external),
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


def trained_with(stored: Checkpoint) -> dict[str, Any]:
    """The identity of the step's `tokenizer`, and its `bos_id` and `eos_id`. Empty if it does not say."""
    found = ((stored.manifest and stored.manifest.config) or {}).get(TRAINED_WITH)
    with contextlib.suppress(DamageError):  # the user can still name the tokenizer
        if (positions := stored.positions(ITERATOR)) and isinstance(first := positions[0], Mapping):
            found = first.get("settings")
    if not isinstance(found, Mapping) or found.get("tokenizer", PRETOKENIZED) == PRETOKENIZED:
        return {}
    return {key: found[key] for key in ("tokenizer", "bos_id", "eos_id") if key in found}


def require_trained(stored: Checkpoint, identity: str, path: str, is_named: bool = False) -> None:
    """Refuses another tokenizer than the step's. Where the step cannot tell, the user must have named it."""
    config = (stored.manifest and stored.manifest.config) or {}
    if (trained := trained_with(stored).get("tokenizer")) and trained != identity:
        raise MismatchError(
            f"{stored.location} was trained with the tokenizer `{trained}`, and {path} is `{identity}`."
        )
    read_text = config.get("tokenize_train_data") and config.get("dataset_type") != "synthetic"
    if read_text and not (trained or is_named) and path == config.get("tokenizer_path"):
        raise UsageError(
            f"{stored.location} has no data position to tell whether {path} is still the tokenizer "
            "that it was trained with."
        )


def for_copy(source: Checkpoint, manifest: Manifest, name: str) -> dict[str, bytes]:
    """Nothing unless this trainer, or `import`, has described the model."""
    described = manifest.config or {}
    saved = redact(saved_flags(source)) | {"weight_dtype": described.get("weight_dtype")}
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
    kind, path, tokenizer = config.tokenizer_type, config.tokenizer_path, None
    if path:
        try:
            found = tokenizers.gather(kind, path)
            require_trained(source, found.identity, path)
            content = tokenizers.lengthened(found.content, described.get("max_target_length") or 0)
            tokenizer = tokenizers.Files(kind, content)
        except MismatchError as error:
            logger.warning("%s Put the right one into the new folder, as %s/.", error, TOKENIZER)
            tokenizer = tokenizers.Files(kind, {})
        except (UsageError, OSError) as error:
            logger.warning("The tokenizer does not go along. %s", error)
    return files(config, name, "", tokenizer)
