package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stepwatch/report"
)

// chainOfGroupsDiagnosis needs the members of each process group, which stepwatch learns only by asking the ranks.
var chainOfGroupsDiagnosis = []string{
	`rank 2 never joined all_reduce #1 of group 2`,
	`rank 0 waits in all_reduce #1 of group 1 for rank 1`,
}

// checkChainOfGroups runs three ranks on a stub of PyTorch until they hang, checks the diagnosis, and returns the job's
// standard output. Any further ranks of worldSize belong to both process groups, as if they ran on other nodes.
func (h *home) checkChainOfGroups(worldSize int, python []string) string {
	h.t.Helper()
	must(h.t, os.CopyFS(h.path("job"), os.DirFS("testdata/stub_torch")))
	h.withEnv(fmt.Sprint("WORLD_SIZE=", worldSize))
	h.write("launch.sh", `
		for rank in 0 1 2; do
			RANK=$rank "$@" job/chain_of_groups.py &
		done
		wait`)
	j := h.run(124, splitArgs(shortTimeoutFlags+" --max-restarts 0 --kill-after 0.2 sh launch.sh", python...)...)
	incident := h.onlyIncident()
	equal(h.t, "the step that the hook has counted", *incident.Step, 5)
	matches(h.t, report.Incident(incident, ""), chainOfGroupsDiagnosis...)
	equal(h.t, "the number of warnings about answers", strings.Count(j.stderr.String(), "the answer of"), 0)
	return j.stdout.String()
}

// Rank 0 waits for rank 1 in one process group, and rank 1 waits for rank 2 in another. Rank 2 is to blame.
func TestAnswersNameTheRankAtTheEndOfAChain(t *testing.T) {
	t.Parallel()
	for _, worldSize := range []int{3, 8192} {
		t.Run(fmt.Sprint(worldSize, " ranks"), func(t *testing.T) {
			if worldSize > 3 {
				skipIfShort(t)
			}
			quickTest(t).checkChainOfGroups(worldSize, []string{"python"})
		})
	}
}

func TestBadAnswersGiveOneWarning(t *testing.T) {
	t.Parallel()
	// Two processes answer every question with the parts that the first argument, a Python expression, lists.
	const script = `
import os, socket, sys
os.fork()
connection = socket.socket(socket.AF_UNIX)
connection.connect(os.environ["STEPWATCH_SOCKET"])
connection.sendall(b"hello 1 answers\nstep 1\n")
for question in connection.makefile("rb"):
    number = question.split()[1]
    lines = [b"part %s %s\n" % (number, part) for part in eval(sys.argv[1])]
    connection.sendall(b"".join(lines) + b"done %s\n" % number)`
	for problem, parts := range map[string]string{
		"cannot be parsed": `[b"not JSON"]`,
		"is too long":      `[b'{"pending": [', *[b"{}, " * 100] * 2, b"{}]}"]`,
	} {
		t.Run(problem, func(t *testing.T) {
			flags := shortTimeoutFlags + " --max-restarts 0 --kill-after 0.2"
			stderr := quickTest(t).run(124, splitArgs(flags, "python", "-c", script, parts)...).stderr.String()
			matches(t, stderr, `warning: the answer of process \d+ .* `+problem)
			equal(t, "the number of warnings", strings.Count(stderr, "the answer of"), 1)
		})
	}
}
