"""From settings to a `Config`: reads each value, refuses contradictions, and fills in what follows."""

import dataclasses
from collections.abc import Iterator

from ..runtime.errors import UsageError, listing
from ..runtime.storage import locate
from .review import summary, value_of
from .schema import Config
from .setting import Settings

_BYTE_VOCABULARY = 258

# What is wrong, and the flags that make it so.
Contradiction = tuple[str, list[str]]


def resolve(settings: Settings) -> Config:
    config = Config(**{key: value_of(setting) for key, setting in settings.items()})
    if settings["ici_data_parallelism"].is_default:  # Google's base.yml says 1, which nobody has chosen.
        config = dataclasses.replace(config, ici_data_parallelism=None)
    contradictions = (
        *_checkpoint_contradictions(config),
        *_mesh_contradictions(config),
        *_data_contradictions(config),
        *_model_contradictions(config),
        *_training_contradictions(config),
    )
    if problems := [text + listing([str(settings[key]) for key in keys]) for text, keys in contradictions]:
        raise UsageError(summary(problems))
    return _with_derived_values(config)


def _checkpoint_contradictions(config: Config) -> Iterator[Contradiction]:
    has_path = config.load_parameters_path or config.load_full_state_path
    evaluates_a_path = config.eval_only and has_path and not config.eval_follow
    if config.enable_checkpointing and not (config.run_name or config.checkpoint_dir or evaluates_a_path):
        yield (
            "Set run_name or checkpoint_dir, so that a restart finds this run's checkpoints.",
            ["run_name", "checkpoint_dir"],
        )
    if config.eval_follow and not config.enable_checkpointing:
        yield "An evaluator follows a run by its checkpoints.", ["eval_follow", "enable_checkpointing"]
    if config.run_name and not (config.base_output_directory or config.checkpoint_dir):
        yield "A named run needs a base_output_directory.", ["run_name", "base_output_directory"]
    if config.load_parameters_path and config.load_full_state_path:
        yield (
            "A run starts from one checkpoint; set only one.",
            ["load_parameters_path", "load_full_state_path"],
        )
    if config.enable_single_replica_ckpt_restoring and config.checkpoint_restore_mode == "striped":
        yield (
            "Single-replica restoring is the mode single_slice; set only one of these.",
            ["enable_single_replica_ckpt_restoring", "checkpoint_restore_mode"],
        )
    local_tier = ["enable_emergency_checkpoint", "local_checkpoint_directory", "local_checkpoint_period"]
    if len({bool(getattr(config, key)) for key in local_tier}) > 1:
        yield "The local tier needs all three of these flags, or none.", local_tier
    if config.enable_emergency_checkpoint and not config.enable_checkpointing:
        yield "The local tier needs checkpointing.", ["enable_emergency_checkpoint", "enable_checkpointing"]


def _mesh_contradictions(config: Config) -> Iterator[Contradiction]:
    for family in ("ici", "dcn"):
        keys = [f"{family}_{axis}_parallelism" for axis in ("data", "fsdp", "tensor")]
        open_keys = [key for key in keys if getattr(config, key) == -1]
        if len(open_keys) > 1:
            yield (
                f"Only one {family} axis can be -1 and take what is left; give the others a size.",
                open_keys,
            )


def _data_contradictions(config: Config) -> Iterator[Contradiction]:
    if config.global_batch_size and config.global_batch_size % config.gradient_accumulation_steps:
        yield (
            "The global batch must split into equal microbatches.",
            ["global_batch_size", "gradient_accumulation_steps"],
        )
    evaluates = "eval_only" if config.eval_only else "eval_interval" if config.eval_interval > 0 else ""
    if config.dataset_type == "synthetic":
        if evaluates and config.eval_steps == -1:
            yield "Synthetic data has no end, so evaluation needs a length.", ["dataset_type", "eval_steps"]
        if config.num_epoch not in (None, 1):  # 1 is the default in Google's MaxText.
            yield "Synthetic data has no end, and so no epochs.", ["dataset_type", "num_epoch"]
        return
    if not (config.grain_train_files or config.eval_only):
        yield (
            "There is no data to train on. Set grain_train_files (builtin:pydoc_train is a sample of "
            "English), or dataset_type=synthetic.",
            ["dataset_type", "grain_train_files"],
        )
    if evaluates and not config.grain_eval_files:
        yield "There is no data to evaluate on.", [evaluates, "grain_eval_files"]
    if not config.tokenize_train_data:
        return
    if (config.tokenizer_type == "bytes") == bool(config.tokenizer_path):
        yield (
            "The huggingface and sentencepiece tokenizers need a tokenizer_path, and bytes takes none.",
            ["tokenizer_type", "tokenizer_path"],
        )
    if config.tokenizer_type == "bytes" and config.vocab_size < _BYTE_VOCABULARY:
        yield (
            f"The byte tokenizer needs a vocabulary of at least {_BYTE_VOCABULARY}.",
            ["tokenizer_type", "vocab_size"],
        )


def _model_contradictions(config: Config) -> Iterator[Contradiction]:
    if config.base_num_query_heads % config.base_num_kv_heads:
        yield (
            "The query heads must be a multiple of the key/value heads.",
            ["base_num_query_heads", "base_num_kv_heads"],
        )
    if config.head_dim % 2:
        yield "RoPE rotates pairs of features, so a head needs an even size.", ["head_dim"]
    if config.rope_high_frequency_factor <= config.rope_low_frequency_factor:
        yield (
            "RoPE's high frequency factor must be above the low one.",
            ["rope_high_frequency_factor", "rope_low_frequency_factor"],
        )


def _training_contradictions(config: Config) -> Iterator[Contradiction]:
    if config.steps == config.learning_rate_schedule_steps == -1:
        yield "Each of these follows the other; give one a length.", ["steps", "learning_rate_schedule_steps"]


def _with_derived_values(config: Config) -> Config:
    run_folder = ""
    if config.run_name and config.base_output_directory:
        run_folder = f"{config.base_output_directory.rstrip('/')}/{config.run_name}"
        locate(run_folder)  # refuses a run name that cannot be part of a path
    checkpoint_dir = config.checkpoint_dir or (run_folder and f"{run_folder}/checkpoints")
    tensorboard_dir = config.tensorboard_dir or _default_tensorboard_dir(run_folder, checkpoint_dir)
    steps = config.learning_rate_schedule_steps if config.steps == -1 else config.steps
    schedule_steps = (
        steps if config.learning_rate_schedule_steps == -1 else config.learning_rate_schedule_steps
    )
    return dataclasses.replace(
        config,
        model_name=config.model_name.lower(),
        checkpoint_dir=checkpoint_dir,
        jax_cache_dir=_cache_dir(config.jax_cache_dir, checkpoint_dir),
        tensorboard_dir=tensorboard_dir,
        enable_tensorboard=config.enable_tensorboard and bool(tensorboard_dir),
        steps=steps,
        learning_rate_schedule_steps=schedule_steps,
        num_slices=None if config.num_slices == -1 else config.num_slices,
        checkpoint_restore_mode=(
            "single_slice" if config.enable_single_replica_ckpt_restoring else config.checkpoint_restore_mode
        ),
    )


def _cache_dir(pattern: str, checkpoint_dir: str) -> str:
    if "{checkpoint_dir}" not in pattern:
        return pattern
    return checkpoint_dir and pattern.replace("{checkpoint_dir}", checkpoint_dir.rstrip("/"))


def _default_tensorboard_dir(run_folder: str, checkpoint_dir: str) -> str:
    if run_folder or not checkpoint_dir:
        return run_folder and f"{run_folder}/tensorboard"
    location = locate(checkpoint_dir)
    is_whole_bucket = "/" not in location.path  # a suffix would name another bucket
    return checkpoint_dir.rstrip("/") + ("/tensorboard" if is_whole_bucket else "_tensorboard")
