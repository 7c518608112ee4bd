# Several TPU slices, each with a full copy of the state. The devices report how many there are.
base_config: one_slice.yml

dcn_data_parallelism: -1
# One slice reads the checkpoint and sends it to the others, so the bucket serves it once, not once a slice.
checkpoint_restore_mode: single_slice
