"""The type and range of every flag. Their defaults and meanings are in configs/base.yml."""

import dataclasses
import math
from typing import Annotated, Any, Literal, get_type_hints

from ..runtime.errors import UsageError
from ..runtime.redaction import redact
from .values import Range, regular_expressions, single_column, supported_path

Count = Annotated[int, Range(at_least=1)]
CountOrZero = Annotated[int, Range(at_least=0)]
CountOrAuto = Annotated[int, Range(at_least=1, special=-1)]
Seed = Annotated[int, Range(at_least=0, below=2**32)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
Decay = Annotated[float, Range(at_least=0, below=1)]
Path = Annotated[str, supported_path]
FloatType = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one run, an attribute for each flag. `pyconfig.initialize` makes and checks it."""

    # Where
    run_name: str
    base_output_directory: Path
    checkpoint_dir: Path
    load_parameters_path: Path
    load_full_state_path: Path

    # When to save
    enable_checkpointing: bool
    async_checkpointing: bool
    checkpoint_period: CountOrZero
    checkpoint_period_seconds: Positive | None
    enable_continuous_checkpointing: bool
    checkpoint_put_off_when_busy: bool
    save_checkpoint_on_start: bool
    save_checkpoint_on_completion: bool
    enable_autocheckpoint: bool

    # What to keep
    max_num_checkpoints_to_keep: Count | None
    checkpoint_keep_period: Count | None
    checkpoint_keep_best: Count | None
    checkpoint_best_metric: str
    checkpoint_best_mode: Literal["min", "max"]

    # Restoring and validating
    checkpoint_restore_mode: Literal["direct", "single_slice", "striped"]
    enable_single_replica_ckpt_restoring: bool
    checkpoint_fallback: bool
    checkpoint_sharding_validation: Literal["skip", "fast", "full"]
    sharding_tolerance: Fraction

    # Storage
    checkpoint_storage_concurrent_gb: Positive
    checkpoint_storage_device_host_concurrent_gb: Positive | None
    checkpoint_storage_use_ocdbt: bool
    checkpoint_compression: bool | Literal["auto"]
    checkpoint_reuse_unchanged: bool
    checkpoint_timeout_seconds: Positive
    checkpoint_device_snapshot: bool

    # The local tier
    enable_emergency_checkpoint: bool
    local_checkpoint_directory: Path
    local_checkpoint_period: CountOrZero
    local_checkpoint_copies: Count

    # Hangs and spikes
    step_timeout_seconds: NonNegative | None
    max_rollbacks: CountOrZero
    rollback_skip_batches: CountOrZero | None

    # Hardware and mesh
    hardware: Literal["auto", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    num_slices: CountOrAuto | None
    ici_data_parallelism: CountOrAuto | None
    ici_fsdp_parallelism: CountOrAuto
    ici_tensor_parallelism: CountOrAuto
    dcn_data_parallelism: CountOrAuto
    dcn_fsdp_parallelism: CountOrAuto
    dcn_tensor_parallelism: CountOrAuto
    jax_cache_dir: Path
    jax_distributed_initialization_timeout: Count
    jax_heartbeat_timeout_seconds: Count

    # Data
    dataset_type: Literal["grain", "synthetic"]
    grain_train_files: str
    grain_eval_files: str
    grain_file_type: Literal["auto", "arrayrecord", "parquet", "jsonl", "text"]
    grain_worker_count: CountOrZero
    grain_prefetch_batches: CountOrZero
    train_data_columns: Annotated[str, single_column]
    tokenize_train_data: bool
    tokenizer_type: Literal["bytes", "huggingface", "sentencepiece"]
    tokenizer_path: Path
    add_bos: bool
    add_eos: bool
    packing: bool
    num_epoch: Count | None
    enable_data_shuffling: bool
    data_shuffle_seed: Seed
    min_document_tokens: Count
    max_target_length: Count
    per_device_batch_size: Positive
    global_batch_size: Count | None
    data_streams: Count | None
    allow_fresh_data: bool
    data_cache_dir: Path

    # Model
    model_name: str
    base_emb_dim: Count
    base_mlp_dim: Count
    base_num_query_heads: Count
    base_num_kv_heads: Count
    head_dim: Count
    base_num_decoder_layers: Count
    vocab_size: Count
    scan_layers: bool
    logits_via_embedding: bool
    normalize_embedding_logits: bool
    normalization_layer_epsilon: Positive
    rope_max_timescale: Positive
    rope_type: Literal["default", "llama3.1"]
    rope_scaling_factor: Positive
    rope_low_frequency_factor: Positive
    rope_high_frequency_factor: Positive
    rope_original_max_position: Count
    dtype: FloatType
    weight_dtype: FloatType
    attention: Literal["autoselected", "dot_product", "flash", "cudnn_flash_jax", "cudnn_flash_te"]
    remat_policy: Literal["full", "save_qkv_proj", "save_dot_except_mlp", "minimal", "none"]

    # Training
    steps: CountOrAuto
    learning_rate: NonNegative
    learning_rate_schedule_steps: CountOrAuto
    warmup_steps_fraction: Fraction
    learning_rate_final_fraction: Fraction
    adam_b1: Decay
    adam_b2: Decay
    adam_eps: Positive
    adam_eps_root: NonNegative
    adam_weight_decay: NonNegative
    gradient_clipping_threshold: NonNegative
    gradient_accumulation_steps: Count
    trainable_parameters_mask: Annotated[tuple[str, ...], regular_expressions]
    init_weights_seed: Seed

    # Evaluation and metrics
    eval_interval: Annotated[int, Range(at_least=0, special=-1)]
    eval_steps: CountOrAuto
    eval_only: bool
    eval_follow: bool
    eval_follow_timeout_seconds: NonNegative
    metrics_file: Path
    enable_tensorboard: bool
    tensorboard_dir: Path

    def global_batch(self, num_devices: int) -> int:
        """The rows of one training step, over all devices and all microbatches."""
        if self.global_batch_size is not None:
            return self.global_batch_size
        rows = self.per_device_batch_size * num_devices
        if not math.isclose(rows, round(rows)):
            raise UsageError(
                f"per_device_batch_size={self.per_device_batch_size:g} on {num_devices} device(s) makes "
                f"{rows:g} rows. Choose a size that makes a whole number, or set global_batch_size."
            )
        return round(rows) * self.gradient_accumulation_steps

    def padded_batch(self, num_devices: int, ways: int) -> int:
        """`global_batch`, with the rows of padding that let each microbatch be split `ways` ways."""
        unit = ways * self.gradient_accumulation_steps
        return math.ceil(self.global_batch(num_devices) / unit) * unit

    def to_dict(self) -> dict[str, Any]:
        """Every flag's value, ready for JSON and without secrets."""
        values = redact(dataclasses.asdict(self))
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


FLAGS: dict[str, Any] = get_type_hints(Config, include_extras=True)

_NAMES = list(FLAGS)
ARITHMETIC = [x for x in _NAMES[_NAMES.index("model_name") : _NAMES.index("eval_interval")] if x != "steps"]
"""The flags of the model and of training: with the batch and the state, they decide a step's loss."""
