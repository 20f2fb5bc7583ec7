package supervisor

// This file tells the user what stepwatch cannot see of the job. Each warning is given once in a run.

import (
	"cmp"
	"fmt"
	"time"

	"stepwatch/launcher"
	"stepwatch/record"
	"stepwatch/report"
	"stepwatch/supervisor/machine"
	"stepwatch/supervisor/node"
)

// agentJoinTime is how long after the first step the agents of a script's launcher may take to join.
const agentJoinTime = 2 * time.Second

// handleSurvey takes in what the nodes have found out about the job's programs.
func (r *run) handleSurvey(survey node.Survey) {
	a := r.attempt
	hasChanged := survey.Visibility != a.survey.Visibility
	a.survey = survey
	if hasChanged {
		r.handle(machine.VisibilityChanged{ForAttempt: a.forAttempt(), Visibility: survey.Visibility})
	}
	if survey.HookWarning != "" && !r.warned.missingHook {
		r.warned.missingHook = true
		r.warnAndNotify(record.WarningNoHook, survey.HookWarning)
	}
	hasSteppedForAWhile := a.progress.stepped() && time.Since(a.progress.firstStepAt) > agentJoinTime
	if survey.Visibility.ExternalLauncher != "" || hasSteppedForAWhile {
		r.warnIfRanksOutOfSight()
	}
}

func (r *run) warnIfRanksOutOfSight() {
	warning := outOfSightWarning(r.attempt.survey)
	if warning != "" && !r.warned.ranksOutOfSight {
		r.warned.ranksOutOfSight = true
		r.warnAndNotify(record.WarningUnseenRanks, warning)
	}
}

// outOfSightWarning says which ranks stepwatch cannot see, with the remedy. It is empty if there are none.
func outOfSightWarning(survey node.Survey) string {
	const (
		notKilled = "so stepwatch cannot see or end them, and will neither kill nor restart this job; "
		notSeen   = "so stepwatch cannot see their stacks or GPUs, and may miss a stall; "
	)
	externalLauncher := survey.Visibility.ExternalLauncher
	switch {
	case externalLauncher == launcher.Submitit:
		return "the jobs that submitit has submitted run elsewhere, " + notKilled +
			`start the driver without stepwatch, and give its executor slurm_python="stepwatch python"`
	case externalLauncher != "":
		return fmt.Sprintf("the ranks in %s's container are not stepwatch's descendants, %s"+
			launcher.RemedyForContainerClient, externalLauncher, notKilled)
	case survey.UsesOutsideRay:
		return "the workers of the job's Ray cluster were started outside stepwatch, " + notSeen +
			"start the cluster within stepwatch's command, with ray.init() or `ray start`"
	case survey.RemoteLauncher == "srun":
		return "the tasks of the job's srun have no agents, " + notSeen +
			"put stepwatch before their command too: srun ... stepwatch COMMAND"
	case survey.RemoteLauncher != "":
		return "the ranks that " + survey.RemoteLauncher + " has started are on other nodes, " + notSeen +
			"start them with srun, or write: mpirun ... stepwatch COMMAND"
	case survey.RanksElsewhere:
		return "some of the job's ranks are on other nodes, " + notSeen +
			"put stepwatch both before srun or mpirun and before the ranks' command, or give each node's " +
			"stepwatch --nodes, --node-rank and --leader"
	}
	return ""
}

// warnOfNoStep tells of a run in which no step has been seen, unless another warning explains that.
func (r *run) warnOfNoStep(warning machine.WarnNoStep) {
	r.warnIfRanksOutOfSight()
	if r.warned.missingHook || r.warned.ranksOutOfSight {
		return
	}
	survey := r.attempt.survey
	remedy := "call stepwatch.beat() or `stepwatch beat` at each step, or pass --progress-regex or --progress-file"
	var finding string
	switch {
	case !r.config.Cluster.Node.Inject && survey.Visibility.HasFramework:
		finding = "--no-inject has switched the hook off"
	case survey.HasJAX && !survey.HasPyTorch:
		finding = "in JAX the hook counts only the steps of optax and Keras"
	case survey.Visibility.HasFramework:
		finding = "the hook is loaded, but no optimizer of torch.optim has stepped"
	}
	finding = cmp.Or(finding, "no process has loaded PyTorch or JAX, and no line of output looks like a step")
	const format = "no step has been seen in %s: %s. If the job is still starting, all is well; if not, %s"
	r.warnAndNotify(record.WarningNoSteps, fmt.Sprintf(format, report.Duration(warning.Elapsed), finding, remedy))
}
