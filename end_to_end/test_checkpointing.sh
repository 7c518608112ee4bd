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
#   --output FOLDER           a new folder that all hosts share, or one in a bucket; default: a temporary one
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
  "base_output_directory=${opt_output:-$scratch}" ${arguments[@]+"${arguments[@]}"})
check_run
launch=("$PYTHON" -m MaxText.launch)
((opt_processes == 0)) || launch+=(--processes "$opt_processes" --devices-per-process "$opt_devices_per_process")

# Accelerators multiply float32 in fewer bits by default, which would drown the tolerance.
export JAX_DEFAULT_MATMUL_PRECISION=highest
if [[ $opt_hardware == gpu ]]; then
  export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"
fi

next_step=0 launcher=
trap '[[ -z $launcher ]] || kill -TERM "$launcher"; exit 1' INT TERM

# train NAME STEPS [key=value ...] trains at least that many steps, which must begin at next_step. No run has
# an end of its own, so the signal is never too late. Process 0 prints the steps, and its host stops all hosts.
train() {
  local name=$1 target=$((next_step + $2)) line status=0 fault='' signalled=false
  local command=("${launch[@]}" -- "${arguments[@]}" "${@:3}")
  if $dry_run; then run "${command[@]}" && return; fi
  echo "== $name"
  mkfifo "$scratch/$name.pipe"
  "${command[@]}" >"$scratch/$name.pipe" &
  launcher=$!
  while IFS= read -r line; do
    echo "$line"
    [[ $line =~ ^(\[[0-9]+\]\ )?step\ +([0-9]+) ]] || continue
    ((BASH_REMATCH[2] == next_step)) || fault="trained step ${BASH_REMATCH[2]} where step $next_step was due"
    next_step=$((BASH_REMATCH[2] + 1))
    if ! $signalled && [[ -n $fault || $next_step -ge $target ]]; then
      kill -TERM "$launcher"
      signalled=true
    fi
  done <"$scratch/$name.pipe"
  wait "$launcher" || status=$?
  launcher=
  ((status == 75)) || fault="ended with status $status, not with 75 (preempted)"
  if [[ -n $fault ]]; then
    echo "FAILED: $name $fault." >&2
    exit $((status == 2 ? 2 : 1))
  fi
}

interrupted=$scratch/interrupted.jsonl uninterrupted=$scratch/uninterrupted.jsonl
train sync "$STEPS_A_LEG" "metrics_file=$interrupted" async_checkpointing=false
train async "$STEPS_A_LEG" "metrics_file=$interrupted" async_checkpointing=true
train single-slice "$STEPS_A_LEG" "metrics_file=$interrupted" checkpoint_restore_mode=single_slice
other_mesh_from=$next_step
train other-mesh "$STEPS_A_LEG" "metrics_file=$interrupted" "${other_mesh[@]}"
# It saves only when it is stopped at the end, which is how all hosts come to leave together.
steps=$next_step next_step=0
train uninterrupted "$steps" "metrics_file=$uninterrupted" \
  run_name=uninterrupted checkpoint_period=0 save_checkpoint_on_start=false

if $dry_run || ((next_step > 0)); then
  run "$PYTHON" "$REPOSITORY/end_to_end/compare_runs.py" "$interrupted" "$uninterrupted" \
    --other-mesh-from "$other_mesh_from" --tolerance "$opt_tolerance"
else
  echo "This host did its part. The host of process 0 gives the verdict."
fi
