# SmolLM2-135M's shape on one TPU slice, with the state sharded over its chips.
# Fill in the first two flags, here or as key=value arguments.
run_name: ""
base_output_directory: ""  # gs://BUCKET/FOLDER
hardware: tpu

model_name: smollm2-135m
# A sample of English, in bytes, that shows that everything works. For real data, set these to gs://... and
# add a tokenizer_type and a tokenizer_path.
grain_train_files: builtin:pydoc_train
max_target_length: 1024
global_batch_size: 256

# The learning-rate schedule is as long. Set learning_rate_schedule_steps if you may extend the run.
steps: 10_000

ici_fsdp_parallelism: -1

# A preemption notice saves too. This bounds what a crash can cost.
checkpoint_period: 1000
checkpoint_period_seconds: 600
# On slow storage, a save that comes due while the last one runs is put off, and training goes on.
checkpoint_put_off_when_busy: true
max_num_checkpoints_to_keep: 5

# Where every host finds the compiled programs after a restart.
jax_cache_dir: "{checkpoint_dir}/_jax_cache"
