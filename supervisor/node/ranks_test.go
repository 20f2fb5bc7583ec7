package node

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"stepwatch/internal/proc"
	"stepwatch/supervisor/heartbeat"
)

// takeCensus returns the ranks of some processes as "[pid:rank ...]". Each process is written as
// "pid parent name VARIABLE=value... [declares=rank]", and inherits its parent's variables.
func takeCensus(c *census, processes ...string) string {
	var all []proc.Process
	var environments [][]string
	var clients []heartbeat.Client
	environmentOf := map[int][]string{}
	for _, line := range processes {
		words := strings.Fields(line)
		p := proc.Process{Name: words[2]}
		p.PID, _ = strconv.Atoi(words[0])
		p.Parent, _ = strconv.Atoi(words[1])
		environmentOf[p.PID] = slices.Concat(environmentOf[p.Parent], words[3:])
		if text, declares := strings.CutPrefix(words[len(words)-1], "declares="); declares {
			rank, _ := strconv.Atoi(text)
			clients = append(clients, heartbeat.Client{PID: p.PID, Rank: rank, RankDeclared: true})
		}
		all = append(all, p)
		environments = append(environments, environmentOf[p.PID])
	}
	return strings.TrimPrefix(fmt.Sprint(c.update(all, environments, clients, nil)), "map")
}

func TestFindRanks(t *testing.T) {
	for _, test := range []struct{ name, processes, want string }{
		{"plain, with workers", "1 0 python; 2 1 python", "[1:0]"},
		{"a script with a monitor", "1 0 job.sh; 2 1 nvidia-smi; 3 1 python3; 4 1 tee", "[3:0]"},
		{
			"torchrun under srun",
			"1 0 pt_elastic SLURM_PROCID=0; 2 1 python RANK=0; 3 1 python RANK=1; 4 3 python",
			"[2:0 3:1]",
		},
		{
			"torchrun under mpirun",
			"1 0 mpirun; 2 1 pt_elastic OMPI_COMM_WORLD_RANK=0; 3 2 python RANK=0; 4 2 python RANK=1",
			"[3:0 4:1]",
		},
		{
			"wrapped ranks",
			"1 0 mpiexec; 2 1 hydra_pmi_proxy; 3 2 bash PMI_RANK=0; 4 2 bash PMI_RANK=1; 5 3 solver; 6 4 solver",
			"[5:0 6:1]",
		},
		{
			"mp.spawn",
			"1 0 python SLURM_PROCID=0; 2 1 python declares=0; 3 1 python declares=1; 4 3 python RANK=1",
			"[2:0 3:1]",
		},
		{"Lightning", "1 0 python declares=0; 2 1 python LOCAL_RANK=1 declares=1; 3 1 python", "[1:0 2:1]"},
		{"a daemon of a rank", "1 0 pt_elastic; 9 0 python RANK=1; 2 1 python RANK=0; 3 1 python RANK=1", "[2:0 3:1]"},
		{"a rank that has detached", "1 0 job.sh; 9 0 python RANK=1", "[9:1]"},
		{"Ray's actors", "1 0 python SLURM_PROCID=0; 2 1 raylet; 3 2 ray::Actor; 4 3 python", "[1:0]"},
		{"Ray Train", "1 0 python SLURM_PROCID=0; 2 1 raylet; 3 2 a declares=0; 4 2 a declares=1", "[3:0 4:1]"},
		{"ray start", "1 0 job.sh SLURM_PROCID=0; 2 0 raylet SLURM_PROCID=0; 3 2 python; 4 1 python", "[4:0]"},
		{"a node of Ray's", "1 0 ray SLURM_PROCID=1; 2 1 raylet; 3 2 ray::IDLE", "[]"},
		{"ranks elsewhere", "1 0 bash SLURM_PROCID=0; 2 1 srun", "[]"},
	} {
		if got := takeCensus(newCensus(0), strings.Split(test.processes, ";")...); got != test.want {
			t.Errorf("%s: the ranks by pid are %s, want %s", test.name, got, test.want)
		}
	}
}

func TestACommandWithoutARankGetsTheFallback(t *testing.T) {
	if got := takeCensus(newCensus(5), "1 0 python"); got != "[1:5]" {
		t.Errorf("the ranks are %s", got)
	}
}

func TestNobodyInheritsADeadRank(t *testing.T) {
	c := newCensus(0)
	takeCensus(c, "1 0 pt_elastic", "2 1 python RANK=0", "3 1 python RANK=1")
	if got := takeCensus(c, "1 0 pt_elastic", "9 0 python RANK=1", "2 1 python RANK=0"); got != "[2:0]" {
		t.Errorf("with an orphan the ranks are %s", got)
	}
	if got := takeCensus(c, "1 0 pt_elastic"); got != "[]" {
		t.Errorf("with the launcher alone the ranks are %s", got)
	}
}

func TestRankOutlastsItsEnvironment(t *testing.T) {
	c := newCensus(0)
	takeCensus(c, "1 0 mpirun", "2 1 solver PMI_RANK=0", "3 1 solver PMI_RANK=1")
	if got := takeCensus(c, "1 0 mpirun", "2 1 solver PMI_RANK=0", "3 1 solver"); got != "[2:0 3:1]" {
		t.Errorf("the ranks are %s", got)
	}
}
