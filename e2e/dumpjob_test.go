package e2e

// These tests run "stepwatch dump" and "stepwatch restart" on node1 of a Slurm cluster, as the user "nobody". The jobs
// run on node2 and node3, so node1 is their login node.

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"stepwatch/record"
)

// loginNodeFunctions are for a script of runInSlurm that root runs.
const loginNodeFunctions = `
	as_nobody mkfifo done
	echo 'frame collective wait_for_peers' >peers.rules

	# submit NAME OPTION... submits a job to node2 and node3, and prints its id.
	submit() {
		as_nobody sbatch --parsable --job-name "$1" --output "log-$1" --nodelist 'node[2-3]' --nodes 2 "${@:2}"
	}
	# has_ranks NAME COUNT says whether so many ranks of a job are ready.
	has_ranks() {
		[ "$(wc --lines <"ready-$1")" -ge "$2" ]
	}
	# note NAME COMMAND... stores the output and the exit code of one of the user's commands in the file NAME.
	note() {
		as_nobody "${@:2}" &>"$1" && echo "exit 0" >>"$1" || echo "exit $?" >>"$1"
	}
	# Counts the steps that stepwatch has in any job.
	our_steps() {
		squeue --steps --noheader --format %j | grep --count stepwatch || true
	}
	has_no_step_of_ours() {
		[ "$(our_steps)" = 0 ]
	}
	# Lets all jobs finish, and stores how Slurm says that they have ended.
	finish_jobs() {
		touch trained
		exec 3<>done
		drained
		scontrol --details --oneliner show job >endings
	}
`

func loginNodeTest(t *testing.T) *home {
	t.Helper()
	h := multiNodeTest(t).withEnv("AS=root", "STEPWATCH_TIMEOUT=600", "STEPWATCH_STARTUP_TIMEOUT=600")
	h.copyTestdata("dumpjob.py")
	return h
}

// wantUnharmed checks that a job has succeeded, and that none of its steps has failed.
func (h *home) wantUnharmed(jobName string) {
	h.t.Helper()
	matches(h.t, h.read("endings"), `JobName=`+jobName+` .*JobState=COMPLETED .* ExitCode=0:0 DerivedExitCode=0:0 `)
}

// notedIncident decodes what the shell function "note" has stored of "stepwatch dump --json".
func (h *home) notedIncident(name string) record.Incident {
	h.t.Helper()
	var incident record.Incident
	if err := json.Unmarshal([]byte(strings.TrimSuffix(h.read(name), "exit 0\n")), &incident); err != nil {
		h.t.Fatalf("%v in:\n%s", err, h.read(name))
	}
	return incident
}

func TestDumpAndRestartFromTheLoginNode(t *testing.T) {
	h := loginNodeTest(t)
	// The jobs share their nodes, and together they hold all CPUs.
	h.runInSlurm(3, loginNodeFunctions+`
		gloo=$(submit gloo --cpus-per-task 4 --wrap 'srun --overlap sh -c ": <done" &
			srun --overlap torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node2:29400 \
				dumpjob.py hang torch
			wait')
		healthy=$(submit healthy --wrap 'srun python dumpjob.py train')
		supervised=$(submit supervised --wrap 'exec stepwatch srun python dumpjob.py hang')
		array=$(submit array --array 7-9 --wrap 'srun python dumpjob.py hang')
		await has_ranks array 4
		await has_ranks healthy 2
		await has_ranks supervised 2

		note array-task stepwatch dump --job ${array}_7 --rules peers.rules &
		# These are variables of another allocation, as in the shell of an salloc.
		note healthy env SLURM_JOB_ID=$gloo SLURM_NTASKS=9 SRUN_CPUS_PER_TASK=9 SLURM_EXPORT_ENV=NONE \
			SLURM_STDOUTMODE=/dev/null SQUEUE_USERS=root stepwatch dump --job $healthy &
		note whole-array stepwatch dump --job $array
		note pending stepwatch dump --job ${array}_9
		note unknown stepwatch dump 4711
		note no-slurm env PATH=/nowhere "$(command -v stepwatch)" dump --job $gloo
		note not-supervised stepwatch restart $gloo
		stepwatch dump --job $gloo &>other-user || true
		note relayed stepwatch dump --job $supervised
		note restart stepwatch restart $supervised
		wait
		await has_ranks supervised 4
		await as_nobody stepwatch dump $supervised
		note relayed-json stepwatch dump --json

		await has_ranks gloo 4
		# env undoes the ignoring of INT, which a shell gives to its background commands.
		setsid env --default-signal setpriv --reuid nobody --regid nogroup --clear-groups stepwatch dump --job $gloo &
		await /run/on node3 pgrep --exact sw-task
		kill -INT -- -$!
		wait $! || echo "exit $? with $(pgrep --count --full '^srun --jobid') sruns" >interrupted
		await has_no_step_of_ours

		note gloo stepwatch dump --job $gloo &
		note gloo-json stepwatch dump $gloo --json --all
		wait
		finish_jobs
		note ended stepwatch dump --job $gloo`).wantExit(0)

	matches(t, h.read("gloo"),
		`^job \d+ shows no sign of work on node2, node3; if the job is stalled:\n`,
		`rank-stuck: rank 3 never joined all_reduce; it is in load_batch \(dumpjob.py:\d+\)`,
		`rank 3 +node3, pid \d+`,
		`ranks 0-2 wait in all_reduce, from run_with_gloo`,
		`\nexit 0\n$`)
	incident := h.notedIncident("gloo-json")
	equal(t, "the diagnosis", fmt.Sprint(incident.Cause, " ", incident.Culprits, " ", incident.Host),
		"rank-stuck [3] node3")
	var ranks []string
	for _, p := range incident.Processes {
		if p.Rank >= 0 && len(p.Threads) > 1 {
			ranks = append(ranks, fmt.Sprint(p.Rank, "@", p.Host))
		}
		if strings.Contains(fmt.Sprint(p.Threads), "wait_for_peers") || strings.HasPrefix(p.Name, "sw-") {
			t.Errorf("pid %d (%s) on %s is not the job's", p.PID, p.Name, p.Host)
		}
	}
	slices.Sort(ranks)
	equal(t, "the ranks with all their threads", strings.Join(ranks, " "), "0@node2 1@node2 2@node3 3@node3")
	equal(t, "the finished collectives", strings.Count(h.read("log-gloo"), "the sum is 4"), 4)

	matches(t, h.read("array-task"), `^job \d+_7 shows no sign of work`, `rank-stuck: rank 1 never joined`)
	matches(t, h.read("healthy"), `^job \d+ is working on node2, node3:\n`, `nothing shows that the job is stalled`)
	matches(t, h.read("relayed"), `^snapshot .*\(attempt 1\)`, `load_batch`, `wait_for_peers`)
	equal(t, "the output of the restart", h.read("restart"), "exit 0\n")
	equal(t, "the attempt after the restart", h.notedIncident("relayed-json").Attempt, 2)
	equal(t, "the end by Ctrl-C", h.read("interrupted"), "exit 130 with 0 sruns\n")
	for name, message := range map[string]string{
		"whole-array":    `it is an array with 2 running tasks; name one of them, such as \d+_[78]`,
		"pending":        `cannot dump job \d+_9: it has not started`,
		"unknown":        `cannot dump job 4711: .*no job with that id`,
		"ended":          `it has ended \(its state is COMPLETED\)`,
		"no-slurm":       `squeue is not on the PATH`,
		"not-supervised": `only a job that runs under stepwatch can be restarted`,
	} {
		matches(t, h.read(name), `^stepwatch: [^\n]*`+message+`[^\n]*\nexit 125\n$`)
	}
	matches(t, h.read("other-user"), `it belongs to nobody`)
	for _, name := range []string{"gloo", "healthy", "array"} {
		h.wantUnharmed(name)
	}
}

// A dump says what it could not see, and blames no rank for being out of sight.
func TestDumpOfAJobThatIsPartlyOutOfSight(t *testing.T) {
	if !*whole {
		t.Skip("only with -whole")
	}
	h := loginNodeTest(t)
	h.withEnv("STEPWATCH_RULES=peers.rules").runInSlurm(3, loginNodeFunctions+`
		hang=$(submit hang --wrap 'srun python dumpjob.py hang')
		hidden=$(submit hidden --wrap 'srun python dumpjob.py hide')
		exited=$(submit exited --ntasks 3 --wrap 'srun python dumpjob.py exit')
		task='env SLURM_JOB_NAME=mixed python dumpjob.py hang'
		mixed=$(as_nobody sbatch --parsable --job-name mixed --output log-mixed --nodelist node2 --ntasks 2 \
			: --nodelist node3 --ntasks 1 --wrap "srun $task : $task")
		await has_ranks hang 2
		await has_ranks hidden 2
		await has_ranks exited 2
		await has_ranks mixed 3

		note hidden stepwatch dump --job $hidden &
		note exited stepwatch dump --job $exited &
		note mixed stepwatch dump --job $mixed &
		note component stepwatch dump --job $mixed+1 &
		# Each node has a /dev/shm of its own, and that of node1 is the machine's.
		private=$(mktemp --directory /dev/shm/stepwatch-XXXXXX)
		trap 'rm --recursive $private' EXIT
		chmod 755 $private
		cp "$(command -v stepwatch)" $private
		note no-binary $private/stepwatch dump --job $hang
		wait

		slurmd=$(cat /run/slurmd-node3.pid)
		/run/on node3 kill -STOP $slurmd
		note frozen stepwatch dump --job $hang --node-timeout 15
		# srun gives up on the node by itself, and then ends its step.
		await has_no_step_of_ours
		/run/on node3 kill -CONT $slurmd
		finish_jobs`).wantExit(0)

	const blamesNobody = `unknown: rank 0 waits for other ranks, perhaps for rank 1, which could not be seen`
	matches(t, h.read("frozen"), `on node2 \(1 of its 2 nodes\)`, blamesNobody,
		`missing from the dump: node3: no answer within 15s`, `\nexit 0\n$`)
	matches(t, h.read("hidden"), blamesNobody, `rank 1: the kernel forbids reading it`)
	matches(t, h.read("exited"), `rank-died: rank 2 `)
	for _, name := range []string{"mixed", "component"} {
		matches(t, h.read(name), `on node2, node3;`, `rank-stuck: rank 2 never joined`)
	}
	matches(t, h.read("no-binary"), `node2, node3: cannot run /dev/shm/\S+ there \(not found\); install`, `exit 125`)
	matches(t, h.read("endings"), `JobName=hang .*JobState=COMPLETED .* ExitCode=0:0 `)
	for _, name := range []string{"hidden", "exited", "mixed"} {
		h.wantUnharmed(name)
	}
}
