package cordon

import (
	"context"
	"net/http"
	"os"
	"os/user"
	"strings"

	"stepwatch/internal/lazy"
)

// Right is something that a cordon may need. It is given, unless there is a remedy.
type Right struct{ Name, Message, Remedy string }

var (
	requeueIsOff = lazy.Compile(`JobRequeue += (?:0|[Nn]o)`)
	slurmUser    = lazy.Compile(`SlurmUser += (\S+)\(`)
)

// Rights asks the scheduler what we may do, and changes nothing.
func Rights(ctx context.Context) []Right {
	ctx, cancel := context.WithTimeout(ctx, SchedulerPatience)
	defer cancel()
	config, err := run(ctx, "scontrol", "show", "config")
	switch {
	case err == nil:
		return []Right{requeueRight(ctx, config), slurmDrainRight(ctx, config)}
	case inKubernetes():
		return []Right{kubernetesDrainRight(ctx)}
	}
	return []Right{{"scheduler", "neither Slurm nor Kubernetes answers", "to move a job off a bad node, act on exit code 75 or use --on-cordon"}}
}

func requeueRight(ctx context.Context, config string) Right {
	allowed := !requeueIsOff.Matches(config)
	if SlurmJob() != "" {
		shown, _ := run(ctx, "scontrol", "show", "job", SlurmJob())
		allowed = fields(shown)["Requeue"] == "1" && fields(shown)["BatchFlag"] != "0"
	}
	if !allowed {
		return Right{"requeue", "Slurm would refuse it", "submit with sbatch --requeue"}
	}
	return Right{Name: "requeue", Message: "Slurm allows it"}
}

func slurmDrainRight(ctx context.Context, config string) Right {
	var name string
	if me, err := user.Current(); err == nil {
		name = me.Username
	}
	level, _ := run(ctx, "sacctmgr", "--noheader", "--parsable2", "show", "user", name, "format=AdminLevel")
	if owner := slurmUser().FindStringSubmatch(config); os.Getuid() == 0 || owner != nil && owner[1] == name || strings.HasPrefix(level, "Admin") {
		return Right{Name: "drain", Message: "you are an administrator of Slurm"}
	}
	return Right{"drain", "only an administrator of Slurm may", "the default, --cordon avoid, needs no rights"}
}

func kubernetesDrainRight(ctx context.Context) Right {
	var review struct{ Status struct{ Allowed bool } }
	k, err := connect(ctx)
	if err == nil {
		err = k.call(ctx, http.MethodPost, "apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
			object{"spec": object{"resourceAttributes": object{"verb": "patch", "resource": "nodes"}}}, &review)
	}
	const remedy = "give the pod's account the rights in examples/kubernetes/rbac.yaml"
	switch {
	case err != nil:
		return Right{"drain", err.Error(), remedy}
	case !review.Status.Allowed:
		return Right{"drain", "Kubernetes does not let this account patch nodes", remedy}
	}
	return Right{Name: "drain", Message: "Kubernetes allows it"}
}
