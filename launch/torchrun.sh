#!/bin/bash
# Runs `megatrain train` under torchrun, restarts it after a crash, and lets it save on SIGTERM, SIGUSR1 or Ctrl-C.
#
#   launch/torchrun.sh [CONFIG] [section.key=value ...]
#
# On several nodes, run it on each with NNODES, NODE_RANK and MASTER_ADDR set. docs/clusters.md lists the variables.
set -euo pipefail
# shellcheck source=launch/supervise.sh
source "$(dirname "$0")/supervise.sh"

start_ranks() {
    # The timeout matters when something signals every process of the job, and so torchrun too.
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$SAVE_SECONDS exec torchrun \
        --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$NPROC_PER_NODE" \
        --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-$(free_port)}" --no-python "$@"
}

supervise_node torchrun "$@"
