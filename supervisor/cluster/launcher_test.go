package cluster

import (
	"strings"
	"testing"
)

func TestAgentsArePutIntoSrun(t *testing.T) {
	for line, want := range map[string]string{
		"srun python a.py": "srun AGENT python a.py",
		"/bin/srun -N 2 -n4 -lu --gpus 8 python -c x": "/bin/srun -N 2 -n4 -lu --gpus 8 AGENT python -c x",
		"srun --exclusive --mem=1G -K1 -vn 2 -- ./a":  "srun --exclusive --mem=1G -K1 -vn 2 AGENT ./a",
		"srun --kill-on-bad --cpu-bind none ./a":      "srun --kill-on-bad --cpu-bind none AGENT ./a",
		"srun env A=1 /opt/stepwatch ./a":             "srun env A=1 /opt/stepwatch ./a",
		"srun --multi-prog tasks.conf":                "",
		"srun -n1 ./a : -n1 ./b":                      "",
		"srun --help":                                 "",
		"python srun":                                 "",
	} {
		got := ""
		if s := parseSrun(strings.Fields(line)); s != nil {
			got = strings.Replace(strings.Join(s.command("self", nil), " "), "/bin/sh -c "+insertedAgent+" self", "AGENT", 1)
		}
		if got != want {
			t.Errorf("%q becomes %q, want %q", line, got, want)
		}
	}
}

func TestOnlyACommandForOtherNodesOpensAPort(t *testing.T) {
	for line, want := range map[string]bool{
		"mpirun -np 4 ./a": false, "mpirun -H here:4,localhost ./a": false, "python a.py --host b": false,
		"mpirun --host=here,b ./a": true, "mpiexec -f hosts ./a": true, "srun -N2 ./a": true,
	} {
		if got := spansNodes(strings.Fields(line), "here"); got != want {
			t.Errorf("%q spans nodes: %v", line, got)
		}
	}
}
