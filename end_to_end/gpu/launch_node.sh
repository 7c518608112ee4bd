#!/usr/bin/env bash
# Runs our trainer or any program on this node, one process a GPU, and restarts it until the run is finished.
# For several nodes, run it on each with the same arguments, except for --node-rank.
#
#   launch_node.sh OPTIONS CONFIG.yml [key=value ...]
#   launch_node.sh OPTIONS -- (PROGRAM.py | -m MODULE) [ARGUMENT ...]
#
#   --gpus N                  default: all that are visible
#   --nodes N                 default: $NNODES, or 1
#   --node-rank R             from 0; default: $NODE_RANK, or Slurm's $SLURM_NODEID
#   --coordinator HOST:PORT   node 0 and a free port on it; default: $JAX_COORDINATOR_ADDRESS, or else
#                             $JAX_COORDINATOR_IP:$JAX_COORDINATOR_PORT
#   --max-restarts R          restarts after failures and preemption notices (default 20)
#   --set FLAG=VALUE          one of our flags, as for maxtext-run; repeatable
#   --dry-run                 print the command, and do nothing
#
# Ctrl-C or SIGTERM saves a checkpoint on all nodes, and stops this one; the others restart and wait for it.

opt_gpus='' opt_nodes=${NNODES:-1} opt_node_rank=${NODE_RANK:-${SLURM_NODEID:-}} opt_max_restarts=20
opt_coordinator=${JAX_COORDINATOR_ADDRESS:-${JAX_COORDINATOR_IP:+$JAX_COORDINATOR_IP:${JAX_COORDINATOR_PORT:-}}}
# shellcheck disable=SC2034  # parse_options reads it
opt_set=''
# shellcheck source=../lib.sh
source "$(dirname "$0")/../lib.sh"
parse_options "$@"

require_numbers 1 nodes
require_numbers 0 max-restarts
if ((opt_nodes == 1)); then
  node=(NNODES=1 NODE_RANK=0)
else
  require_options node-rank coordinator
  require_numbers 0 node-rank
  ((opt_node_rank < opt_nodes)) || die "--node-rank must be below --nodes; it counts from 0."
  node=("NNODES=$opt_nodes" "NODE_RANK=$opt_node_rank" "JAX_COORDINATOR_ADDRESS=$opt_coordinator")
fi
check_run
[[ -n $opt_gpus ]] || opt_gpus=$(count_gpus)
require_numbers 1 gpus

# With exec, a signal to this script is one to the launcher.
run exec env "${node[@]}" "$PYTHON" -m MaxText.launch \
  --processes "$opt_gpus" --max-restarts "$opt_max_restarts" ${settings[@]+"${settings[@]}"} -- "${arguments[@]}"
