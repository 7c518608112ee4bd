#!/usr/bin/env bash
# Submits a Slurm job that saves before its time limit and requeues itself until the run is finished.
# This checkout, its Python and the current folder must be on a file system that the nodes share.
#
#   launch_slurm.sh OPTIONS CONFIG.yml [key=value ...]
#   launch_slurm.sh OPTIONS -- (PROGRAM.py | -m MODULE) [ARGUMENT ...]
#
#   --gpus-per-node N    required
#   --time LIMIT         required; of one stint, as sbatch takes it, such as 4:00:00
#   --nodes N            whole nodes (default 1); with MIN-MAX, each stint runs on as many as it can get
#   --partition NAME     default: Slurm's; sbatch's SBATCH_* variables work too
#   --account NAME       default: Slurm's
#   --job-name NAME      the log is NAME-JOBID.log in the current folder (default maxtext)
#   --save-seconds S     the trainer is told to save this long before the limit (default 300)
#   --max-restarts R     restarts within one stint (default 20)
#   --max-requeues R     stints after the first (default 100)
#   --set FLAG=VALUE     one of our flags, as for maxtext-run; repeatable
#   --dry-run            print the command, and do nothing
#
# scancel stops the job for good.

opt_gpus_per_node='' opt_time='' opt_nodes=1 opt_partition='' opt_account='' opt_job_name=maxtext
opt_save_seconds=300 opt_max_restarts=20 opt_max_requeues=100
# shellcheck disable=SC2034  # parse_options reads it
opt_set=''
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

require_options gpus-per-node time job-name
require_numbers 1 gpus-per-node save-seconds
[[ $opt_nodes =~ ^[1-9][0-9]*(-[1-9][0-9]*)?$ && ${opt_nodes%-*} -le ${opt_nodes#*-} ]] ||
  die "--nodes must be N or MIN-MAX, with 1 <= MIN <= MAX, but it is '$opt_nodes'."
require_numbers 0 max-restarts max-requeues
require_program sbatch
check_run

# Without "B:", the warning goes to the job's steps and spares the batch shell, which has to requeue.
job=("--job-name=$opt_job_name" --output=%x-%j.log --open-mode=append --export=ALL
  "--nodes=$opt_nodes" --ntasks-per-node=1 "--gpus-per-node=$opt_gpus_per_node" --exclusive --mem=0
  "--time=$opt_time" "--signal=TERM@$opt_save_seconds" --requeue)
[[ -z $opt_partition ]] || job+=("--partition=$opt_partition")
[[ -z $opt_account ]] || job+=("--account=$opt_account")

run exec sbatch "${job[@]}" "$REPOSITORY/end_to_end/gpu/slurm_job.sh" "$REPOSITORY" "$opt_max_requeues" \
  --gpus "$opt_gpus_per_node" --max-restarts "$opt_max_restarts" ${settings[@]+"${settings[@]}"} -- "${arguments[@]}"
