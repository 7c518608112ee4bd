# Every flag, with its default. All configs sit on top of this file; docs/configuration.md says how.
# A model or training flag that you do not set takes the value of the checkpoint that a launch starts from.
# Paths are local (relative, absolute or with ~), gs:// or s3://.

# ---- Where -----------------------------------------------------------------------------------------------

# Launching again under the same name continues the run. Needed unless checkpoint_dir is set.
run_name: ""
# The run writes to base_output_directory/run_name.
base_output_directory: runs
# Where the run saves, and resumes from. Empty: base_output_directory/run_name/checkpoints.
checkpoint_dir: ""
# Start at step 0 with the parameters of another checkpoint: a step, its items folder, or a run's checkpoint
# folder. Once the run has a checkpoint of its own, that one wins, and a path to other weights is refused.
load_parameters_path: ""
# Likewise, but also take the step, the optimizer's state and the data position.
load_full_state_path: ""

# ---- When to save ----------------------------------------------------------------------------------------

# Off: nothing is saved and checkpoint_dir is not read. The two load paths still work.
enable_checkpointing: true
# Write in the background while training goes on.
async_checkpointing: true
# Save at the steps that are multiples of this. 0: never by step count.
checkpoint_period: 10_000
# Also save when this many seconds have passed since the last save.
checkpoint_period_seconds: None
# Start the next save as soon as the last one has finished.
enable_continuous_checkpointing: false
# A periodic save that comes due while the last one still runs is put off until that has finished, with a warning.
# Off: training waits. The steps that checkpoint_keep_period keeps are never put off.
checkpoint_put_off_when_busy: false
# Save after step 0, so that broken storage shows at once.
save_checkpoint_on_start: true
# Save after the last step.
save_checkpoint_on_completion: true
# On a preemption notice (SIGTERM), save before leaving with status 75.
enable_autocheckpoint: true

# ---- What to keep: the newest step, and every step that one of these rules asks for ----------------------

# This many of the newest steps. None: all of them, or just the newest if one of the next two is set.
max_num_checkpoints_to_keep: None
# The steps that are multiples of this.
checkpoint_keep_period: None
# This many of the best steps, by the next two flags.
checkpoint_keep_best: None
# The metric that ranks steps: loss, or a learning/ or eval/ key of metrics_file. With eval/avg_loss, evaluations
# fall on the multiples of eval_interval and on the last step, and each evaluated step is saved. min or max is best.
checkpoint_best_metric: loss
checkpoint_best_mode: min

# ---- Restoring and validating ----------------------------------------------------------------------------

# Who reads from storage.
#   direct:       every process reads what its devices need.
#   single_slice: one slice reads each chunk once, and sends it to the other slices.
#   striped:      all processes share the reading, each chunk once, and exchange the pieces.
checkpoint_restore_mode: direct
# MaxText's name for checkpoint_restore_mode=single_slice.
enable_single_replica_ckpt_restoring: false
# If the newest step is damaged, set it aside and resume from the one before. Off: stop with an error.
checkpoint_fallback: true
# skip: no checks. fast: check how the arrays are sharded. full: also check that replicas hold the same bytes.
checkpoint_sharding_validation: fast
# How much more of the parameters a device may hold than its even share over fsdp x tensor, as a fraction.
sharding_tolerance: 0.02

# ---- Storage ---------------------------------------------------------------------------------------------

# GiB of array data that one process may have in flight. Fractions are allowed.
checkpoint_storage_concurrent_gb: 4.0
# GiB that one process may copy off its devices at once. With a device snapshot, the host holds about that much
# of it at a time. None: no limit, but that of a TPU host's buffer for transfers.
checkpoint_storage_device_host_concurrent_gb: 8.0
# Pack chunks into a few large files (TensorStore's OCDBT). Off: one file for each chunk.
checkpoint_storage_use_ocdbt: true
# Compress chunks without loss, in the background: true, false, or auto for only in gs:// and s3://.
# Weights shrink 1.45 times in bfloat16 and 1.19 in float32, which pays where the storage is the limit.
checkpoint_compression: auto
# Do not write again the arrays that an earlier step of the run holds, such as frozen ones. A step stays complete:
# it takes those files by a hard link on a disk, and by a copy on the server in a bucket.
checkpoint_reuse_unchanged: false
# Give up on a save or a restore after this long without progress.
checkpoint_timeout_seconds: 600.0
# Copy the state on the device, where memory allows, so that a save pauses training for one device copy.
checkpoint_device_snapshot: false

# ---- The local tier: frequent saves to each host's own disk. Set all three flags, or none ----------------

# Turns the tier on. A restart resumes from the newest step of either tier.
enable_emergency_checkpoint: false
# A folder on the host's disk or RAM disk. {process} stands for the process index.
local_checkpoint_directory: ""
# Save there at the steps that are multiples of this.
local_checkpoint_period: 0
# How many hosts hold each piece of a local step. With 2, any one host may be lost with its disk. Slices that are
# replicas count, and the rest is sent to another slice or host during the pause.
local_checkpoint_copies: 1

# ---- Hangs and spikes: see docs/recovery.md --------------------------------------------------------------

# A step, a batch or an evaluation that takes longer ends the job, with every thread's stack and a status that
# restarts. Compiling does not count. None: ten times the longest so far, and at least 2 minutes. 0: off.
step_timeout_seconds: None
# After a loss spike or a step that is not finite, go back to a checkpoint and try again, and skip data if it
# recurs. The whole run does so for this many troubles, and then stops.
# 0: a spike gets a warning, and a step that is not finite stops the job.
max_rollbacks: 0
# How many batches are skipped for trouble that recurs. None: from the checkpoint to the trouble, but at most 200.
rollback_skip_batches: None

# ---- Hardware and mesh -----------------------------------------------------------------------------------

# auto, cpu, gpu, gpu_multiprocess or tpu.
hardware: auto
# Groups of devices with a fast interconnect (ICI) inside, and the data-centre network (DCN) between them.
# None or -1: what the devices report. If they report another count, slices are equal runs of processes.
num_slices: None
# The mesh inside a slice; the product is its device count. One axis may be -1, and takes what is left.
# data splits the batch, fsdp the batch and the state, tensor the heads, the MLP and the vocabulary.
# None: 1, unless fsdp is -1 and cannot take what is left and still divide base_emb_dim. Then data takes the rest.
ici_data_parallelism: None
ici_fsdp_parallelism: -1
ici_tensor_parallelism: 1
# The mesh across slices; the product is num_slices. One axis may be -1.
dcn_data_parallelism: -1
dcn_fsdp_parallelism: 1
dcn_tensor_parallelism: 1
# Compiled programs are kept here, which shortens restarts. Only process 0 writes, so several hosts need a
# shared folder, such as "{checkpoint_dir}/_jax_cache". GPU hosts that do not share it do without. CPU
# processes each keep their own. Empty: off.
jax_cache_dir: ~/.cache/maxtext/jax
# Seconds to wait for all processes to join the job.
jax_distributed_initialization_timeout: 300
# A process that is silent for this long counts as dead. This is JAX's default; a small job can use less.
jax_heartbeat_timeout_seconds: 100

# ---- Data ------------------------------------------------------------------------------------------------

# grain reads files; synthetic makes up tokens.
dataset_type: grain
# A file or a pattern, or a weighted mixture: "web/*.jsonl,0.7;books/*.txt,0.3".
# builtin:pydoc_train and builtin:pydoc_eval are a sample of English that needs no download.
grain_train_files: ""
grain_eval_files: ""
# auto, arrayrecord, parquet, jsonl or text.
grain_file_type: auto
# Workers that prepare rows on each host. The batches do not depend on it, so it may change at a resume.
grain_worker_count: 0
# Batches prepared ahead of the training step.
grain_prefetch_batches: 2
# The field of a record that holds the document.
train_data_columns: text
# Off: that field already holds token ids.
tokenize_train_data: true
# bytes (needs vocab_size >= 258), huggingface or sentencepiece.
tokenizer_type: bytes
# The huggingface or sentencepiece tokenizer's file, or the folder that holds it and its tokenizer_config.json.
tokenizer_path: ""
# Begin and end each document with the tokens that the tokenizer declares. Token ids in a file get neither.
add_bos: true
add_eos: true
# Fill each row with several documents. Attention and the loss respect their borders.
packing: true
# Passes over the data. None: no end.
num_epoch: None
# Read each epoch in another order, chosen by the seed.
enable_data_shuffling: true
data_shuffle_seed: 0
# Skip documents with fewer tokens than this.
min_document_tokens: 1
# Tokens in a row.
max_target_length: 128
# Rows for each device in a microbatch. It may be a fraction, if the total is whole.
per_device_batch_size: 4
# Rows in a step, over all devices and microbatches. It wins over per_device_batch_size. None: what that
# makes at the first launch, also on another number of devices later. Rows without weight fill the devices up.
global_batch_size: None
# Logical streams that the rows come from. None: the global batch of the first launch. It is stored with the
# run, and a later global batch must divide it or be a multiple of it.
data_streams: None
# Start the data afresh if, and only if, the stored position cannot be continued. Off: stop with an error.
allow_fresh_data: false
# Indexes and checksums of data files, and copies of Parquet and compressed ones, are kept here. Hosts may share it.
data_cache_dir: ~/.cache/maxtext/data

# ---- Model: a Llama-style decoder ------------------------------------------------------------------------

# A preset from configs/models, which replaces the defaults below, or "default" for none.
model_name: default
# Width of the residual stream, and of the MLP's hidden layer.
base_emb_dim: 64
base_mlp_dim: 256
# Attention heads. The query heads are a multiple of the key/value heads; head_dim is even.
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
# Depth.
base_num_decoder_layers: 2
# Rows of the embedding; at least the tokenizer's vocabulary.
vocab_size: 320
# Stack the layers' parameters and loop over them, so that compile time does not grow with depth.
scan_layers: true
# Tie the output layer to the embedding.
logits_via_embedding: false
# Divide tied logits by sqrt(base_emb_dim). Hugging Face's tied models need false.
normalize_embedding_logits: true
# Added to the mean square in RMSNorm.
normalization_layer_epsilon: 1e-5
# The base of the rotary position embedding (Hugging Face's rope_theta).
rope_max_timescale: 10_000
# default, or llama3.1, which stretches the long wavelengths and reads the next four flags. Both pair a head's
# features as Hugging Face does; MaxText's own llama3.1 checkpoints interleave them, and are reordered on load.
rope_type: default
# Wavelengths above original/low grow by the scaling factor, and those below original/high stay as they are.
rope_scaling_factor: 8.0
rope_low_frequency_factor: 1.0
rope_high_frequency_factor: 4.0
rope_original_max_position: 8192
# Activations: bfloat16 or float32.
dtype: bfloat16
# Parameters and Adam's moments: float32 or bfloat16.
weight_dtype: float32
# How attention is computed. All respect packing, and agree up to rounding.
#   dot_product:     plainly, with length x length scores for every head.
#   flash:           in blocks: splash attention on TPUs, cuDNN on GPUs, and a slow interpreter on CPUs.
#   cudnn_flash_jax: cuDNN, which needs an A100 or newer and bfloat16. cudnn_flash_te means the same here.
#   autoselected:    flash on TPUs, and on GPUs where cuDNN can, for rows of 128 or more; else dot_product.
attention: autoselected
# What the backward pass recomputes, from least memory to least work:
# full, save_qkv_proj, save_dot_except_mlp, minimal (keeps every projection) or none.
remat_policy: full

# ---- Training: AdamW, with linear warm-up and cosine decay -----------------------------------------------

# Steps of the whole run, those before a resume included. -1: learning_rate_schedule_steps.
steps: 1000
# The peak of the schedule.
learning_rate: 3e-4
# Length of the schedule; as in MaxText, the rate is 0 after it. -1: the steps of the first launch, and more
# steps are refused, so set it if you may extend the run.
learning_rate_schedule_steps: -1
# The share of the schedule in which the rate rises from 0.
warmup_steps_fraction: 0.1
# The rate at the schedule's last step, as a share of the peak.
learning_rate_final_fraction: 0.1
# Decay rates of Adam's first and second moments.
adam_b1: 0.9
adam_b2: 0.95
# Added to Adam's denominator, outside and inside the square root.
adam_eps: 1e-8
adam_eps_root: 0.0
# Decoupled weight decay, on all parameters.
adam_weight_decay: 0.1
# Scale the gradient down to this global norm. 0: off.
gradient_clipping_threshold: 1.0
# Microbatches in a step. The result equals that of the unsplit batch.
gradient_accumulation_steps: 1
# Regular expressions for the parameters to train, such as [self_attention, "decoder_norm/scale"], searched for in
# paths like params/decoder/layers/mlp/wo/kernel. The others are frozen and get no optimizer state. Empty: all.
trainable_parameters_mask: []
# Chooses the initial parameters, which do not depend on the mesh.
init_weights_seed: 0

# ---- Evaluation and metrics ------------------------------------------------------------------------------

# Evaluate once in this many steps. -1 or 0: never.
eval_interval: -1
# Batches in an evaluation, at most. -1: all of grain_eval_files.
eval_steps: 10
# Evaluate load_parameters_path (or load_full_state_path, or else the run's newest step) once, print the loss and
# leave. Nothing is trained or written, and a job that is running in the folder goes on.
eval_only: false
# With eval_only: evaluate and score each step of the run as it comes, until the run has finished. The results go to
# checkpoint_dir/evaluations.jsonl. In training: such an evaluator gives checkpoint_keep_best its eval/avg_loss.
eval_follow: false
# How long that evaluator waits for the next step before it ends with status 1. 0: for ever.
eval_follow_timeout_seconds: 0
# A JSON Lines file with a line for each step and each checkpoint event. Empty: none.
metrics_file: ""
# Write TensorBoard summaries.
enable_tensorboard: true
# Empty: base_output_directory/run_name/tensorboard or, with no run_name, checkpoint_dir + "_tensorboard".
tensorboard_dir: ""
