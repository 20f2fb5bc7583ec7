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
	"net/url"
	"os"
	"slices"
	"strings"
	"syscall"
)

// serviceAccountDir is where Kubernetes mounts the credentials of a pod's service account.
const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount/"

// maxResponseSize bounds what is read of one answer of the API server.
const maxResponseSize = 64 << 20

type jsonObject = map[string]any

// kubeClient makes the few requests to the Kubernetes API server that a cordon takes. Even the lean parts of
// client-go would add 5 MiB to each of our processes on every node, and take the GPU watcher over its memory limit.
type kubeClient struct {
	http *http.Client
	// server is the URL of the API server, without a slash at the end.
	server string
	// token is the bearer token. It is empty if a client certificate alone identifies us.
	token string
}

// kubeCredentials identify us to the API server, by a token, by a client certificate with its key, or by both.
type kubeCredentials struct {
	token          string
	certificatePEM []byte
	keyPEM         []byte
}

// inKubernetes reports whether there is a cluster to talk to. It ignores ~/.kube/config, because a user who merely
// has that file does not mean that the job runs on that cluster.
func inKubernetes() bool {
	return os.Getenv("KUBERNETES_SERVICE_HOST") != "" || os.Getenv("KUBECONFIG") != ""
}

// connectToKubernetes returns a client for the current cluster of $KUBECONFIG, or else for the pod's own cluster.
func connectToKubernetes(ctx context.Context) (*kubeClient, error) {
	if os.Getenv("KUBECONFIG") != "" {
		return clientFromKubeconfig(ctx)
	}
	return clientFromServiceAccount()
}

func clientFromServiceAccount() (*kubeClient, error) {
	token, err := os.ReadFile(serviceAccountDir + "token")
	if err != nil {
		return nil, err
	}
	authority, err := os.ReadFile(serviceAccountDir + "ca.crt")
	if err != nil {
		return nil, err
	}
	port := cmp.Or(os.Getenv("KUBERNETES_SERVICE_PORT"), "443")
	server := "https://" + net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), port)
	cluster := kubeCluster{Server: server, CertificateAuthority: authority}
	return newKubeClient(cluster, kubeCredentials{token: strings.TrimSpace(string(token))})
}

func newKubeClient(cluster kubeCluster, credentials kubeCredentials) (*kubeClient, error) {
	tlsConfig := &tls.Config{ServerName: cluster.TLSServerName, InsecureSkipVerify: cluster.InsecureSkipTLSVerify}
	if len(cluster.CertificateAuthority) > 0 {
		tlsConfig.RootCAs = x509.NewCertPool()
		tlsConfig.RootCAs.AppendCertsFromPEM(cluster.CertificateAuthority)
	}
	if len(credentials.certificatePEM) > 0 {
		certificate, err := tls.X509KeyPair(credentials.certificatePEM, credentials.keyPEM)
		if err != nil {
			return nil, fmt.Errorf("cannot use the client certificate: %w", err)
		}
		tlsConfig.Certificates = []tls.Certificate{certificate}
	}
	transport := &http.Transport{TLSClientConfig: tlsConfig}
	if cluster.ProxyURL != "" {
		proxy, err := url.Parse(cluster.ProxyURL)
		if err != nil {
			return nil, errors.New("the proxy-url in $KUBECONFIG is not a URL") // The parser's error quotes passwords.
		}
		transport.Proxy = http.ProxyURL(proxy)
	}
	return &kubeClient{
		http:   &http.Client{Transport: transport},
		server: strings.TrimSuffix(cluster.Server, "/"),
		token:  credentials.token,
	}, nil
}

// request is requestOnce with retries of transient failures. The request must be safe to repeat.
func (k *kubeClient) request(ctx context.Context, method, path string, body, result any) error {
	return retry(ctx, isTransientKubeError, func() error { return k.requestOnce(ctx, method, path, body, result) })
}

// requestOnce sends body as JSON, unless body is nil, and decodes the answer into result.
func (k *kubeClient) requestOnce(ctx context.Context, method, path string, body, result any) error {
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
	if method == http.MethodPatch {
		// A strategic merge patch could wipe lists, such as the node's taints.
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}

	response, err := k.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	decoder := json.NewDecoder(io.LimitReader(response.Body, maxResponseSize))
	if response.StatusCode >= http.StatusMultipleChoices {
		var status struct{ Message string }
		_ = decoder.Decode(&status) // A proxy in front of the server may answer with something other than JSON.
		return &apiError{statusCode: response.StatusCode, message: cmp.Or(status.Message, response.Status)}
	}
	return decoder.Decode(result)
}

// apiError is an answer of the API server that reports a failure.
type apiError struct {
	statusCode int
	message    string
}

func (e *apiError) Error() string { return "the API server says: " + e.message }

// transientStatusCodes are the answers of a server, or of a load balancer, that is overloaded or restarting.
var transientStatusCodes = []int{
	http.StatusTooManyRequests,
	http.StatusInternalServerError,
	http.StatusBadGateway,
	http.StatusServiceUnavailable,
	http.StatusGatewayTimeout,
}

// isTransientKubeError reports whether a request may succeed if it is sent again. A refusal, a bad certificate and an
// unknown host name are permanent. A connection that could not be made, or that broke, is transient.
func isTransientKubeError(err error) bool {
	if refusal, ok := errors.AsType[*apiError](err); ok {
		return slices.Contains(transientStatusCodes, refusal.statusCode)
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return lookup.IsTemporary || lookup.IsTimeout
	}
	connectionErrors := []error{
		io.EOF, io.ErrUnexpectedEOF, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE,
		syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH,
	}
	return slices.ContainsFunc(connectionErrors, func(target error) bool { return errors.Is(err, target) })
}
