package cordon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"stepwatch/internal/secret"
)

// kubeconfig is the part of a kubeconfig that says how to reach a cluster.
type kubeconfig struct {
	Clusters []struct{ Cluster kubeCluster }
	Users    []struct {
		Name string
		User kubeUser
	}
}

// kubeCluster is the "cluster" section of a kubeconfig.
type kubeCluster struct {
	Server                string `json:"server"`
	CertificateAuthority  []byte `json:"certificate-authority-data"`
	TLSServerName         string `json:"tls-server-name"`
	InsecureSkipTLSVerify bool   `json:"insecure-skip-tls-verify"`
	ProxyURL              string `json:"proxy-url"`
	Extensions            []struct {
		Name      string          `json:"name"`
		Extension json.RawMessage `json:"extension"`
	} `json:"extensions"`
}

// kubeUser is the "user" section of a kubeconfig.
type kubeUser struct {
	Token             string      `json:"token"`
	TokenFile         string      `json:"tokenFile"`
	ClientCertificate []byte      `json:"client-certificate-data"`
	ClientKey         []byte      `json:"client-key-data"`
	Exec              *execPlugin `json:"exec"`

	// The remaining settings are not supported. They are read so that a refusal can name them.
	AuthProvider *struct{ Name string } `json:"auth-provider"`
	Username     string                 `json:"username"`
	Impersonate  string                 `json:"as"`
}

// clientFromKubeconfig returns a client for the current context of $KUBECONFIG.
func clientFromKubeconfig(ctx context.Context) (*kubeClient, error) {
	// --minify keeps only the current context, and --flatten puts the contents of certificate files in the output.
	config, err := viewKubeconfig(ctx, "--minify", "--flatten")
	if err != nil {
		return nil, err
	}
	if len(config.Clusters) != 1 || len(config.Users) != 1 {
		return nil, errors.New("$KUBECONFIG names no cluster with a user")
	}
	cluster := config.Clusters[0].Cluster
	if strings.HasPrefix(cluster.Server, "http://") {
		// Like kubectl, we send no credentials without TLS. Such a server is usually "kubectl proxy", which needs none.
		return newKubeClient(cluster, kubeCredentials{})
	}
	credentials, err := userCredentials(ctx, config.Users[0].Name, config.Users[0].User, cluster)
	if err != nil {
		return nil, err
	}
	secret.ForThisProcess().Learn(credentials.token)
	return newKubeClient(cluster, credentials)
}

// viewKubeconfig lets kubectl read and merge the files of $KUBECONFIG, so that stepwatch needs no YAML parser.
func viewKubeconfig(ctx context.Context, options ...string) (kubeconfig, error) {
	output, err := runCommand(ctx, append([]string{"kubectl", "config", "view", "--output=json"}, options...)...)
	if err != nil {
		return kubeconfig{}, err
	}
	var config kubeconfig
	if json.Unmarshal([]byte(output), &config) != nil {
		return kubeconfig{}, errors.New("cannot read $KUBECONFIG: kubectl config view has not printed it as JSON")
	}
	return config, nil
}

// userCredentials returns the credentials of a kubeconfig's user. As in kubectl, an exec plugin is run only if the
// user has neither a token nor a client certificate.
func userCredentials(ctx context.Context, name string, user kubeUser, cluster kubeCluster) (kubeCredentials, error) {
	if user.Impersonate != "" {
		// To ignore the setting would be to act with other permissions than the user has chosen.
		return kubeCredentials{}, unsupportedError(name, "impersonation (as)")
	}
	credentials := kubeCredentials{token: user.Token, certificatePEM: user.ClientCertificate, keyPEM: user.ClientKey}
	if user.TokenFile != "" {
		token, err := readFile(ctx, resolveUserPath(ctx, name, user.TokenFile))
		if err == nil {
			credentials.token = strings.TrimSpace(token)
		} else if user.Token == "" {
			return kubeCredentials{}, fmt.Errorf("cannot read the tokenFile of $KUBECONFIG: %w", err)
		}
	}

	switch {
	case credentials.token != "", len(credentials.certificatePEM) > 0:
		return credentials, nil
	case user.Exec != nil:
		plugin := *user.Exec
		if strings.Contains(plugin.Command, "/") { // A command without a slash is looked up on the PATH.
			plugin.Command = resolveUserPath(ctx, name, plugin.Command)
		}
		return plugin.credentials(ctx, cluster)
	case user.AuthProvider != nil:
		return kubeCredentials{}, unsupportedError(name, fmt.Sprintf("the auth-provider %q", user.AuthProvider.Name))
	case user.Username != "":
		return kubeCredentials{}, unsupportedError(name, "a username and password")
	}
	return kubeCredentials{}, nil
}

// readFile reads a file in a child process, so that ctx can end the wait for a hung file server.
func readFile(ctx context.Context, path string) (string, error) {
	return runCommand(ctx, "cat", "--", path)
}

func unsupportedError(userName, setting string) error {
	return fmt.Errorf("user %q in $KUBECONFIG uses %s, which stepwatch does not support; "+
		"use a token, a client certificate or an exec plugin instead", userName, setting)
}

// resolveUserPath resolves a path in a user's section of a kubeconfig. A relative path starts at the directory of the
// file that defines the user, and "kubectl config view" leaves such a path as it is.
func resolveUserPath(ctx context.Context, userName, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	// filepath.Join would turn "./plugin" into "plugin", which names a program on the PATH.
	return filepath.Dir(fileDefiningUser(ctx, userName)) + "/" + filepath.Clean(path)
}

// fileDefiningUser returns the first file of $KUBECONFIG that defines a user. kubectl ignores later definitions.
func fileDefiningUser(ctx context.Context, userName string) string {
	files := strings.FieldsFunc(os.Getenv("KUBECONFIG"), func(r rune) bool { return r == filepath.ListSeparator })
	for i, file := range files {
		if i == len(files)-1 {
			return file
		}
		config, _ := viewKubeconfig(ctx, "--kubeconfig="+file) // kubectl also skips a file that is missing.
		for _, user := range config.Users {
			if user.Name == userName {
				return file
			}
		}
	}
	return ""
}
