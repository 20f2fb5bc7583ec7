package cordon

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// A cordoned node gets this annotation and this label.
const (
	reasonAnnotation = "stepwatch/cordon-reason"
	jobLabel         = "stepwatch/cordoned-by"
)

// kubeNode is the part of a Kubernetes Node that a cordon reads.
type kubeNode struct {
	Metadata struct{ UID string }
}

// cordon marks a node as unschedulable, unless the job has reached its limit of cordons, and returns a message that
// says so. A pod's home directory often ends with the pod, so the cordons are counted by a label on the nodes.
func (k *kubeClient) cordon(ctx context.Context, node, reason, job string, limit int) (message string, err error) {
	jobDigest := Digest(job)
	query := url.Values{
		"labelSelector": {jobLabel + "=" + jobDigest},
		"fieldSelector": {"spec.unschedulable=true,metadata.name!=" + node},
	}
	var earlier struct{ Items []kubeNode }
	err = k.request(ctx, http.MethodGet, "api/v1/nodes?"+query.Encode(), nil, &earlier)
	switch {
	case err != nil && ctx.Err() != nil:
		return "", err
	case err != nil: // An account that may patch nodes need not be allowed to list them.
	case len(earlier.Items) >= limit:
		const refusal = "this job has cordoned %d nodes already, and --max-cordons is %d"
		return "", fmt.Errorf(refusal, len(earlier.Items), limit)
	}

	patch := jsonObject{
		"metadata": jsonObject{
			"annotations": jsonObject{reasonAnnotation: reason},
			"labels":      jsonObject{jobLabel: jobDigest},
		},
		"spec": jsonObject{"unschedulable": true},
	}
	var patched kubeNode
	if err := k.request(ctx, http.MethodPatch, "api/v1/nodes/"+node, patch, &patched); err != nil {
		return "", err
	}

	message = "cordoned " + node + " in Kubernetes"
	if err := k.postCordonEvent(ctx, node, patched.Metadata.UID, reason); err != nil {
		message += fmt.Sprintf(", but cannot post an Event about it (%v)", err)
	}
	return message, nil
}

// postCordonEvent posts the Event that "kubectl describe node" shows. The name of the Event is chosen here and not by
// the server, so that a repeated request cannot create a second Event.
func (k *kubeClient) postCordonEvent(ctx context.Context, node, nodeUID, reason string) error {
	const maxPrefixLength = 200 // The whole name may have 253 characters.
	name := node[:min(len(node), maxPrefixLength)] + "." + strings.ToLower(rand.Text())
	now := time.Now().UTC().Format(time.RFC3339)
	event := jsonObject{
		"metadata":       jsonObject{"name": name},
		"involvedObject": jsonObject{"apiVersion": "v1", "kind": "Node", "name": node, "uid": nodeUID},
		"source":         jsonObject{"component": "stepwatch", "host": node},
		"type":           "Warning",
		"reason":         "StepwatchCordon",
		"message":        reason,
		"firstTimestamp": now,
		"lastTimestamp":  now,
		"count":          1,
	}
	err := k.request(ctx, http.MethodPost, "api/v1/namespaces/default/events", event, &jsonObject{})
	if refusal, ok := errors.AsType[*apiError](err); ok && refusal.statusCode == http.StatusConflict {
		return nil // An earlier try has created the Event, and only the answer was lost.
	}
	return err
}
