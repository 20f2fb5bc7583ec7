package node

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"stepwatch/internal/proc"
	"stepwatch/supervisor/heartbeat"
)

// count takes processes as "pid parent name VARIABLE=value... [says=rank]", separated by semicolons. Each
// inherits its parent's variables.
func count(c *census, tree string) string {
	var all []proc.Process
	var environments [][]string
	var clients []heartbeat.Client
	byPID := map[int][]string{}
	for line := range strings.SplitSeq(tree, ";") {
		words := strings.Fields(line)
		p := proc.Process{Name: words[2]}
		p.PID, _ = strconv.Atoi(words[0])
		p.Parent, _ = strconv.Atoi(words[1])
		byPID[p.PID] = append(append([]string{}, byPID[p.Parent]...), words[3:]...)
		if text, says := strings.CutPrefix(words[len(words)-1], "says="); says {
			rank, _ := strconv.Atoi(text)
			clients = append(clients, heartbeat.Client{PID: p.PID, Rank: rank, Declared: true})
		}
		all, environments = append(all, p), append(environments, byPID[p.PID])
	}
	ranks := c.update(all, environments, clients, nil)
	return strings.TrimPrefix(fmt.Sprint(ranks), "map")
}

func TestFindRanks(t *testing.T) {
	for _, c := range []struct{ name, tree, want string }{
		{"plain, with workers", "1 0 python; 2 1 python", "[1:0]"},
		{"a script with a monitor", "1 0 job.sh; 2 1 nvidia-smi; 3 1 python3; 4 1 tee", "[3:0]"},
		{"torchrun under srun", "1 0 pt_elastic SLURM_PROCID=0; 2 1 python RANK=0; 3 1 python RANK=1; 4 3 python", "[2:0 3:1]"},
		{"torchrun under mpirun", "1 0 mpirun; 2 1 pt_elastic OMPI_COMM_WORLD_RANK=0; 3 2 python RANK=0; 4 2 python RANK=1", "[3:0 4:1]"},
		{"wrapped ranks", "1 0 mpiexec; 2 1 hydra_pmi_proxy; 3 2 bash PMI_RANK=0; 4 2 bash PMI_RANK=1; 5 3 solver; 6 4 solver", "[5:0 6:1]"},
		{"mp.spawn", "1 0 python SLURM_PROCID=0; 2 1 python says=0; 3 1 python says=1; 4 3 python RANK=1", "[2:0 3:1]"},
		{"Lightning", "1 0 python says=0; 2 1 python LOCAL_RANK=1 says=1; 3 1 python", "[1:0 2:1]"},
		{"a daemon of a rank", "1 0 pt_elastic; 9 0 python RANK=1; 2 1 python RANK=0; 3 1 python RANK=1", "[2:0 3:1]"},
		{"ranks elsewhere", "1 0 bash SLURM_PROCID=0; 2 1 srun", "[]"},
	} {
		if got := count(newCensus(0), c.tree); got != c.want {
			t.Errorf("%s: the ranks by pid are %s, want %s", c.name, got, c.want)
		}
	}
}

func TestNobodyInheritsADeadRank(t *testing.T) {
	c := newCensus(0)
	count(c, "1 0 pt_elastic; 2 1 python RANK=0; 3 1 python RANK=1")
	if got := count(c, "1 0 pt_elastic; 9 0 python RANK=1; 2 1 python RANK=0"); got != "[2:0]" {
		t.Errorf("with an orphan the ranks are %s", got)
	}
	if got := count(c, "1 0 pt_elastic"); got != "[]" {
		t.Errorf("with the launcher alone the ranks are %s", got)
	}
	if gone := c.rankExits(nil, nil, time.Time{}); len(gone) != 2 || gone[0].PID != 2 || gone[1].PID != 3 {
		t.Errorf("gone are %v", gone)
	}
}

func TestRankOutlastsItsEnvironment(t *testing.T) {
	c := newCensus(0)
	count(c, "1 0 mpirun; 2 1 solver PMI_RANK=0; 3 1 solver PMI_RANK=1")
	if got := count(c, "1 0 mpirun; 2 1 solver PMI_RANK=0; 3 1 solver"); got != "[2:0 3:1]" {
		t.Errorf("the ranks are %s", got)
	}
}
