# The run of test_checkpointing.sh: real text through a tiny model, which the script stops by signals.
run_name: interrupted
model_name: tiny  # 128 wide; set base_emb_dim if your devices do not divide that
dtype: float32
remat_policy: none

grain_train_files: builtin:pydoc_train
max_target_length: 32
per_device_batch_size: 1

steps: 1_000_000
learning_rate: 1e-3
warmup_steps_fraction: 0

checkpoint_period: 2
max_num_checkpoints_to_keep: 2
checkpoint_sharding_validation: full
checkpoint_fallback: false
enable_tensorboard: false
