#!/bin/bash
# Runs `megatrain train` with one task for each GPU. It restarts after a crash, and shortly before the time limit it
# saves and requeues itself. Submit it from a folder that every node sees; options of sbatch replace those below.
#
#   sbatch --nodes=4 launch/slurm.sbatch [CONFIG] [section.key=value ...]
#
# For a container, set PYXIS_IMAGE or APPTAINER_IMAGE. docs/clusters.md lists the variables.
#SBATCH --job-name=megatrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=megatrain-%j.log
set -euo pipefail

# SLURM runs a copy of this file, but remembers where the original is.
LAUNCH_DIR=${LAUNCH_DIR:-$(dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/\.sbatch .*//; s/^ *Command=//p')")}
if [[ ! -e $LAUNCH_DIR/supervise.sh ]]; then
    echo "megatrain launch: $LAUNCH_DIR has no supervise.sh; set LAUNCH_DIR to megatrain's launch folder" >&2
    exit 2
fi
# shellcheck source=launch/supervise.sh
source "$LAUNCH_DIR/supervise.sh"

# The master is the node of rank 0. It is looked up here because containers have no scontrol.
nodes=$SLURM_JOB_NODELIST
if [[ ${SLURM_HOSTFILE:-} ]]; then # srun places the ranks in the file's order, while the job's list is sorted
    if ! [[ -r $SLURM_HOSTFILE ]] || ! read -r nodes _ < <(sed -E 's/#.*|\*[0-9]+//g; /^\s*$/d' "$SLURM_HOSTFILE"); then
        say "SLURM_HOSTFILE=$SLURM_HOSTFILE cannot be read here, or names no node"
        exit "$USER_ERROR"
    fi
fi
first_node=$(scontrol show hostnames "$nodes" | sed -n 1p)
# A node's name need not resolve, but its NodeAddr does.
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR
unset RANK LOCAL_RANK WORLD_SIZE # the submitting shell's, if any

container=()
if [[ ${PYXIS_IMAGE:-} && ${APPTAINER_IMAGE:-} ]]; then
    say "set PYXIS_IMAGE or APPTAINER_IMAGE, not both"
    exit "$USER_ERROR"
elif [[ ${PYXIS_IMAGE:-} ]]; then
    container=("--container-image=$PYXIS_IMAGE" "--container-mounts=$PWD:$PWD${MOUNTS:+,$MOUNTS}" "--container-workdir=$PWD")
elif [[ ${APPTAINER_IMAGE:-} ]]; then
    container=(apptainer exec --nv --bind "$PWD:$PWD${MOUNTS:+,$MOUNTS}" --pwd "$PWD" "$APPTAINER_IMAGE")
fi

start_ranks() {
    # srun does not inherit --cpus-per-task in every release of SLURM.
    exec srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        ${container[@]+"${container[@]}"} "$@"
}

signal_ranks() { # srun passes SIGUSR1 on to its tasks, and answers SIGTERM by killing them
    kill -s "${1/KILL/TERM}" "$launcher" 2>/dev/null || true
}

supervise "$PWD/.megatrain-job-$SLURM_JOB_ID" "$@"

if [[ $stop_signal == TERM ]]; then # cancelled or preempted: whether the job runs again is SLURM's decision
    exit "$status"
elif [[ $status == "$STOPPED" || ($status == 1 && $stop_signal) ]]; then
    say "requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
else
    rm -rf "$job"
fi
exit "$status"
