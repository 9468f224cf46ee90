#!/bin/bash
# two_nodes.sh MASTER_ADDR_ON_NODE_0 COMMAND... runs COMMAND as ranks 0 and 1 on two nodes whose names do not resolve.
# Run it as root of new user, network and UTS namespaces. The nodes are network namespaces, joined by a virtual cable.
set -euo pipefail
export WORLD_SIZE=2 MASTER_PORT=29500
hostname nameless.invalid
if [[ $1 == second ]]; then
    until ip link show fabric1 &>/dev/null; do sleep 0.05; done
    node=1 master=10.0.0.1
else
    unshare --net bash "$0" second "${@:2}" &
    until [[ $(readlink /proc/$!/ns/net) != $(readlink /proc/$$/ns/net) ]]; do sleep 0.05; done
    ip link add name fabric0 type veth peer name fabric1 netns $!
    node=0 master=$1
fi
ip link set lo up
ip link add name other type veth peer name other-end # an interface that leads nowhere
ip address add "10.1.$node.1/24" dev other
ip link set other up
ip address add "10.0.0.$((node + 1))/24" dev "fabric$node"
ip link set "fabric$node" up
RANK=$node MASTER_ADDR=$master "${@:2}"
((node == 1)) || wait $!
