#!/usr/bin/env bash
# Runs our trainer or any program on every worker of a TPU VM, a pod or a multislice queued resource.
#
#   launch_gcloud.sh create OPTIONS [-- GCLOUD FLAGS]             ask for TPUs that are told of maintenance
#   launch_gcloud.sh [start] OPTIONS CONFIG.yml [key=value ...]   ship this checkout, install, start detached
#   launch_gcloud.sh [start] OPTIONS -- (PROGRAM.py | -m MODULE) [ARGUMENT ...]
#   launch_gcloud.sh logs OPTIONS                                 follow the log until the job ends
#   launch_gcloud.sh stop OPTIONS                                 save a checkpoint and stop
#   launch_gcloud.sh test OPTIONS --output gs://BUCKET/FOLDER     run the acceptance test there; takes key=value too
#
#   --tpu NAME               a TPU VM or a pod, or
#   --queued-resource NAME   all slices of a queued resource
#   --zone ZONE              required
#   --project PROJECT        default: gcloud's own
#   --max-restarts R         restarts after failures and preemption notices (default 20)
#   --set FLAG=VALUE         one of our flags, as for maxtext-run; repeatable
#   --code FOLDER            ship this as the program's working folder (default: only its file)
#   --python PATH            a Python on the workers that has the dependencies; then nothing is installed
#   --tpu-type TYPE          required to create, such as v5litepod-16
#   --runtime-version NAME   required to create, such as v2-alpha-tpuv5-lite
#   --num-slices N           to create a queued resource with (default 1)
#   --dry-run                print the settings and the commands, and do nothing

opt_tpu='' opt_queued_resource='' opt_zone='' opt_project='' opt_max_restarts=20 opt_python='' opt_output=''
opt_tpu_type='' opt_runtime_version='' opt_num_slices=1 opt_set='' opt_code=''
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

action=start
case ${arguments[0]:-} in
  create | start | logs | stop | test) action=${arguments[0]} arguments=("${arguments[@]:1}") ;;
esac
[[ ! $action =~ logs|stop || ${#arguments[@]} == 0 ]] || die "$action takes only options, not ${arguments[0]}."
[[ $action == test || -z $opt_output ]] || die "--output is for test; a run has base_output_directory."
[[ $action == start || -z $opt_set$opt_code ]] || die "--set and --code are for start."
[[ -z $opt_tpu || -z $opt_queued_resource ]] || die "Give --tpu or --queued-resource, not both."
[[ -n $opt_tpu$opt_queued_resource ]] || die "Missing: --tpu or --queued-resource. See --help."
require_options zone
require_numbers 0 max-restarts
require_program gcloud

name=$opt_tpu$opt_queued_resource
kind=tpu-vm
everywhere=(--worker=all "--zone=$opt_zone")
[[ -z $opt_queued_resource ]] || kind=queued-resources everywhere+=(--node=all)
[[ -z $opt_project ]] || everywhere+=("--project=$opt_project")

on_all_workers() {
  run gcloud compute tpus "$kind" ssh "$name" "${everywhere[@]}" \
    "--command=bash maxtext-worker.sh$(printf ' %q' "$@")"
}

# With --autocheckpoint-enabled, maintenance sends the trainer SIGTERM and waits up to five minutes for it.
create() {
  local flags=("--zone=$opt_zone" "--accelerator-type=$opt_tpu_type" --autocheckpoint-enabled)
  [[ -z $opt_project ]] || flags+=("--project=$opt_project")
  if [[ -n $opt_tpu ]]; then
    ((opt_num_slices == 1)) || die "Several slices need --queued-resource."
    flags+=("--version=$opt_runtime_version")
  elif ((opt_num_slices == 1)); then
    flags+=("--runtime-version=$opt_runtime_version" "--node-id=$name")
  else
    flags+=("--runtime-version=$opt_runtime_version" "--node-count=$opt_num_slices")
  fi
  run gcloud alpha compute tpus "$kind" create "$name" "${flags[@]}" ${arguments[@]+"${arguments[@]}"}
}

# Installing is a round of its own, so that no worker waits to join the job while another still downloads.
ship_and_install() {
  stage_code
  COPYFILE_DISABLE=1 tar -C "$scratch/code" -czf "$scratch/maxtext-code.tar.gz" .
  cp "$REPOSITORY/end_to_end/tpu/worker.sh" "$scratch/maxtext-worker.sh"
  run gcloud compute tpus "$kind" scp "$scratch/maxtext-code.tar.gz" "$scratch/maxtext-worker.sh" "$name:" \
    "${everywhere[@]}"
  on_all_workers install "$opt_python"
}

make_scratch
case $action in
  create)
    require_options tpu-type runtime-version
    require_numbers 1 num-slices
    create
    ;;
  start)
    stage_run "$opt_code"
    ship_and_install
    on_all_workers start "$opt_python" "$opt_max_restarts"
    $dry_run || echo "Started. With the same options, 'logs' follows the job and 'stop' saves and stops it."
    ;;
  test)
    require_options output
    ship_and_install
    on_all_workers accept "$opt_python" "$opt_output" "${arguments[@]}"
    ;;
  logs | stop) on_all_workers "$action" ;;
esac
