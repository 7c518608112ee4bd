"""The flags of Google's MaxText 0.2.7 that are not flags here, by what this trainer can do about them.

A flag of our own wins over these tables, and a name in full over a pattern with `*`.
"""

import dataclasses
import fnmatch
import re

_FAMILIES = (
    *("deepseek", "envy", "gemma", "glm", "gpt-oss", "gpt3", "granite", "hy4", "kimi", "llama3.3", "llama4"),
    *("ming", "mistral", "mixtral", "olmo", "qwen", "weaver"),
)


@dataclasses.dataclass(frozen=True)
class Rule:
    """`fits` has the values that pass; None if all do. `why` says why it is refused, or not needed."""

    fits: tuple[str, ...] | None = None
    why: str = ""
    default: str = ""  # MaxText's, where `fits` does not begin with it.
    only_for_files: bool = False  # Synthetic data does not read it.


def _needless(default: str, why: str) -> Rule:
    return Rule(None, why, default)


def _refused(usual: str, why: str) -> Rule:
    return Rule((usual,), why)


_BENCHMARK = "only MaxText's checkpoint benchmark reads it; ours is maxtext-ckpt bench"
_REPLICATOR = "it needs GKE's replicator service; enable_emergency_checkpoint gives a local tier without one"
_IMPORT = "convert a Hugging Face model once with maxtext-ckpt import, and load the result"
_MOVED = "old steps are deleted, not moved; checkpoint_keep_period and maxtext-ckpt pin keep steps"
_BACKUP = "checkpoint_period says how often a step goes to durable storage"
_PATHWAYS = "it needs Pathways"

_CHECKPOINTS = {
    "async_checkpointing_timeout_secs": _needless(
        "", "a save may take any time, and is given up after checkpoint_timeout_seconds without progress"
    ),
    "checkpoint_storage_target_data_file_size_bytes": _needless(
        "2147483648", "data files get the size that suits the storage"
    ),
    "checkpoint_storage_use_zarr3": _needless("true", "Zarr 2 and 3 are both read, and Zarr 3 is written"),
    "enable_orbax_v1": _needless("false", "both of Orbax's interfaces read the steps written here"),
    "enable_checkpoint_cloud_logger": _needless("false", "saves and restores are recorded in metrics_file"),
    "force_unroll": _needless("false", "scanned and unscanned checkpoints load into either kind of model"),
    "load_checkpoint_only_once": _needless("false", "there is one model, and it is loaded once"),
    "safetensors_dynamic_streaming": _needless("false", "maxtext-ckpt import always works in bounded memory"),
    "save_quantized_params_path": _needless("", "only MaxText's quantizing tool reads it"),
    "standalone_checkpointer_per_step_interval": _needless("0", _BENCHMARK),
    "standalone_checkpointer_drop_page_cache_before_restore": _needless("false", _BENCHMARK),
    "standalone_checkpointer_enable_restore_in_loop": _needless("true", _BENCHMARK),
    "standalone_checkpointer_start_from_checkpoint": _needless("false", _BENCHMARK),
    "multi_tier_checkpointing_backup_interval_minutes": _needless("", _BACKUP),
    "multi_tier_checkpointing_backup_interval_steps": _needless("", _BACKUP),
    "replicator_backup_interval_minutes": _needless("0", _BACKUP),
    "mtc_data_parallelism": _needless("0", "the local tier finds the replicas from the arrays' shardings"),
    "enable_multi_tier_checkpointing": _refused("false", _REPLICATOR),
    "use_replicator_service": _refused("false", _REPLICATOR),
    "colocated_python_checkpointing": _refused("false", _PATHWAYS),
    "enable_single_controller": _refused("false", _PATHWAYS),
    "elastic_enabled": _refused("false", f"{_PATHWAYS}; here a restarted job resumes on any number of hosts"),
    "checkpoint_todelete_subdir": _refused("", _MOVED),
    "checkpoint_todelete_full_path": _refused("", _MOVED),
    "source_checkpoint_layout": _refused("orbax", _IMPORT),
    "convert_checkpoint_if_possible": _refused("false", _IMPORT),
    "checkpoint_conversion_fn": _refused("", _IMPORT),
    "checkpoint_is_quantized": _refused("false", "this model has no quantized weights"),
    "lora_input_adapters_path": _refused("", "this model has no LoRA adapters"),
    "hf_lora_adapter_path": _refused("", "this model has no LoRA adapters"),
}

_DATA = {
    "use_truncation": Rule(("false",), "a long document is split, not cut", "true", only_for_files=True),
    "grain_packing_type": Rule(
        ("concat_then_split",),
        "documents follow each other with no padding",
        "first_fit",
        only_for_files=True,
    ),
    "max_segments_per_seq": Rule(("-1", ""), "a row takes any number of documents", only_for_files=True),
    "grain_train_mixture_config_path": _refused(
        "", 'write the mixture in grain_train_files, as "a,0.7;b,0.3"'
    ),
}

# They would change the model, the data or the mesh, and pass only with the value that this trainer has.
_FIXED = {
    "false": """
        activations_in_float32 attention_bias attention_sink ce_bf16_logits_residual
        colocated_python_data_input enable_diloco enable_rampup_batch_size enable_streaming_diloco
        eod_mask_loss experimental_sa_quant_* float32_logits float32_qk_product fused_mlp fused_qkv
        generate_padding_batch_train logits_dot_in_fp32 mlp_bias moba param_update_stochastic_rounding
        quantize_logits_proj sa_bwd_fp8_* sa_context_*_fp8 sa_fwd_pv_fp8 sa_ignore_segment_ids
        sa_qproj_bwd_bf16 share_kv_projections skip_step_on_nan skip_step_on_spikes temperature_tuning
        use_audio use_chat_template use_double_wide_mlp use_dpo use_grpo use_indexer use_lineage use_m3_model
        use_manual_quantization use_mrope use_multimodal use_post_attn_norm use_post_ffw_norm use_qk_clip
        use_qk_norm use_sft use_untrainable_positional_embedding
    """,
    "true": "abort_on_inf_loss abort_on_nan_loss cast_logits_to_fp32 reset_attention_mask rope_use_scale",
    "|false": "use_stream_chunking",
    "": """
        adamw_mask compress_ratios dpo ds41_engram_layers engram_layers lora model_call_mode mu_dtype
        quantization rl student_overrides teacher_overrides weight_sparsity_m weight_sparsity_n
    """,
    "0": """
        attn_logits_soft_cap chunk_attn_window_size data_replica_index dropout_rate eval_start_step
        final_logits_soft_cap global_head_dim global_num_kv_heads hidden_size_per_layer_input mtp_num_layers
        num_kv_shared_layers reuse_example_batch sliding_window_size target_eval_loss z_loss_multiplier
    """,
    "1": """
        *_autoregressive_parallelism *_context_parallelism *_context_usp_ulysses_parallelism dense_init_scale
        *_diloco_parallelism *_expert_parallelism *_fsdp_transpose_parallelism global_parameter_scale
        inhomogeneous_layer_cycle_interval mhc_expansion_rate num_data_replicas_per_process num_experts
        param_scan_axis partial_rotary_factor *_pipeline_parallelism rope_linear_scaling_factor
        rope_min_timescale *_sequence_parallelism *_tensor_transpose_parallelism
    """,
    "-1": """
        attention_output_dim expansion_factor_real_data global_rope_max_timescale local_rope_max_timescale
        mlp_activations_limit nope_layer_interval trainable_position_size
    """,
    "[silu, linear]": "mlp_activations",
    "adamw": "opt_type",
    "causal_lm": "training_objective",
    "cosine": "lr_schedule_type",
    "default": "matmul_precision",
    "float32": "grad_dtype",
    "global": "attention_type",
    "llama2": "decoder_block",
}

# Any value passes, since none changes what is trained.
_IDLE = {
    "monitoring, profiling and logging": """
        debug_sharding dump_* enable_mllog *_for_gcp_monitoring gcs_metrics *goodput*
        heartbeat_reporting_interval_in_seconds jax_debug_log_modules log_config log_period log_required_*
        log_step_diagnostics managed_mldiagnostics* max_checkify mllog_file monitor_step_time_deviation
        *profil* prometheus_port record_internal_nn_metrics rolling_windows_seconds save_config_to_gcs
        *step_deviation* tpu_num_*_to_trace *vertex_tensorboard* *wandb* xprof_*
    """,
    "speed and memory": """
        allow_split_physical_axes attention_out *_before_run_start cast_grads_after_all_reduce check_vma
        compile_* compiled_trainstep_file context context_parallel_* context_sharding cost_estimate_*
        custom_mesh* data_sharding dcn_bandwidth_* decoder_layer_input* defer_* dense_grad_reduce
        dq_reduction_steps enable_padding_causal_mask eval_cache_prefill_in_background eval_local_sa_*
        eval_sa_* force_q_layout fused_out_early_dw_rs gather_scanned_kernels_once
        grain_data_source_max_workers grain_index_storage_option grain_num_threads*
        grain_per_worker_buffer_size* grain_prefetch_buffer_size* grain_ram_budget_mb
        grain_use_elastic_iterator grain_worker_count_eval *_in_kernel_order input_data_sharding_logical_axes
        internal_compile* key_proj kv_proj kv_wa_proj lm_head_fsdp_as_vocab_tp local_context_parallel_strategy
        local_sa_* local_use_splash_scheduler logical_axis_rules* max_inflight_computations
        *_memory_host_offload mesh_axes mlpwi mlpwi_? mlpwo num_vocab_tiling optimize_mesh_for_tpu_v6e
        out_proj override_logical_axis_rules prefetch_fsdp_* qkv_proj query_proj query_proj_kernel_gather_once
        query_wa_proj remove_size_one_mesh_axis_from_type ring_scan_unroll sa_* save_fsdp_gathered_weights
        scan_remat_prevent_cse shard_mode shard_optimizer_over_data sharding_strategy shardy subslice_shape
        te_* tie_lm_head_cotangents *_two_stage_all_gather ulysses_* use_fused_*_kernel use_iota_embed
        use_jax_splash use_max_logit_estimate use_splash_scheduler use_te_grouped_gemm use_tokamax_*
        use_tunix_gradient_accumulation value_proj vocab_tiling_ag_once warmup_programs_in_init
        write_estimator_result
    """,
    "what this trainer settles by itself": """
        enable_nnx generate_padding_batch_eval grain_shuffle_buffer_size override_model_config prng_impl
        pure_nnx pure_nnx_decoder skip_jax_distributed_system
    """,
    "inference": """
        autoregressive_decode_assert *_cache_axis_order compute_axis_order decode_sampling_*
        enable_llm_inference_pool enable_model_warmup enable_prefix_caching generate_slice inference_*
        kv_quant_* kv_tp_size load_from_prefill_dir max_prefill_predict_length multi_sampling prefill_*
        prefix_caching_* prompt quantize_kvcache reshape_q return_log_prob rollout_*
        stack_prefill_result_cache use_chunked_prefill use_ragged_attention use_raiden_ffi use_weight_* vllm_*
        weight_sync_*
    """,
    "details of what one of the fixed flags switches off": """
        audio_* *_audio_column batch_split_factor beta_fast beta_slow blend_* block_diffusion_*
        *_calibration_method capacity_factor causal_block_size chat_template* communication_overlapping_alpha
        compressed_rope_max_timescale constant_bound_config csa_* dataset_name dataset_path default_prompt
        diloco_* distill_* ds41_* dtype_mm elastic_* enable_dropout enable_mhc_lite engram* eval_dataset_name
        eval_split eval_w?_tile_* expert_replica* first_num_*_layers float32_gate_logits float32_weight_sum
        *_for_audio *_for_vit fp8_moe freeze_*_encoder_params gate_matmul_precision gdn* global_rampup_samples
        hf_access_token hf_data_dir hf_eval_* hf_name hf_path hf_train_files *_image_column image_path
        index_share_* indexer_* jax_mx_gradient_mode kv_lora_rank lineage_* load_balance_loss_weight
        max_corpus_chars max_num_images_per_example *max_position_embeddings megablox merge_gating_gmm mhc_*
        mla_* mmap_* moba_* moe_* *_moe_* mrope_section mscale mtp_* muon_* n_routing_groups norm_topk_prob
        num_communication_overlapping_steps num_diloco_fragments num_experts_per_tok
        num_layers_per_pipeline_stage num_pipeline_* o_groups o_lora_rank olmo_*
        packing_max_segments_per_sample per_device_batch_size_increment per_device_batch_size_start pipeline_*
        *_placeholder position_id_per_seconds prune_shared_indexers q_lora_rank qk_*_head_dim
        qk_clip_threshold qk_norm_with_scale quant_cfg_path quantization_local_shard_count quantize_mtp
        quantize_router_proj qwix_* *ragged_* replicate_quant_scale retry_dropless_first_steps
        return_routed_experts rope_*pairwise rope_attention_scaling rope_direct_position_freqs rope_factor
        rope_interleave *_rope_proportion rope_truncate routed_* router_topk_matmul_vjp scan_layers_per_stage
        scan_pipeline_* set_remat_policy_on_* sft_train_on_completion_only shard_exp_on_fsdp shared_experts
        sinkhorn_iterations skip_step_* sparse_matmul synthetic_*_range tokenizer_trust_remote_code
        topk_routing_group train_interleave_cycle_length train_shard_in_read train_split unquantized_modules
        use_2d_fsdp_sharding use_audio_in_video use_batch_split_schedule use_csa_* use_custom_sort_vjp
        use_gather_mosaic_kernel use_gmm_* use_index_share use_mhc_pallas_kernel use_mla_absorbed_mqa
        use_qk_norm_in_gdn use_qwix_quantization use_random_routing use_ring_of_experts use_sequential_layers
        use_sliced_mla_proj v_head_dim v_norm_with_scale video_* vision_output_length
        vocab_size_per_layer_input w?_tile_* warmup_skip_train_dropless weight_block_size weight_sparsity_*
        wsd_*
    """,
}

SAME_AS = {
    "eval_data_columns": ("train_data_columns", "text"),
    "eval_per_device_batch_size": ("per_device_batch_size", "0"),
    "tokenize_eval_data": ("tokenize_train_data", "true"),
}
"""Evaluation reads its data as training does, so each must equal a flag of ours, or keep its default."""

UNREAD_BY_SYNTHETIC = {"tokenizer_type": "bytes", "grain_file_type": "auto"}
"""Flags of ours whose value does not matter without files, with one that stands in."""

OTHER_CHOICES = {
    "dataset_type": dict.fromkeys(
        ("hf", "tfds", "c4_mlperf", "olmo_grain"),
        "download the data as Parquet or JSON Lines, and name the files in grain_train_files",
    ),
    "grain_file_type": dict.fromkeys(
        ("tfrecord", "mmap", "mmap_npy"), "convert the files to ArrayRecord, Parquet or JSON Lines"
    ),
    "tokenizer_type": {
        "tiktoken": "use the same model's tokenizer.json from Hugging Face, with tokenizer_type=huggingface"
    },
    "rope_type": {"yarn": "default and llama3.1 are supported"},
    "dtype": {"float16": "bfloat16 and float32 are supported"},
    "weight_dtype": {"float16": "bfloat16 and float32 are supported"},
}
"""Values that MaxText has for a flag of ours, with what to do instead."""

NEAREST_CHOICES = {
    "remat_policy": {
        **dict.fromkeys(("minimal_with_context", "minimal_flash"), "minimal"),
        **dict.fromkeys(("save_dot_with_context_except_mlp", "save_dot_except_mlpwi"), "save_dot_except_mlp"),
        **dict.fromkeys(("save_out_proj", "qkv_proj_offloaded", "minimal_offloaded", "custom"), "full"),
    },
    "grain_worker_count": {"-1": "1"},
}
"""Such values that change only speed and memory, with the value that stands in."""

RULES: dict[str, Rule] = {
    **_CHECKPOINTS,
    **_DATA,
    **{name: Rule(tuple(values.split("|"))) for values, names in _FIXED.items() for name in names.split()},
    **{name: Rule() for names in _IDLE.values() for name in names.split()},
}
_PATTERNS = [name for name in RULES if re.search(r"[*?]", name)]  # The fixed ones come first.


def rule_for(key: str) -> Rule | None:
    matches = (RULES[pattern] for pattern in _PATTERNS if fnmatch.fnmatchcase(key, pattern))
    return RULES.get(key) or next(matches, None)


def has_model(name: str) -> bool:
    """Whether this looks like the name of one of MaxText's models, and not like a slip in one of ours."""
    return name.startswith(_FAMILIES)
