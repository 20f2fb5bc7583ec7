#!/usr/bin/env bash
# Runs a command beside a real Kubernetes API server that exists for this command alone, in namespaces of
# its own. Needs root, and etcd, kube-apiserver and kubectl on the PATH.
#
# kubectl is the cluster's administrator. "/run/as-pod ACCOUNT COMMAND..." runs a command as "nobody", with
# what a pod of that service account would find.
set -euo pipefail

# The script runs itself again, as PID 1 of new namespaces.
if [ $$ != 1 ]; then
  exec unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

export PATH=$PATH:/usr/sbin:/sbin KUBECONFIG=/run/admin.conf KUBECACHEDIR=/run/cache
mount -t tmpfs -o mode=755 cluster /run
ip link set lo up
openssl genrsa -out /run/accounts.key 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >/run/tokens

etcd --data-dir /run/etcd &>/run/etcd.log &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
  --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --cert-dir /run/certs \
  --authorization-mode RBAC --token-auth-file /run/tokens --service-account-issuer test \
  --service-account-key-file /run/accounts.key --service-account-signing-key-file /run/accounts.key \
  &>/run/apiserver.log &

cat >"$KUBECONFIG" <<CONF
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: /run/certs/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
CONF
cat >/run/as-pod <<'POD'
#!/bin/sh -e
secrets=/run/secrets/kubernetes.io/serviceaccount
mkdir -p $secrets
cp /run/certs/apiserver.crt $secrets/ca.crt
kubectl create token "$1" >$secrets/token
shift
exec setpriv --reuid nobody --regid nogroup --clear-groups \
  env -u KUBECONFIG KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 "$@"
POD
chmod 755 /run/as-pod

until kubectl get --raw /readyz &>/dev/null && kubectl get namespace default &>/dev/null; do
  if ((SECONDS > 180)); then
    tail /run/*.log >&2
    exit 1
  fi
  sleep 0.5
done
"$@"
