#!/usr/bin/env bash
# The batch script of launch_slurm.sh: one stint of the job. Slurm runs a copy, so it is told where the code is.
#
#   slurm_job.sh REPOSITORY MAX_REQUEUES ARGUMENTS_OF_LAUNCH_NODE...

set -euo pipefail

repository=$1 max_requeues=$2
shift 2
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Below the ports that the kernel hands out, and different for jobs that follow each other on a node.
coordinator=${nodes%%$'\n'*}:${JAX_COORDINATOR_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The number of nodes is this stint's. One that has saved and left must not make Slurm kill one that still writes.
status=0
env -u NODE_RANK srun "--nodes=$SLURM_JOB_NUM_NODES" "--ntasks=$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
  --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
  bash "$repository/end_to_end/gpu/launch_node.sh" --nodes "$SLURM_JOB_NUM_NODES" --coordinator "$coordinator" \
  "$@" || status=$?

# 75 is a saved trainer, and 143 one that was still starting. Failures have had their restarts already.
# A cancelled job sends the same signal, and requeuing would bring it back.
if ((status == 75 || status == 143)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Requeuing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "ERROR: Not requeuing: all $max_requeues requeues are used up." >&2
  fi
fi
exit "$status"
