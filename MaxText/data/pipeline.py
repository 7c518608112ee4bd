"""Turns the data flags into batches. What is wrong with the input is found here, before the first step."""

import contextlib
import dataclasses
import math
from typing import Any

import jax

from ..pyconfig import Config
from ..runtime.errors import UsageError
from ..runtime.log import logger
from ..runtime.storage import DiskLocation, locate
from . import builtin, formats
from .batches import Batches, Options
from .formats import detection
from .sources import FileSource, Source, SyntheticSource, parse_mixture
from .streams import Recipe
from .tokenizer import PRETOKENIZED, Tokenizer


def train_batches(config: Config, sharding: jax.sharding.NamedSharding) -> Batches:
    """The training data. `sharding` is that of a [global batch, max_target_length] array."""
    recipe, settings = read_recipe(config, "grain_train_files")
    options = Options(
        config.global_batch(jax.device_count()),
        config.data_streams,
        config.grain_worker_count,
        config.grain_prefetch_batches,
        config.allow_fresh_data,
        padding=_padding(config, sharding),
    )
    for source in recipe.sources:
        if recipe.epochs != 1 and len(source) < options.global_batch:
            logger.warning(
                "%s has fewer records (%d) than a batch has rows (%d), so some rows will be the same.",
                source.name,
                len(source),
                options.global_batch,
            )
    if config.grain_file_type == "auto" and any(map(_was_read_as_text, recipe.sources)):
        options = dataclasses.replace(
            options, former_recipe=lambda: read_recipe(config, "grain_train_files", detection.BY_NAME)[0]
        )
    return Batches(recipe, settings, sharding, options)


def _padding(config: Config, sharding: jax.sharding.NamedSharding) -> int:
    axes = jax.tree.leaves(tuple(sharding.spec)[:1])
    ways, devices = math.prod(sharding.mesh.shape[axis] for axis in axes), jax.device_count()
    return config.padded_batch(devices, ways) - config.global_batch(devices)


def _was_read_as_text(source: Source) -> bool:
    files = source.files if isinstance(source, FileSource) else ()
    return any(x.format == "jsonl" and detection.is_named_like_text(locate(x.name).name) for x in files)


def eval_batches(
    config: Config, sharding: jax.sharding.NamedSharding, like: Batches | None = None
) -> Batches:
    """One unshuffled pass over the evaluation data. It starts no worker, so it is cheap to make again.

    `like` is the run's training data, whose BOS and EOS are used: a resumed run keeps those it began with.
    """
    recipe, settings = read_recipe(config, "grain_eval_files")
    if like is not None and like.marks:
        recipe = recipe.with_marks(like.marks)
    rows = config.global_batch(jax.device_count())
    options = Options(rows, prefetch=config.grain_prefetch_batches, padding=_padding(config, sharding))
    return Batches(dataclasses.replace(recipe, seed=None, epochs=1), settings, sharding, options)


def read_recipe(config: Config, flag: str, file_type: str = "") -> tuple[Recipe, dict[str, Any]]:
    """The recipe for the files that `flag` names, and the settings that a stored position depends on."""
    seed = config.data_shuffle_seed if config.enable_data_shuffling else None
    length = config.max_target_length
    settings: dict[str, Any] = {
        "dataset_type": config.dataset_type,
        "max_target_length": length,
        "enable_data_shuffling": config.enable_data_shuffling,
        **({} if seed is None else {"data_shuffle_seed": seed}),
    }
    if config.dataset_type == "synthetic":
        source = SyntheticSource(f"synthetic {flag.split('_')[1]} data", length, config.vocab_size)
        return Recipe((source,), (1.0,), length, True, seed, None), settings

    patterns, weights = zip(*parse_mixture(flag, getattr(config, flag)), strict=True)
    if config.tokenize_train_data:
        tokenizer = Tokenizer.read(config.tokenizer_type, config.tokenizer_path)
        wanted = {"bos_id": config.add_bos, "eos_id": config.add_eos}
        marks = {key: token if wanted[key] else None for key, token in tokenizer.marks.items()}
        tokenizer = dataclasses.replace(tokenizer, chosen=marks)
        settings |= {"add_bos": config.add_bos, "add_eos": config.add_eos, **marks}
    else:
        tokenizer = Tokenizer(PRETOKENIZED)
    file_type = file_type or config.grain_file_type
    sources = tuple(_open_source(config, flag, pattern, file_type, tokenizer) for pattern in patterns)
    settings |= {
        "tokenizer": tokenizer.identity,
        "train_data_columns": config.train_data_columns,
        "min_document_tokens": config.min_document_tokens,
        "packing": config.packing,
    }
    return Recipe(sources, weights, length, config.packing, seed, config.num_epoch), settings


def _open_source(config: Config, flag: str, pattern: str, file_type: str, tokenizer: Tokenizer) -> Source:
    files = _examine(config, flag, pattern, file_type)
    source = FileSource(pattern, files, tokenizer, config.min_document_tokens, config.vocab_size)
    with contextlib.closing(source):
        # A stream would search such a source for ever.
        if not any(len(source[index]) for index in range(len(source))):
            raise UsageError(
                f"{flag}: {pattern} has nothing to train on. Its {len(source):,} records are empty or "
                f"shorter than min_document_tokens={config.min_document_tokens}."
            )
    return source


def _examine(config: Config, flag: str, pattern: str, file_type: str) -> list[formats.RecordFile]:
    cache = locate(config.data_cache_dir)
    if not isinstance(cache, DiskLocation):
        raise UsageError(f"data_cache_dir must be a folder in the file system, not {cache}.")
    column = formats.Column(config.train_data_columns, tokenized=not config.tokenize_train_data)
    try:
        place = builtin.write_once(pattern, cache) if pattern.startswith(builtin.PREFIX) else locate(pattern)
        if not (files := place.glob()):
            advice = f" For the files in that folder, write {place / '*'}." if place.children() else ""
            raise UsageError(f"{flag}: no file matches {place}.{advice}")
        # Each process begins at another file, so those that share a cache share the scanning.
        first = len(files) * jax.process_index() // jax.process_count()
        found = formats.examine(files[first:] + files[:first], file_type, column, cache)
        return [found[file] for file in files]
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UsageError(f"Cannot read {pattern} and index it in data_cache_dir={cache}: {error}") from None
