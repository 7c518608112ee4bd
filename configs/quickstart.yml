# A tiny model on a built-in sample of English: under a minute on two CPU cores, with nothing to download.
# Stop it and launch it again, or launch it again with more steps, and it resumes.
run_name: quickstart
model_name: tiny
dtype: float32
remat_policy: none

grain_train_files: builtin:pydoc_train
grain_eval_files: builtin:pydoc_eval
max_target_length: 128
per_device_batch_size: 8

steps: 400
learning_rate: 5e-3
learning_rate_schedule_steps: 5000  # longer than the run, so that more steps go on learning
warmup_steps_fraction: 0.004
eval_interval: 100
eval_steps: 4

checkpoint_period: 50
max_num_checkpoints_to_keep: 3
