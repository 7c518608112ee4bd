#!/usr/bin/env bash
# Runs our trainer or any program on a GKE cluster through xpk, which adds the code to an image of the dependencies.
# xpk is deprecated; jobset.yaml in this folder needs only kubectl.
#
#   launch_xpk.sh [start] OPTIONS CONFIG.yml [key=value ...]   create the workload; xpk prints a link to its log
#   launch_xpk.sh [start] OPTIONS -- (PROGRAM.py | -m MODULE) [ARGUMENT ...]
#   launch_xpk.sh stop OPTIONS                                 save a checkpoint and delete the workload
#
#   --cluster NAME       required
#   --workload NAME      required; lower-case letters, digits and dashes
#   --tpu-type TYPE      required to start, such as v5litepod-16
#   --image IMAGE        required to start; built from end_to_end/tpu/Dockerfile
#   --num-slices N       default 1
#   --zone ZONE          default: gcloud's own
#   --project PROJECT    default: gcloud's own
#   --max-restarts R     restarts inside the pods, and as many of the whole workload (default 20)
#   --save-seconds S     how long Kubernetes lets an evicted pod save (default 300)
#   --set FLAG=VALUE     one of our flags, as for maxtext-run; repeatable
#   --code FOLDER        ship this as the program's working folder (default: only its file)
#   --dry-run            print the settings and the command, and do nothing

opt_cluster='' opt_workload='' opt_tpu_type='' opt_image='' opt_num_slices=1 opt_zone='' opt_project=''
opt_max_restarts=20 opt_save_seconds=300 opt_code=''
# shellcheck disable=SC2034  # parse_options reads it
opt_set=''
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

action=start
case ${arguments[0]:-} in
  start | stop) action=${arguments[0]} arguments=("${arguments[@]:1}") ;;
esac
workload=("--cluster=$opt_cluster" "--workload=$opt_workload")
[[ -z $opt_zone ]] || workload+=("--zone=$opt_zone")
[[ -z $opt_project ]] || workload+=("--project=$opt_project")

if [[ $action == stop ]]; then
  ((${#arguments[@]} == 0)) || die "stop takes only options, not ${arguments[0]}."
  require_options cluster workload
  require_program xpk
  run xpk workload delete "${workload[@]}"
  exit
fi

require_options cluster workload tpu-type image
require_numbers 0 max-restarts save-seconds
require_numbers 1 num-slices
require_program xpk
make_scratch
stage_run "$opt_code"
stage_code

# The launcher restarts a failed trainer inside its pod. Only Kubernetes can replace an evicted pod, whose
# launcher leaves with 75, or one that never came, for which the others time out with 1. xpk fails the workload
# on status 2. `exec` matters: xpk passes SIGTERM to the command's shell and no further.
run xpk workload create "${workload[@]}" "--tpu-type=$opt_tpu_type" "--num-slices=$opt_num_slices" \
  "--base-docker-image=$opt_image" "--script-dir=$scratch/code" \
  "--max-restarts=$opt_max_restarts" --restart-on-exit-codes=1,75 \
  "--termination-grace-period-seconds=$opt_save_seconds" \
  "--command=exec bash run.sh python3 $opt_max_restarts program"
