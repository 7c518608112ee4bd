#!/usr/bin/env bash
# Checks and measures checkpointing on one GPU, with no network, within 280 seconds.
#
#   check.sh OPTIONS [PART ...]
#
#   snapshot    the pause, the slowdown of training and the peak of device memory, with the device snapshot
#   orbax       the same for stock Orbax, and its restore
#   disk        plain files of the state's size: written with fsync, and read from a cold cache
#   ours        our first and second save, and our restore
#   copy        a bare copy to pinned memory, and back
#   leaves      every type of leaf comes back with its bits, and in its place
#   resume      a trainer that is killed resumes bit for bit
#   attention   cuDNN's attention agrees with plain attention
#
#   --output FILE     the results, as JSON, written anew with each figure (default: gpu_check.json)
#   --folder FOLDER   where checkpoints are written for a while; it needs twice the state (default: the temporary folder)
#   --size NAME       full (default), a state of 3.7 GiB; large, of 20 GiB; or small: a tiny model on whatever JAX finds
#   --seconds N       what is not done by then is ended, and fails (default: 280, which is too few for large)
#   --dry-run         print the command, and do nothing
#
# With no PART, all are run in that order; `speed` means the first five. The status is 0 if all passed; a speed
# that misses its aim is reported, and passes.

opt_output=gpu_check.json opt_folder=${TMPDIR:-/tmp} opt_size=full opt_seconds=280
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

run "$PYTHON" -m end_to_end.gpu.checks --output "$opt_output" --folder "$opt_folder" --size "$opt_size" \
  --seconds "$opt_seconds" ${arguments[@]+"${arguments[@]}"}
