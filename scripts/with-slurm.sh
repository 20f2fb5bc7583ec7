#!/usr/bin/env bash
# Runs a command as "nobody" on a real one-node Slurm cluster that exists for this command alone.
# The cluster lives in namespaces of its own, so it has no network and ends with the command. Needs root.
set -euo pipefail

if [ $$ != 1 ]; then
  exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=/run/slurm.conf
mount -t tmpfs -o mode=755 cluster /run
hostname node1
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, glibc resolves no IPv4 address
printf '127.0.0.1 localhost\n127.0.0.2 node1\n' >/run/hosts
mount --bind /run/hosts /etc/hosts

mkdir /run/munge /run/state /run/spool
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
NodeName=node1 CPUs=8
PartitionName=all Nodes=node1 Default=YES
CONF
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log
slurmctld
slurmd

until [ "$(sinfo --noheader --format %T 2>/dev/null)" = idle ]; do
  if ((SECONDS > 120)); then
    tail /run/slurm*.log >&2
    exit 1
  fi
  sleep 0.1
done
setpriv --reuid nobody --regid nogroup --clear-groups "$@"
