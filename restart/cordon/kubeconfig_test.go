package cordon

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stepwatch/internal/secret"
)

// fakeKubectl prints a kubeconfig, which must already be JSON: the file of --kubeconfig, or the last of $KUBECONFIG
// but one if there are several.
const fakeKubectl = `#!/bin/sh
files=${KUBECONFIG%:*}
case $4 in
--kubeconfig=*) exec cat "${4#*=}" ;;
*) exec cat "${files##*:}" ;;
esac`

// testCluster is a TLS server on loopback that tells each client how the client has identified itself.
type testCluster struct {
	// dir holds the kubeconfig, and is first on the PATH.
	dir    string
	server *httptest.Server
	// certificatePEM and keyPEM are the server's own, and also serve as a client's.
	certificatePEM []byte
	keyPEM         []byte
}

func newTestCluster(t *testing.T) *testCluster {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		identity := request.Header.Get("Authorization")
		if request.TLS != nil && len(request.TLS.PeerCertificates) > 0 {
			identity += "certificate"
		}
		fmt.Fprintf(w, "%q", identity)
	}))
	server.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	server.StartTLS()
	t.Cleanup(server.Close)
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	must(t, err)

	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "kubectl"), fakeKubectl)
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("KUBECONFIG", filepath.Join(dir, "config"))
	return &testCluster{
		dir:            dir,
		server:         server,
		certificatePEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
		keyPEM:         pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
	}
}

func toJSON(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}

// identify connects as a kubeconfig's user, and returns the identity that the server has seen.
func (c *testCluster) identify(t *testing.T, user jsonObject) (identity string, err error) {
	cluster := jsonObject{
		"server":                     c.server.URL,
		"certificate-authority-data": c.certificatePEM,
		"extensions":                 []jsonObject{{"name": execExtension, "extension": jsonObject{"audience": "a"}}},
	}
	writeFile(t, filepath.Join(c.dir, "config"), toJSON(jsonObject{
		"clusters": []jsonObject{{"cluster": cluster}},
		"users":    []jsonObject{{"name": "me", "user": user}},
	}))
	client, err := connectToKubernetes(t.Context())
	if err != nil {
		return "", err
	}
	err = client.request(t.Context(), http.MethodGet, "", nil, &identity)
	return identity, err
}

// printing returns a user whose exec plugin prints an ExecCredential with the given status.
func printing(status jsonObject) jsonObject {
	output := toJSON(jsonObject{"apiVersion": execAPIv1, "kind": "ExecCredential", "status": status})
	return jsonObject{"exec": jsonObject{"apiVersion": execAPIv1, "command": "printf", "args": []string{"%s", output}}}
}

func TestKubeconfigCredentials(t *testing.T) {
	cluster := newTestCluster(t)
	writeFile(t, filepath.Join(cluster.dir, "token"), "from-file\n")
	userCertificate := jsonObject{"client-certificate-data": cluster.certificatePEM, "client-key-data": cluster.keyPEM}
	pluginCertificate := jsonObject{
		"clientCertificateData": string(cluster.certificatePEM), "clientKeyData": string(cluster.keyPEM),
	}
	tests := []struct {
		user jsonObject
		want string
	}{
		{jsonObject{"token": "static", "exec": jsonObject{"command": "not-run"}}, "Bearer static"},
		{jsonObject{"tokenFile": "token"}, "Bearer from-file"},
		{userCertificate, "certificate"},
		{printing(jsonObject{"token": "from-the-plugin"}), "Bearer from-the-plugin"},
		{printing(pluginCertificate), "certificate"},
	}
	for _, test := range tests {
		if got, err := cluster.identify(t, test.user); got != test.want {
			t.Errorf("the server sees %q (%v), want %q", got, err, test.want)
		}
	}
	if secret.Redact("from-the-plugin") != secret.Marker {
		t.Error("the plugin's token is not redacted")
	}
}

func TestExecPluginGetsItsArgumentsAndEnvironment(t *testing.T) {
	cluster := newTestCluster(t)
	writeFile(t, filepath.Join(cluster.dir, "bin/plugin"), `#!/bin/sh
		printf %s "$KUBERNETES_EXEC_INFO" >"$0.info"
		echo '{"apiVersion": "client.authentication.k8s.io/v1beta1", "status": {"token": "'"$1 $PROFILE"'"}}'`)
	// The relative command belongs to the file that defines the user, which is neither the first file nor the last.
	other := filepath.Join(t.TempDir(), "other")
	writeFile(t, other, `{"users": [{"name": "someone else"}]}`)
	t.Setenv("KUBECONFIG", other+":"+filepath.Join(cluster.dir, "config")+":"+other)
	t.Setenv("PROFILE", "ours")

	identity, err := cluster.identify(t, jsonObject{"exec": jsonObject{
		"apiVersion":         execAPIv1beta1,
		"command":            "./bin/plugin",
		"args":               []string{"$two words"},
		"env":                []jsonObject{{"name": "PROFILE", "value": "theirs"}},
		"provideClusterInfo": true,
	}})
	if identity != "Bearer $two words theirs" {
		t.Fatalf("the server sees %q (%v)", identity, err)
	}
	info, _ := os.ReadFile(filepath.Join(cluster.dir, "bin/plugin.info"))
	want := fmt.Sprintf(`{"apiVersion":%q,"kind":"ExecCredential","spec":{"cluster":`+
		`{"server":%q,"certificate-authority-data":%s,"config":{"audience":"a"}},"interactive":false}}`,
		execAPIv1beta1, cluster.server.URL, toJSON(cluster.certificatePEM))
	if string(info) != want {
		t.Errorf("KUBERNETES_EXEC_INFO is\n%s\nwant\n%s", info, want)
	}
}

func TestUnusableUsersAreRefusedInPlainWords(t *testing.T) {
	plugin := func(fields string) string { return `{"exec": {"apiVersion": "` + execAPIv1 + `", ` + fields + `}}` }
	for user, want := range map[string]string{
		`{"auth-provider": {"name": "gcp"}}`: `user "me" in $KUBECONFIG uses the auth-provider "gcp", which stepwatch`,
		`{"username": "me"}`:                 "uses a username and password, which stepwatch does not support",
		`{"token": "t", "as": "admin"}`:      "uses impersonation",
		`{"tokenFile": "/no/such/file"}`:     "cannot read the tokenFile",
		`{"exec": {"apiVersion": "v0"}}`:     `its apiVersion "v0" is not supported`,

		plugin(`"command": "no-such", "installHint": "Run:\n  get it"`): "it is not installed; Run: get it",
		plugin(`"command": "/no/such"`):                                 "/no/such of $KUBECONFIG: it is not installed",
		plugin(`"command": "true", "interactiveMode": "Always"`):        "it needs a terminal",
		plugin(`"command": "sh", "args": ["-c", "echo no >&2; false"]`): "exit status 1: no",
	} {
		var parsed kubeUser
		must(t, json.Unmarshal([]byte(user), &parsed))
		_, err := userCredentials(t.Context(), "me", parsed, kubeCluster{})
		wantError(t, err, want)
	}
}

func TestBadOutputOfAPluginIsNotQuoted(t *testing.T) {
	for output, want := range map[string]string{
		`hunter2`: "not printed an ExecCredential",
		`{"apiVersion": "v0", "status": {"token": "hunter2"}}`:         `it answers with apiVersion "v0"`,
		`{"apiVersion": "v1", "status": {"clientKeyData": "hunter2"}}`: "only one of",
		`{"apiVersion": "v1", "token": "hunter2"}`:                     "neither a token nor",
	} {
		_, err := parseExecCredential([]byte(output), "v1")
		wantError(t, err, want)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error quotes the output: %v", err)
		}
	}
}

func TestExecPluginHasADeadline(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	plugin := execPlugin{APIVersion: execAPIv1, Command: "sleep", Args: []string{"600"}}
	_, err := plugin.credentials(ctx, kubeCluster{})
	wantError(t, err, "it has not finished in time")
}
