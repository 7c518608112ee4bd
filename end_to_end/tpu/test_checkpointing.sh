#!/usr/bin/env bash
# The acceptance test on TPUs, for every worker at once; `launch_gcloud.sh test` starts it so.
# It takes the options of ../test_checkpointing.sh, and needs --output.
exec bash "$(dirname "$0")/../test_checkpointing.sh" --hardware tpu --processes 0 --slices -1 "$@"
