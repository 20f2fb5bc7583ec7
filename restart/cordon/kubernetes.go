package cordon

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"time"
)

const (
	reasonAnnotation = "stepwatch/cordon-reason"
	jobLabel         = "stepwatch/cordoned-by"
)

type object = map[string]any

type kubeNode struct {
	Metadata struct{ Name, UID string }
	Spec     struct{ Unschedulable bool }
}

// drainKubernetes cordons a node, unless the job has cordoned its most already. A pod's home often ends
// with the pod, so that is counted by a label on the nodes.
func drainKubernetes(ctx context.Context, node, reason, job string, most int) (string, error) {
	k, err := connect(ctx)
	if err != nil {
		return "", err
	}
	mark := Digest(job)
	var cordoned struct{ Items []kubeNode }
	query := url.Values{"labelSelector": {jobLabel + "=" + mark}, "fieldSelector": {"spec.unschedulable=true,metadata.name!=" + node}}
	if k.call(ctx, http.MethodGet, "api/v1/nodes?"+query.Encode(), nil, &cordoned) == nil && len(cordoned.Items) >= most {
		return "", fmt.Errorf("this job has cordoned %d nodes already, and --max-cordons is %d", len(cordoned.Items), most)
	}

	var patched kubeNode
	err = k.call(ctx, http.MethodPatch, "api/v1/nodes/"+node, object{
		"metadata": object{"annotations": object{reasonAnnotation: reason}, "labels": object{jobLabel: mark}},
		"spec":     object{"unschedulable": true},
	}, &patched)
	if err != nil {
		return "", err
	}
	done, now := "cordoned "+node+" in Kubernetes", time.Now().UTC().Format(time.RFC3339)
	err = k.call(ctx, http.MethodPost, "api/v1/namespaces/default/events", object{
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
