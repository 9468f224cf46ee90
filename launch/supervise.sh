# shellcheck shell=bash
# Sourced by the launch scripts: starts the ranks, passes a stop on to them, and starts them again after a crash.
#
# torchrun and deepspeed kill their ranks 30 s after a signal, and hide the ranks' exit codes. So signals go straight
# to the ranks, and each rank leaves its exit code in the job's folder: see rank.sh.
#
# The caller defines `start_ranks COMMAND...`, and may replace `signal_ranks`.

readonly USER_ERROR=2 STOPPED=75 INTERRUPTED=130
MAX_STARTS=${MAX_STARTS:-4}
RESTART_DELAY=${RESTART_DELAY:-5}
SAVE_SECONDS=${SAVE_SECONDS:-270}
stop_signal="" stop_time=0 launcher=""

say() { echo "megatrain launch: $*" >&2; }

# check_number NAME LEAST
check_number() {
    if ! [[ ${!1} =~ ^(0|[1-9][0-9]{0,8})$ ]] || ((${!1} < $2)); then
        say "$1 must be a whole number, $2 or more, not '${!1}'"
        exit "$USER_ERROR"
    fi
}

signal_ranks() {
    local file found=""
    for file in "$job"/pid-*; do
        [[ -s $file ]] && kill -s "$1" "$(<"$file")" 2>/dev/null && found=yes
    done
    # With no rank yet, the launcher may be waiting for other nodes.
    [[ $found || -e $job/first ]] || kill -s KILL -- "-$launcher" 2>/dev/null || true
}

on_signal() {
    if [[ ! $stop_signal ]]; then
        stop_signal=$1 stop_time=$SECONDS
        touch "$job/stop"
        say "SIG$1: the ranks have $SAVE_SECONDS s to save" || true # the terminal may be gone
        [[ ! $launcher ]] || signal_ranks USR1
    elif [[ $1 == INT ]]; then
        SAVE_SECONDS=0
    elif [[ $1 == TERM ]]; then
        stop_signal=TERM
    fi
}

# Counts a start before it is made, so that one which takes this script down with it counts too.
may_start() {
    local step="" step_before="" starts=0
    [[ ! -e $job/progress ]] || step=$(<"$job/progress")
    [[ ! -e $job/starts ]] || read -r starts step_before <"$job/starts"
    [[ $step == "$step_before" ]] || starts=0
    echo "$((starts + 1)) $step" >"$job/starts"
    ((starts < MAX_STARTS))
}

# Sets `status`: 0, USER_ERROR, STOPPED, INTERRUPTED, or 1 for a crash.
run_once() {
    rm -f "$job"/pid-* "$job/first" "$job/refused"
    set -m # a process group of its own keeps Ctrl-C from the launcher
    start_ranks bash "$job/rank.sh" </dev/null &
    launcher=$!
    set +m
    [[ $stop_signal ]] || wait "$launcher" || true # a signal ends this wait
    while kill -0 "$launcher" 2>/dev/null; do
        ((SECONDS - stop_time < SAVE_SECONDS)) || signal_ranks KILL
        sleep 0.2 || true
    done
    local first="" failed=""
    wait "$launcher" 2>/dev/null || failed=yes
    launcher=""
    # The first rank to end tells the cause. After a crash the launcher signals the rest, which may then report a stop.
    [[ ! -e $job/first ]] || first=$(<"$job/first")
    if [[ -e $job/refused ]]; then
        status=$USER_ERROR
    elif [[ $first == "$STOPPED" || $first == "$INTERRUPTED" || ($first == 0 && ! $failed) ]]; then
        status=$first
    else
        status=1
    fi
}

# supervise JOB_FOLDER [ARGUMENT...] runs `megatrain train ARGUMENT...` to its end, and sets `status`.
supervise() {
    job=$1
    shift
    check_number MAX_STARTS 1
    check_number RESTART_DELAY 0
    check_number SAVE_SECONDS 0
    ulimit -Sn hard 2>/dev/null || true # torchrun keeps two sockets for every rank of the job
    mkdir -p "$job"
    rm -f "$job/stop"
    cp "$(dirname "${BASH_SOURCE[0]}")/rank.sh" "$job"
    printf '%s\0' train "$@" >"$job/arguments" # launchers would read some as their own, and rewrite others
    local name
    for name in INT TERM HUP USR1; do
        # shellcheck disable=SC2064
        trap "on_signal $name" "$name"
    done
    status=1
    until [[ $stop_signal ]]; do
        if ! may_start; then
            say "giving up: $MAX_STARTS starts in a row saved no new checkpoint"
            return
        fi
        run_once
        [[ $status == 1 && ! $stop_signal ]] || break
        say "the job failed"
        sleep "$RESTART_DELAY" || true
    done
    [[ $status != 1 ]] || say "stopped before the ranks could save"
    [[ $status != "$STOPPED" || $stop_signal != INT ]] || status=$INTERRUPTED
}

# Prints a port that is free now. Nothing holds it until the launcher listens, seconds later, so it lies below the
# ports that Linux hands out unasked (from 32768), and below those that ranks derive from a job's number (from 20000).
free_port() {
    python3 -I -c '
import contextlib, random, socket
for port in random.sample(range(10000, 20000), 10000):
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("", port))
        print(port)
        break'
}

# For torchrun.sh and deepspeed.sh: settles NNODES, NODE_RANK, NPROC_PER_NODE, MASTER_ADDR and MASTER_PORT, and runs.
# On one node MASTER_PORT may stay unset, and then each start takes a `free_port`.
supervise_node() {
    if ! command -v megatrain >/dev/null || ! command -v "$1" >/dev/null; then
        say "megatrain and $1 must be on the PATH; activate the environment that has them"
        exit "$USER_ERROR"
    fi
    shift
    NNODES=${NNODES:-1}
    check_number NNODES 1
    if ((NNODES == 1)); then
        NODE_RANK=${NODE_RANK:-0} MASTER_ADDR=${MASTER_ADDR:-127.0.0.1}
    elif [[ ! ${MASTER_ADDR:-} || ! ${NODE_RANK:-} ]]; then
        say "NNODES=$NNODES needs NODE_RANK (0 to $((NNODES - 1))) and MASTER_ADDR (the address of node 0)"
        exit "$USER_ERROR"
    else
        MASTER_PORT=${MASTER_PORT:-29500}
    fi
    NPROC_PER_NODE=${NPROC_PER_NODE:-$(python3 -c 'import torch; print(torch.cuda.device_count() or 1)')}
    check_number NPROC_PER_NODE 1
    [[ ! ${MASTER_PORT:-} ]] || check_number MASTER_PORT 1
    check_number NODE_RANK 0
    if ((NODE_RANK >= NNODES)); then
        say "NODE_RANK=$NODE_RANK must be below NNODES=$NNODES"
        exit "$USER_ERROR"
    fi
    job=$(mktemp -d)
    trap 'rm -rf "$job"' EXIT
    supervise "$job" "$@"
    exit "$status"
}
