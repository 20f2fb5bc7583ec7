#!/usr/bin/env bash
# Runs a command on node1 of a real Slurm cluster that exists for this command alone. Needs root.
#
#   NODES   how many nodes there are; 1 by default
#   AS      the user who runs the command; nobody by default
#   SSH     if set, that user can also reach the other nodes with ssh
#   SHARED  the one folder below /tmp that all nodes see; by default, the current one
#
# The cluster lives in namespaces, so it reaches no network and ends with the command. Every node after
# the first has its own name, address, processes, /tmp and /dev/shm, and is connected to node1 by the link
# "to-nodeN". Root reaches such a node with "/run/on nodeN COMMAND...".
set -euo pipefail

# The script runs itself again, as PID 1 of new namespaces.
if [ $$ != 1 ]; then
  exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

# await COMMAND... repeats a command until it succeeds. It gives up two minutes after the script's start.
await() {
  until "$@"; do
    if ((SECONDS > 120)); then
      tail /run/slurm*.log >&2
      exit 1
    fi
    sleep 0.05
  done
}

# With "--node NAME", the script is the init process of one of the other nodes.
if [ "$1" = --node ]; then
  hostname "$2"
  if [[ $SHARED == /tmp/* ]]; then
    exec {shared}<"$SHARED"
    mount -t tmpfs private /tmp
    mkdir -p "$SHARED"
    mount --no-canonicalize --bind "/proc/self/fd/$shared" "$SHARED"
    exec {shared}<&-
  fi
  mount -t tmpfs private /dev/shm
  await ip link set eth0 up 2>/dev/null
  ip link set lo up
  ip address add "10.0.0.${2#node}/24" dev eth0
  [ -z "${SSH:-}" ] || /usr/sbin/sshd -f /run/sshd/config
  slurmd
  while sleep 3600; do :; done # As PID 1, the shell also collects the orphans.
fi

nodes=${NODES:-1}
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=/run/slurm.conf SHARED=${SHARED:-$PWD}
mount -t tmpfs -o mode=755 cluster /run
hostname node1
ip link set lo up
ip link add eth0 type bridge
ip link set eth0 up
ip address add 10.0.0.1/24 dev eth0
echo 127.0.0.1 localhost >/run/hosts
for n in $(seq "$nodes"); do echo "10.0.0.$n node$n"; done >>/run/hosts
mount --bind /run/hosts /etc/hosts

mkdir /run/munge /run/state /run/spool
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=/run/slurmctld.log
SlurmdLogFile=/run/slurmd-%n.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# A requeued job waits for its credentials to expire.
AuthInfo=cred_expire=8
NodeName=DEFAULT CPUs=8
NodeName=node1 Features=rare
PartitionName=all Nodes=ALL Default=YES
CONF
((nodes == 1)) || echo "NodeName=node[2-$nodes]" >>"$SLURM_CONF"
cat >/run/on <<'ON'
#!/bin/sh
init=$(cat "/run/$1.pid") && shift && exec nsenter --target "$init" --all --wdns="$PWD" "$@"
ON
chmod 755 /run/on

if [ -n "${SSH:-}" ]; then
  mkdir /run/sshd
  for key in host user; do ssh-keygen -q -t ed25519 -N '' -f /run/sshd/$key; done
  chown "${AS:-nobody}" /run/sshd/user
  printf '%s\n' >/run/sshd/config \
    'HostKey /run/sshd/host' 'AuthorizedKeysFile /run/sshd/user.pub' 'StrictModes no' 'PidFile none'
  printf '%s\n' >/run/sshd/client \
    'IdentityFile /run/sshd/user' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' 'LogLevel error'
  # The user "nobody" needs a home and a shell to log in.
  sed "/^nobody:/ s|:[^:]*:[^:]*$|:$HOME:/bin/sh|" /etc/passwd >/run/sshd/passwd
  mount --bind /run/sshd/client /etc/ssh/ssh_config
  mount --bind /run/sshd/passwd /etc/passwd
fi

mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log
slurmctld
slurmd
for n in $(seq 2 "$nodes"); do
  unshare --net --uts --mount --pid --fork --kill-child --mount-proc bash "$0" --node "node$n" \
    </dev/null &>"/run/slurm-node$n.log" &
  await pgrep --parent $! >"/run/node$n.pid"
  ip link add "to-node$n" master eth0 up type veth peer name eth0 netns "$(<"/run/node$n.pid")"
done

all_idle() { [ "$(sinfo --noheader --format '%D %T' 2>/dev/null)" = "$nodes idle" ]; }
await all_idle
setpriv --reuid "${AS:-nobody}" --regid "$(id -g "${AS:-nobody}")" --clear-groups "$@"
