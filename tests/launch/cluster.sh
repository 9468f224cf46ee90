#!/bin/bash
# A SLURM cluster of two nodes in one folder, until this script is killed. Run it as root, in a new network namespace.
set -euo pipefail
cd "$1"
host=$(hostname -s)
ip link set lo up
ip address add 127.0.0.2/8 dev lo # without a second address, getaddrinfo finds no 127.0.0.1
mkdir state n1 n2
head -c 128 /dev/urandom >key
chmod 600 key
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
SlurmdUser=root
AuthInfo=socket=$PWD/munge.socket
CommunicationParameters=NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
SlurmdSpoolDir=$PWD/%n
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=16821 CPUs=2
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.2 Port=16822 CPUs=2
PartitionName=all Nodes=ALL Default=YES
CONF
export SLURM_CONF=$PWD/slurm.conf
munged --foreground --force --key-file=key --socket="$PWD/munge.socket" --pid-file=munged.pid --seed-file=seed &
until [[ -S munge.socket ]]; do sleep 0.1; done
slurmctld -D -c &
slurmd -D -N n1 &
slurmd -D -N n2 &
until [[ $(sinfo --noheader --format='%D %t') == "2 idle" ]]; do sleep 0.5; done
touch ready
wait
