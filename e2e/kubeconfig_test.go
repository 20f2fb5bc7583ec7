package e2e

import "testing"

// The plugin's token belongs to a service account, so the cordon also shows that the administrator's own credentials
// were not used in its place.
func TestKubeconfigWithAnExecPlugin(t *testing.T) {
	h := slowTest(t)
	h.write("plugin", `#!/bin/sh -e
		token=$(kubectl --kubeconfig /run/admin.conf create token "$ACCOUNT")
		echo "$KUBERNETES_EXEC_INFO" >>exec-info
		printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", '
		printf '"status": {"token": "%s"}}' "$token"`)
	h.write("cluster.conf", `{
		"current-context": "test",
		"contexts": [{"name": "test", "context": {"cluster": "test", "user": "me"}}],
		"clusters": [{"name": "test", "cluster": {
			"server": "https://127.0.0.1:6443", "certificate-authority": "/run/certs/apiserver.crt"}}]}`)
	h.write("fail-check.sh", `
		# Arguments: the node, and the user's section of a kubeconfig.
		echo "users: [{name: me, user: {$2}}]" >users/conf
		KUBECONFIG=$PWD/cluster.conf:$PWD/users/conf:$PWD/missing NODE_NAME=$1 XDG_STATE_HOME=$PWD/$1 \
			stepwatch --cordon drain --check false true || echo "exit $?"`)

	j := h.runWithKubernetes(`
		kubectl apply -f ` + example("kubernetes/rbac.yaml") + `
		kubectl create serviceaccount powerless
		for node in a b c d; do
			echo '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "'$node'"}}'
		done | kubectl create -f -
		until kubectl auth can-i create events --as system:serviceaccount:default:stepwatch; do sleep 0.1; done
		mkdir users
		install plugin users/get-token
		v1='apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never'

		bash fail-check.sh a "exec: {$v1, command: ./get-token, env: [{name: ACCOUNT, value: stepwatch}]}"
		# kubectl runs the same plugin, so that the two values of KUBERNETES_EXEC_INFO can be compared.
		KUBECONFIG=cluster.conf:users/conf kubectl get nodes >/dev/null
		bash fail-check.sh b "exec: {$v1, command: ./get-token, env: [{name: ACCOUNT, value: powerless}]}"
		bash fail-check.sh c "exec: {$v1, command: no-such-plugin, installHint: Ask your administrator.}"
		bash fail-check.sh d "auth-provider: {name: oidc}"
		kubectl get nodes -o jsonpath='{range .items[*]}{.metadata.name}={.spec.unschedulable} {end}'
		kubectl get events`).wantExit(0)

	matches(t, j.stdout.String(), `(exit 75\n){4}a=true b= c= d= `, `Warning +StepwatchCordon +node/a`)
	matches(t, j.stderr.String(),
		`cordoned a in Kubernetes\n`,
		`cannot drain b, .*serviceaccount:default:powerless" cannot patch`,
		`cannot drain c, .*no-such-plugin .*not installed; Ask your administrator\.`,
		`cannot drain d, .*the auth-provider "oidc", which stepwatch does not support`)
	// stepwatch has written the first line, and kubectl the second.
	matches(t, h.read("exec-info"), `^(\{.*"kind":"ExecCredential".*"spec":\{"interactive":false\}\}\n+){2}`)
}
