#!/usr/bin/env bash
# The acceptance test for new hardware or storage. With no arguments it runs on local CPU processes.
#
# One run is interrupted by SIGTERM four times, and each time comes back in another way: it saves synchronously,
# then in the background, then restores through a single slice, then on another mesh. Every batch digest and
# loss must equal those of a run that never stopped: exactly on the same mesh, within a tolerance on the other.
#
#   test_checkpointing.sh OPTIONS [key=value ...]
#
#   --hardware NAME           cpu (default), gpu or tpu; see gpu/ and tpu/ for entries with the right defaults
#   --output FOLDER           a new folder that all hosts share, or gs://...; default: a temporary one
#   --processes N             on this host (default 2); 0 is one that finds its job itself, as on a TPU
#   --devices-per-process D   default 2
#   --slices N                default 2; -1 is what the devices report
#   --other-mesh 'K=V ...'    default: 'ici_data_parallelism=-1 ici_fsdp_parallelism=1'
#   --tolerance T             on the other mesh, for the relative difference of a loss (default 1e-4)
#   --dry-run                 print the commands, and do nothing
#
# On several hosts, start it on all of them with the same arguments. Process 0's host gives the verdict.

opt_hardware=cpu opt_output='' opt_processes=2 opt_devices_per_process=2 opt_slices=2 opt_tolerance=1e-4
opt_other_mesh='ici_data_parallelism=-1 ici_fsdp_parallelism=1'
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
parse_options "$@"

STEPS_A_LEG=3

require_numbers 0 processes
require_numbers 1 devices-per-process
[[ $opt_tolerance =~ ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$ ]] || die "--tolerance must be a number, such as 1e-4."
[[ $opt_hardware != tpu && ${NNODES:-1} == 1 ]] || require_options output
make_scratch
read -ra other_mesh <<<"$opt_other_mesh"
((${#other_mesh[@]})) || die "Missing: --other-mesh. See --help."
arguments=("$REPOSITORY/end_to_end/test_checkpointing.yml" "hardware=$opt_hardware" "num_slices=$opt_slices"
  "checkpoint_dir=${opt_output:-$scratch}/checkpoints" ${arguments[@]+"${arguments[@]}"})
check_config
launch=("$PYTHON" -m MaxText.launch)
((opt_processes == 0)) || launch+=(--processes "$opt_processes" --devices-per-process "$opt_devices_per_process")

# Accelerators multiply float32 in fewer bits by default, which would drown the tolerance.
export JAX_DEFAULT_MATMUL_PRECISION=highest
if [[ $opt_hardware == gpu ]]; then
  export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"
fi

last_step=-1 launcher=
trap '[[ -z $launcher ]] || kill -TERM "$launcher"; exit 1' INT TERM

# train_until STEP NAME [key=value ...]: no run has an end of its own, so the signal is never too late.
# Only process 0 prints steps. Its host sends the signal, and that stops all hosts.
train_until() {
  local target=$1 name=$2 line status=0 signalled=false
  local command=("${launch[@]}" -- "${arguments[@]}" "metrics_file=$scratch/$name.jsonl" "${@:3}")
  if $dry_run; then run "${command[@]}" && return; fi
  echo "== $name"
  mkfifo "$scratch/$name.pipe"
  "${command[@]}" >"$scratch/$name.pipe" &
  launcher=$!
  while IFS= read -r line; do
    echo "$line"
    if [[ $line =~ ^(\[[0-9]+\]\ )?step\ +([0-9]+) ]]; then
      last_step=${BASH_REMATCH[2]}
      if ((last_step >= target)) && ! $signalled; then kill -TERM "$launcher" && signalled=true; fi
    fi
  done <"$scratch/$name.pipe"
  wait "$launcher" || status=$?
  launcher=
  if ((status != 75)); then
    echo "FAILED: $name ended with status $status, not with 75 (preempted and saved)." >&2
    exit $((status == 2 ? 2 : 1))
  fi
}

train_until $((last_step + STEPS_A_LEG)) sync async_checkpointing=false
train_until $((last_step + STEPS_A_LEG)) async async_checkpointing=true
train_until $((last_step + STEPS_A_LEG)) single-slice checkpoint_restore_mode=single_slice
train_until $((last_step + STEPS_A_LEG)) other-mesh "${other_mesh[@]}"
train_until "$last_step" uninterrupted enable_checkpointing=false

if $dry_run || ((last_step >= 0)); then
  run "$PYTHON" "$REPOSITORY/end_to_end/compare_runs.py" "$scratch/uninterrupted.jsonl" \
    --exact "$scratch"/{sync,async,single-slice}.jsonl --close "$scratch/other-mesh.jsonl" --tolerance "$opt_tolerance"
else
  echo "This host did its part. The host of process 0 gives the verdict."
fi
