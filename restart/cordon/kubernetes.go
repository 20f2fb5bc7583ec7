package cordon

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	reasonAnnotation = "stepwatch/cordon-reason"
	jobLabel         = "stepwatch/cordoned-by"
)

// inKubernetes ignores ~/.kube/config: a user who merely has one does not mean that cluster.
func inKubernetes() bool {
	return os.Getenv("KUBERNETES_SERVICE_HOST") != "" || os.Getenv("KUBECONFIG") != ""
}

type kubernetes struct {
	client *http.Client
	server string
}

type object = map[string]any

type kubeNode struct {
	Metadata struct{ Name, UID string }
	Spec     struct{ Unschedulable bool }
}

func connect() (*kubernetes, error) {
	config, err := rest.InClusterConfig()
	if os.Getenv("KUBECONFIG") != "" {
		config, err = clientcmd.BuildConfigFromKubeconfigGetter("", clientcmd.NewDefaultClientConfigLoadingRules().Load)
	}
	if err != nil {
		return nil, err
	}
	client, err := rest.HTTPClientFor(config)
	return &kubernetes{client, strings.TrimSuffix(config.Host, "/")}, err
}

func (k *kubernetes) call(ctx context.Context, method, path string, body, result any) error {
	var payload []byte
	if body != nil {
		payload, _ = json.Marshal(body)
	}
	request, err := http.NewRequestWithContext(ctx, method, k.server+"/api/v1/"+path, bytes.NewReader(payload))
	if err != nil {
		return err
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

// drainKubernetes cordons a node, unless the job has cordoned its most already. A pod's home often ends
// with the pod, so that is counted by a label on the nodes.
func drainKubernetes(ctx context.Context, node, reason, job string, most int) (string, error) {
	k, err := connect()
	if err != nil {
		return "", err
	}
	mark := fmt.Sprintf("%x", sha256.Sum256([]byte(job)))[:16]
	var cordoned struct{ Items []kubeNode }
	query := url.Values{"labelSelector": {jobLabel + "=" + mark}, "fieldSelector": {"spec.unschedulable=true,metadata.name!=" + node}}
	if k.call(ctx, http.MethodGet, "nodes?"+query.Encode(), nil, &cordoned) == nil && len(cordoned.Items) >= most {
		return "", fmt.Errorf("this job has cordoned %d nodes already, and --max-cordons is %d", len(cordoned.Items), most)
	}

	var patched kubeNode
	err = k.call(ctx, http.MethodPatch, "nodes/"+node, object{
		"metadata": object{"annotations": object{reasonAnnotation: reason}, "labels": object{jobLabel: mark}},
		"spec":     object{"unschedulable": true},
	}, &patched)
	if err != nil {
		return "", err
	}
	done, now := "cordoned "+node+" in Kubernetes", time.Now().UTC().Format(time.RFC3339)
	err = k.call(ctx, http.MethodPost, "namespaces/default/events", object{
		"metadata":       object{"generateName": node + "."},
		"involvedObject": object{"apiVersion": "v1", "kind": "Node", "name": node, "uid": patched.Metadata.UID},
		"type":           "Warning", "reason": "StepwatchCordon", "message": reason,
		"source": object{"component": "stepwatch", "host": node}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
	}, &object{})
	if err != nil {
		done += fmt.Sprintf(", but with no Event (%v)", err)
	}
	return done, nil
}
