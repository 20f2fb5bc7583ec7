package cordon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"stepwatch/internal/proc"
	"stepwatch/internal/secret"
)

// These are the versions of the ExecCredential API that kubectl supports. Their fields are the same.
const (
	execAPIv1      = "client.authentication.k8s.io/v1"
	execAPIv1beta1 = "client.authentication.k8s.io/v1beta1"
)

// execExtension names the extension of a kubeconfig's cluster that holds settings for the exec plugin.
const execExtension = "client.authentication.k8s.io/exec"

// execPlugin is the "exec" section of a kubeconfig's user. It names a program that prints short-lived credentials,
// such as "aws eks get-token" or gke-gcloud-auth-plugin. Kubernetes' manual calls these client-go credential plugins.
type execPlugin struct {
	APIVersion string   `json:"apiVersion"`
	Command    string   `json:"command"`
	Args       []string `json:"args"`
	// Env holds variables that are added to our own environment.
	Env []struct{ Name, Value string } `json:"env"`
	// InstallHint tells the user how to get the program.
	InstallHint string `json:"installHint"`
	// ProvideClusterInfo asks for a description of the cluster in KUBERNETES_EXEC_INFO.
	ProvideClusterInfo bool `json:"provideClusterInfo"`
	// InteractiveMode says whether the program needs a terminal: Never, IfAvailable or Always.
	InteractiveMode string `json:"interactiveMode"`
}

// credentials runs the plugin, and returns the credentials that the plugin prints. The plugin gets no standard input,
// and is killed when ctx ends. The credentials are used for a few seconds only, so their expiry is ignored.
func (p execPlugin) credentials(ctx context.Context, cluster kubeCluster) (kubeCredentials, error) {
	output, err := p.run(ctx, cluster)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("it has not finished in time; it may be waiting for you to log in")
	}
	var credentials kubeCredentials
	if err == nil {
		credentials, err = parseExecCredential(output, p.APIVersion)
	}
	if err != nil {
		return kubeCredentials{}, fmt.Errorf("cannot use the exec plugin %s of $KUBECONFIG: %w", p.Command, err)
	}
	return credentials, nil
}

func (p execPlugin) run(ctx context.Context, cluster kubeCluster) (output []byte, err error) {
	switch {
	case p.APIVersion != execAPIv1 && p.APIVersion != execAPIv1beta1:
		return nil, fmt.Errorf("its apiVersion %q is not supported; use %s", p.APIVersion, execAPIv1)
	case p.InteractiveMode == "Always":
		return nil, errors.New("it needs a terminal (interactiveMode: Always), and stepwatch runs unattended")
	}

	// As in kubectl, the program is looked up on our own PATH, even if Env sets another.
	path, err := proc.Helper{Shell: `command -v -- "$1"`, Args: []string{p.Command}}.Run(ctx)
	if proc.HelperExitCode(err) > 0 {
		return nil, p.notInstalledError()
	}
	if err != nil {
		return nil, err
	}

	var env []string
	for _, variable := range p.Env {
		env = append(env, variable.Name+"="+variable.Value)
	}
	secret.ForThisProcess().LearnEnvironment(env) // The plugin's error message may quote a key that Env holds.
	env = append(env, "KUBERNETES_EXEC_INFO="+p.execInfo(cluster))
	argv := append([]string{strings.TrimSuffix(string(path), "\n")}, p.Args...)
	return proc.Helper{Shell: `exec "$@"`, Args: argv, Env: env}.Run(ctx)
}

func (p execPlugin) notInstalledError() error {
	hint := strings.Join(strings.Fields(p.InstallHint), " ")
	if hint == "" {
		return errors.New("it is not installed")
	}
	return errors.New("it is not installed; " + hint)
}

// execInfo returns the value of KUBERNETES_EXEC_INFO, which is an ExecCredential with only its spec.
func (p execPlugin) execInfo(cluster kubeCluster) string {
	spec := jsonObject{"interactive": false}
	if p.ProvideClusterInfo {
		spec["cluster"] = newExecClusterInfo(cluster)
	}
	info, _ := json.Marshal(jsonObject{"apiVersion": p.APIVersion, "kind": "ExecCredential", "spec": spec})
	return string(info)
}

// execClusterInfo is the description of a cluster that a plugin can ask for.
type execClusterInfo struct {
	Server                string          `json:"server"`
	CertificateAuthority  []byte          `json:"certificate-authority-data,omitempty"`
	TLSServerName         string          `json:"tls-server-name,omitempty"`
	InsecureSkipTLSVerify bool            `json:"insecure-skip-tls-verify,omitempty"`
	ProxyURL              string          `json:"proxy-url,omitempty"`
	Config                json.RawMessage `json:"config,omitempty"`
}

func newExecClusterInfo(cluster kubeCluster) execClusterInfo {
	info := execClusterInfo{
		Server:                cluster.Server,
		CertificateAuthority:  cluster.CertificateAuthority,
		TLSServerName:         cluster.TLSServerName,
		InsecureSkipTLSVerify: cluster.InsecureSkipTLSVerify,
		ProxyURL:              cluster.ProxyURL,
	}
	for _, extension := range cluster.Extensions {
		if extension.Name == execExtension {
			info.Config = extension.Extension
		}
	}
	return info
}

// parseExecCredential reads the output of a plugin. No error quotes the output, because the output may hold a secret.
func parseExecCredential(output []byte, apiVersion string) (kubeCredentials, error) {
	var answer struct {
		APIVersion string `json:"apiVersion"`
		Status     struct {
			Token string `json:"token"`
			// Unlike a kubeconfig, a plugin gives the certificate and the key as plain PEM, without base64.
			CertificatePEM string `json:"clientCertificateData"`
			KeyPEM         string `json:"clientKeyData"`
		} `json:"status"`
	}
	if json.Unmarshal(output, &answer) != nil {
		return kubeCredentials{}, errors.New("it has not printed an ExecCredential as JSON")
	}
	status := answer.Status
	switch {
	case answer.APIVersion != apiVersion:
		const message = "it answers with apiVersion %q, but $KUBECONFIG asks for %q"
		return kubeCredentials{}, fmt.Errorf(message, answer.APIVersion, apiVersion)
	case (status.CertificatePEM == "") != (status.KeyPEM == ""):
		return kubeCredentials{}, errors.New("it has printed only one of a client certificate and its key")
	case status.Token == "" && status.CertificatePEM == "":
		return kubeCredentials{}, errors.New("it has printed neither a token nor a client certificate")
	}
	return kubeCredentials{
		token:          status.Token,
		certificatePEM: []byte(status.CertificatePEM),
		keyPEM:         []byte(status.KeyPEM),
	}, nil
}
