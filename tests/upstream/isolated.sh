#!/usr/bin/env bash
# Runs a command where it sees no other process and no network but its own loopback.
# Google's MaxText kills every orphaned multiprocessing worker that it can see, and it listens on a fixed port.
set -euo pipefail

as_root=()
[[ $(id -u) == 0 ]] || as_root=(--map-root-user)
# The shell stays as process 1, which ignores signals that the command must be able to get.
exec unshare "${as_root[@]}" --net --pid --fork --mount-proc --kill-child \
  bash -c 'ip link set lo up && "$@"; exit $?' isolated "$@"
