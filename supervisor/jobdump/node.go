package jobdump

import (
	"context"
	"fmt"
	"os"
	"time"

	"stepwatch/diagnose"
	"stepwatch/probes/host"
	"stepwatch/record"
	"stepwatch/supervisor/node"
	"stepwatch/supervisor/slurm"
)

// minMemoryRoom is the memory that a job must have to spare on a node before its stacks are read there.
const minMemoryRoom = 256 << 20

// request is what each node is asked. Step, AllThreads and UserRules are as in Options.
type request struct {
	Step       string
	AllThreads bool
	UserRules  []diagnose.UserRule
	// NCCLNode is the one node that asks NCCL's status service.
	NCCLNode string
}

type reply struct {
	// Reports has one report for each of the job's steps on the node.
	Reports []diagnose.SlurmStepReport
	// Secrets are those of the job's secrets that occur in Reports. The login node could not recognise them.
	Secrets []string
}

// ServeNode is the main function of the task that Dump starts on each node. argument is the value of NodeFlag.
func ServeNode(ctx context.Context, argument string) error {
	return slurm.Serve(ctx, argument, sampleNode)
}

func sampleNode(ctx context.Context, task slurm.Task[request]) (reply, error) {
	request := task.Request
	// Where reading is slow, fewer looks are better than no answer.
	lastStart := time.Now().Add(task.Timeout / 2)
	if room, isLimited := host.Root("").MemoryRoom(); isLimited && room < minMemoryRoom {
		const format = "the job has only %d MiB of memory left there, and reading its stacks could take more"
		return reply{}, fmt.Errorf(format, max(room, 0)>>20)
	}
	steps, err := slurm.Steps(ctx, task.JobID)
	if err != nil {
		return reply{}, err
	}
	var chosen []node.SlurmStep
	for _, step := range steps {
		if request.Step == "" || request.Step == step.Name {
			chosen = append(chosen, node.SlurmStep(step))
		}
	}
	if len(chosen) == 0 {
		return reply{}, nil
	}

	rules, _ := diagnose.NewRules().With(request.UserRules) // The login node has checked them.
	reports := node.WatchSlurmSteps(ctx, rules, chosen, lastStart, request.NCCLNode == os.Getenv("SLURMD_NODENAME"))
	if !request.AllThreads {
		for i, report := range reports {
			reports[i].Sample = rules.Essentials(report.Sample)
		}
	}
	return reply{Reports: reports, Secrets: record.SecretsIn(reports)}, nil
}
