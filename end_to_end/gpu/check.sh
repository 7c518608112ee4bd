#!/usr/bin/env bash
# Checks and measures checkpointing on one GPU, with no network, in under 10 minutes.
#
#   check.sh OPTIONS [PART ...]
#
#   leaves      every type of leaf comes back with its bits, and in its place
#   resume      a trainer that is killed resumes bit for bit
#   attention   cuDNN's attention agrees with plain attention
#   speed       the pause, the slowdown of training, the save, the restore and the peak of device memory for a
#               state of 20 GiB, beside stock Orbax and a bare copy to pinned memory
#
#   --output FILE     the results, as JSON (default: gpu_check.json)
#   --folder FOLDER   where checkpoints are written for a while; it needs 45 GiB (default: the temporary folder)
#   --size NAME       full (default), or small: a tiny model on whatever JAX finds, which tests this script
#   --dry-run         print the command, and do nothing
#
# With no PART, all are run. The status is 0 if all passed; a speed that misses its aim is reported, and passes.

opt_output=gpu_check.json opt_folder=${TMPDIR:-/tmp} opt_size=full
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

run "$PYTHON" -m end_to_end.gpu.checks --output "$opt_output" --folder "$opt_folder" --size "$opt_size" \
  ${arguments[@]+"${arguments[@]}"}
