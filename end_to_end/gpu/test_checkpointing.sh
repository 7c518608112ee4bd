#!/usr/bin/env bash
# The acceptance test on GPUs, one process each. It takes the options of ../test_checkpointing.sh.
# On several nodes, set NNODES, NODE_RANK, JAX_COORDINATOR_IP and JAX_COORDINATOR_PORT, and give --output.

# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
# With no GPU to count, --help still works, and the trainer says what is missing.
gpus=$(count_gpus 2>/dev/null) || gpus=1
exec bash "$REPOSITORY/end_to_end/test_checkpointing.sh" \
  --hardware gpu --processes "$gpus" --devices-per-process 1 --slices "${NNODES:-1}" "$@"
