#!/bin/bash
# Runs `megatrain train` under the deepspeed launcher, restarts it after a crash, and lets it save on SIGTERM, SIGUSR1
# or Ctrl-C. The launcher does not choose the engine: for ZeRO from DeepSpeed, pass parallel.engine=deepspeed.
#
#   launch/deepspeed.sh [CONFIG] [section.key=value ...]
#
# On several nodes, run it on each with NNODES, NODE_RANK and MASTER_ADDR set. docs/clusters.md lists the variables.
set -euo pipefail
# shellcheck source=launch/supervise.sh
source "$(dirname "$0")/supervise.sh"

start_ranks() {
    local node
    for ((node = 0; node < NNODES; node++)); do # without ssh, only the counts matter
        echo "node$node slots=$NPROC_PER_NODE"
    done >"$job/hostfile"
    # The launcher would replace the user's choice of GPUs with the first few.
    exec deepspeed --quiet --no_ssh --hostfile "$job/hostfile" --node_rank "$NODE_RANK" \
        --master_addr "$MASTER_ADDR" --master_port "${MASTER_PORT:-$(free_port)}" --no_python --no_local_rank \
        env "LOCAL_WORLD_SIZE=$NPROC_PER_NODE" ${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} "$@"
}

supervise_node deepspeed "$@"
