# Several GPU nodes. GPUs that share NVLink, usually a node's, report as a slice and hold a copy of the state.
base_config: one_node.yml

base_output_directory: ""  # a folder that all nodes share, or one in a gs:// or s3:// bucket
global_batch_size: 256

dcn_data_parallelism: -1
# All processes share the reading and exchange the pieces, so the file system serves each byte once.
checkpoint_restore_mode: striped

# Where every host finds the compiled programs after a restart. JAX cannot keep them in s3://.
jax_cache_dir: "{checkpoint_dir}/_jax_cache"
