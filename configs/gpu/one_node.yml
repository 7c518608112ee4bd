# SmolLM2-135M's shape on the GPUs of one node, with the state sharded over all of them.
# Fill in run_name, here or as a key=value argument.
run_name: ""
base_output_directory: runs
hardware: gpu

model_name: smollm2-135m
# A sample of English, in bytes, that shows that everything works. For real data, name your files and add a
# tokenizer_type and a tokenizer_path.
grain_train_files: builtin:pydoc_train
max_target_length: 1024
global_batch_size: 32

# The learning-rate schedule is as long. Set learning_rate_schedule_steps if you may extend the run.
steps: 10_000

ici_fsdp_parallelism: -1

# A preemption notice saves too. This bounds what a crash can cost.
checkpoint_period: 1000
checkpoint_period_seconds: 600
# On slow storage, a save that comes due while the last one runs is put off, and training goes on.
checkpoint_put_off_when_busy: true
max_num_checkpoints_to_keep: 5
