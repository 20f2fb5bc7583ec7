package cordon

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
)

const serviceAccount = "/var/run/secrets/kubernetes.io/serviceaccount/"

// kubernetes is a client for the few calls that a cordon takes. Even the lean parts of client-go would
// add 5 MiB to each of our processes on every node, and take the GPU watcher over its budget.
type kubernetes struct {
	client        *http.Client
	server, token string
}

// access is the part of a kubeconfig that says how to reach its current cluster.
type access struct {
	Server      string `json:"server"`
	Authority   []byte `json:"certificate-authority-data"`
	Token       string `json:"token"`
	Certificate []byte `json:"client-certificate-data"`
	Key         []byte `json:"client-key-data"`
}

// inKubernetes ignores ~/.kube/config: a user who merely has one does not mean that cluster.
func inKubernetes() bool {
	return os.Getenv("KUBERNETES_SERVICE_HOST") != "" || os.Getenv("KUBECONFIG") != ""
}

func podAccess() (access, error) {
	authority, noAuthority := os.ReadFile(serviceAccount + "ca.crt")
	token, noToken := os.ReadFile(serviceAccount + "token")
	server := net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), cmp.Or(os.Getenv("KUBERNETES_SERVICE_PORT"), "443"))
	return access{Server: "https://" + server, Authority: authority, Token: strings.TrimSpace(string(token))}, cmp.Or(noToken, noAuthority)
}

// configuredAccess leaves the reading of $KUBECONFIG to kubectl.
func configuredAccess(ctx context.Context) (access, error) {
	output, err := run(ctx, "kubectl", "config", "view", "--minify", "--flatten", "--output=json")
	if err != nil {
		return access{}, err
	}
	var config struct {
		Clusters []struct{ Cluster access }
		Users    []struct{ User access }
	}
	if json.Unmarshal([]byte(output), &config) != nil || len(config.Clusters) != 1 || len(config.Users) != 1 {
		return access{}, errors.New("$KUBECONFIG names no cluster with a user")
	}
	a := config.Users[0].User
	a.Server, a.Authority = config.Clusters[0].Cluster.Server, config.Clusters[0].Cluster.Authority
	return a, nil
}

func connect(ctx context.Context) (*kubernetes, error) {
	a, err := podAccess()
	if os.Getenv("KUBECONFIG") != "" {
		a, err = configuredAccess(ctx)
	}
	if err != nil {
		return nil, err
	}
	config := &tls.Config{}
	if len(a.Authority) > 0 {
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM(a.Authority)
	}
	if len(a.Certificate) > 0 {
		pair, err := tls.X509KeyPair(a.Certificate, a.Key)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return &kubernetes{&http.Client{Transport: &http.Transport{TLSClientConfig: config}}, strings.TrimSuffix(a.Server, "/"), a.Token}, nil
}

func (k *kubernetes) call(ctx context.Context, method, path string, body, result any) error {
	var payload []byte
	if body != nil {
		payload, _ = json.Marshal(body)
	}
	request, err := http.NewRequestWithContext(ctx, method, k.server+"/"+path, bytes.NewReader(payload))
	if err != nil {
		return err
	}
	if k.token != "" {
		request.Header.Set("Authorization", "Bearer "+k.token)
	}
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch { // a strategic merge could wipe lists, such as the taints
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := k.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer := json.NewDecoder(io.LimitReader(response.Body, 64<<20))
	if response.StatusCode >= http.StatusMultipleChoices {
		var status struct{ Message string }
		_ = answer.Decode(&status)
		return fmt.Errorf("the API server says: %s", cmp.Or(status.Message, response.Status))
	}
	return answer.Decode(result)
}
