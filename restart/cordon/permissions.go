package cordon

import (
	"context"
	"net/http"
	"os"
	"os/user"
	"strings"

	"stepwatch/internal/lazy"
)

// Permission says whether the scheduler allows one action that a cordon may need.
type Permission struct {
	// Action is "requeue" or "drain", or "scheduler" if there is no scheduler to ask.
	Action string
	// Message says what the scheduler has answered.
	Message string
	// Remedy tells the user what to do. Remedy is empty if the action is allowed.
	Remedy string
}

// These patterns match lines in the output of "scontrol show config".
var (
	requeueOffByDefault = lazy.Compile(`JobRequeue += (?:0|[Nn]o)`)
	slurmUserSetting    = lazy.Compile(`SlurmUser += (\S+)\(`)
)

// Permissions asks the scheduler what the user may do, and changes nothing. No call is retried, because the user is
// waiting for the answer.
func Permissions(ctx context.Context) []Permission {
	ctx, cancel := context.WithTimeout(ctx, SchedulerTimeout)
	defer cancel()
	slurm := newSlurmClient()
	slurmConfig, err := slurm.runOnce(ctx, "scontrol", "show", "config")
	switch {
	case err == nil:
		return []Permission{slurm.requeuePermission(ctx, slurmConfig), slurm.drainPermission(ctx, slurmConfig)}
	case inKubernetes():
		return []Permission{kubernetesDrainPermission(ctx)}
	}
	return []Permission{{
		Action:  "scheduler",
		Message: "neither Slurm nor Kubernetes answers",
		Remedy:  "to move a job off a bad node, act on exit code 75 or use --on-cordon",
	}}
}

// requeuePermission judges by the settings of our batch job. Elsewhere, as under a plain srun or salloc, the user wants
// to know about the batch jobs to come, and so the cluster's default counts.
func (s slurmClient) requeuePermission(ctx context.Context, slurmConfig string) Permission {
	allowed := !requeueOffByDefault.Matches(slurmConfig)
	if jobID := SlurmJobID(); jobID != "" {
		output, _ := s.runOnce(ctx, "scontrol", "show", "job", jobID)
		if job := parseFields(output); job["BatchFlag"] != "0" {
			allowed = job["Requeue"] == "1"
		}
	}
	if !allowed {
		return Permission{Action: "requeue", Message: "Slurm would refuse it", Remedy: "submit with sbatch --requeue"}
	}
	return Permission{Action: "requeue", Message: "Slurm allows it"}
}

func (s slurmClient) drainPermission(ctx context.Context, slurmConfig string) Permission {
	var name string
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	level, _ := s.runOnce(ctx, "sacctmgr", "--noheader", "--parsable2", "show", "user", name, "format=AdminLevel")
	match := slurmUserSetting().FindStringSubmatch(slurmConfig)
	isSlurmUser := match != nil && match[1] == name
	if os.Getuid() == 0 || isSlurmUser || strings.HasPrefix(level, "Admin") {
		return Permission{Action: "drain", Message: "you are an administrator of Slurm"}
	}
	return Permission{
		Action:  "drain",
		Message: "only an administrator of Slurm may",
		Remedy:  "the default, --cordon avoid, needs no rights",
	}
}

func kubernetesDrainPermission(ctx context.Context) Permission {
	const grantRights = "give the pod's account the rights in examples/kubernetes/rbac.yaml"
	client, err := connectToKubernetes(ctx)
	if err != nil {
		remedy := grantRights
		if os.Getenv("KUBECONFIG") != "" {
			remedy = "docs/nodes.md says what $KUBECONFIG must hold; the default, --cordon avoid, does not need it"
		}
		return Permission{Action: "drain", Message: err.Error(), Remedy: remedy}
	}

	const path = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
	question := jsonObject{"spec": jsonObject{"resourceAttributes": jsonObject{"verb": "patch", "resource": "nodes"}}}
	var review struct{ Status struct{ Allowed bool } }
	if err := client.requestOnce(ctx, http.MethodPost, path, question, &review); err != nil {
		return Permission{Action: "drain", Message: err.Error(), Remedy: grantRights}
	}
	if !review.Status.Allowed {
		const message = "Kubernetes does not let this account patch nodes"
		return Permission{Action: "drain", Message: message, Remedy: grantRights}
	}
	return Permission{Action: "drain", Message: "Kubernetes allows it"}
}
