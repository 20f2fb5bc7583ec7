package e2e

import (
	"os"
	"strings"
	"testing"

	"stepwatch/report"
)

// chainOfGroupsDiagnosis can only be reached with the ranks' answers, since it needs the members of each process group.
var chainOfGroupsDiagnosis = []string{
	`rank 2 never joined all_reduce #1 of group 2`,
	`rank 0 waits in all_reduce #1 of group 1 for rank 1`,
}

// checkChainOfGroups runs three ranks on a stub of PyTorch until they hang, checks the diagnosis, and returns the job's
// standard output.
func (h *home) checkChainOfGroups(python []string) string {
	h.t.Helper()
	must(h.t, os.CopyFS(h.path("job"), os.DirFS("testdata/stub_torch")))
	h.write("launch.sh", `for rank in 0 1 2; do RANK=$rank WORLD_SIZE=3 "$@" job/chain_of_groups.py & done; wait`)
	j := h.run(124, words(quickly+" --max-restarts 0 --kill-after 0.2 sh launch.sh", python...)...)
	incident := h.incident()
	equal(h.t, "the step that the hook has counted", *incident.Step, 5)
	matches(h.t, report.Incident(incident, ""), chainOfGroupsDiagnosis...)
	equal(h.t, "whether there was a warning", strings.Contains(j.stderr.String(), "warning"), false)
	return j.stdout.String()
}

func TestAnswersNameTheRankAtTheEndOfAChain(t *testing.T) {
	light(t).checkChainOfGroups([]string{"python"})
}

func TestUnreadableAnswersGiveOneWarning(t *testing.T) {
	j := light(t).run(124, words(quickly+" --max-restarts 0 --kill-after 0.2", "python", "-c", `
import os, socket
os.fork()
connection = socket.socket(socket.AF_UNIX)
connection.connect(os.environ["STEPWATCH_SOCKET"])
connection.sendall(b"hello 1 answers\nstep 1\n")
for question in connection.makefile("rb"):
    number = question.split()[1]
    connection.sendall(b"part %s not JSON\ndone %s\n" % (number, number))`)...)
	matches(t, j.stderr.String(), `warning: the answer of process \d+ .* cannot be parsed`)
	equal(t, "the number of warnings", strings.Count(j.stderr.String(), "cannot be parsed"), 1)
}
