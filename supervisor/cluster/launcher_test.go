package cluster

import (
	"strings"
	"testing"
)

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
