package cluster

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"stepwatch/launcher"
)

// useEnvironment replaces the test's environment with entries of the form NAME=value, separated by spaces.
func useEnvironment(t *testing.T, entries string) {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		t.Setenv(name, "")
	}
	for entry := range strings.FieldsSeq(entries) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
}

const secondOfFourTasks = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 "

func TestFindRole(t *testing.T) {
	cases := []struct {
		name        string
		environment string
		nodes       int
		address     string
		want        Role
	}{
		{name: "alone", want: Role{Size: 1}},
		{name: "a task of srun", environment: secondOfFourTasks, want: Role{Index: 1, Size: 4, Peers: true}},
		{
			name:        "a task of a step on one node",
			environment: secondOfFourTasks + "SLURM_STEP_NUM_NODES=1",
			want:        Role{Index: 1, Size: 4, Peers: true, AllOnThisNode: true},
		},
		{name: "a task that stands alone", environment: secondOfFourTasks, nodes: 1, want: Role{Size: 1}},
		{name: "an interactive shell", environment: secondOfFourTasks + "SLURM_PTY_PORT=1", want: Role{Size: 1}},
		{
			name:        "an inner agent",
			environment: secondOfFourTasks + launcher.ContactVariable + `={"attempt":2}`,
			want:        Role{Index: 1, Size: 4, Outer: &Contact{Attempt: 2}},
		},
		{
			name:        "a rank of mpirun",
			environment: "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
			want:        Role{Index: 1, Size: 1, CannotRestartReason: launcher.CannotRestartMPI("mpirun")},
		},
		{
			name:        "a pod",
			environment: "JOB_COMPLETION_INDEX=2",
			nodes:       3,
			address:     "pod0:7000",
			want:        Role{Index: 2, Size: 3, Peers: true, Address: "pod0:7000"},
		},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			useEnvironment(t, c.environment)
			got, err := FindRole(c.nodes, -1, c.address)
			got.ContactKey = ""
			if err != nil || !reflect.DeepEqual(got, c.want) {
				t.Errorf("got %+v and %v, want %+v", got, err, c.want)
			}
		})
	}
}

func TestFindRoleSaysWhatIsWrong(t *testing.T) {
	cases := []struct {
		environment string
		nodes       int
		nodeRank    int
		want        string
	}{
		{nodes: 2, nodeRank: -1, want: "needs a --node-rank from 0 to 1"},
		{nodes: 2, nodeRank: 2, want: "needs a --node-rank from 0 to 1"},
		{nodes: 2, nodeRank: 1, want: "needs --leader"},
		{environment: SecretVariable + "=short", want: "too short"},
		{environment: secondOfFourTasks + launcher.ContactVariable + "=[", want: "the same version"},
	}
	for _, c := range cases {
		t.Run(c.want, func(t *testing.T) {
			useEnvironment(t, c.environment)
			_, err := FindRole(c.nodes, c.nodeRank, "")
			if err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("the error is %v", err)
			}
		})
	}
}
