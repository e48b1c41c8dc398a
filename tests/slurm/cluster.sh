#!/bin/bash
# Runs a command beside a one-node Slurm cluster. Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
# All of it lives in private namespaces: it cannot reach this machine's network or Slurm, and ends with the command.
set -euo pipefail
export PATH=$PATH:/usr/sbin
if [ "$1" != --isolated ]; then
    exec unshare --net --uts --ipc --pid --kill-child --mount-proc bash "$0" --isolated "$@"
fi
shift

hostname node
ip link set lo up
# Slurm resolves no name on a host that has only the loopback device.
ip link add name cable0 type veth peer name cable1
ip address add 10.77.0.1/24 dev cable0
ip link set cable0 up
ip link set cable1 up
mount -t sysfs sysfs /sys # where MPI looks for network devices
# Process ids repeat in here, and MPI names its files by them.
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/munge /run/shardwise-tests/spool
export SLURM_CONF=/run/shardwise-tests/slurm.conf TMPDIR=/dev/shm
printf '127.0.0.1 localhost\n10.77.0.1 node\n' >/run/hosts
mount --bind /run/hosts /etc/hosts

cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=/run/shardwise-tests/state
SlurmdSpoolDir=/run/shardwise-tests/spool
SlurmctldLogFile=/run/shardwise-tests/slurmctld.log
SlurmdLogFile=/run/shardwise-tests/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
LaunchParameters=use_interactive_step
# Patient, for a busy machine.
MessageTimeout=60
KillWait=120
# The node claims more cores than it has, so that jobs need not queue.
SlurmdParameters=config_overrides
NodeName=node CPUs=16
PartitionName=all Nodes=node Default=YES State=UP
END

# No plugin here uses cgroups, but slurmd wants to know their version.
echo CgroupPlugin=cgroup/v1 >/run/shardwise-tests/cgroup.conf

mungekey --create --keyfile /run/munge/key
munged --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld
slurmd
until [ "$(sinfo --noheader --format %t 2>/dev/null)" = idle ]; do
    if [ $SECONDS -gt 120 ]; then
        tail /run/shardwise-tests/*.log >&2
        exit 1
    fi
    sleep 0.2
done
"$@"
