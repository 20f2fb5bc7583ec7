package launcher

import (
	"slices"
	"strings"
	"testing"
)

// withMount returns what becomes of a line of srun when stepwatch is at a path. AGENT stands for the inserted words,
// and OURS for the mount of the binary. The variables that stepwatch adds follow the user's own.
func withMount(line, binary string) string {
	parsed, variables := parseLine(line)
	command := parsed.(srunCommand)
	command.host.Stepwatch = binary
	command.host.Environ = append(command.host.Environ, "SLURM_JOB_ID=1")
	args, added := command.ForAttempt(nil)
	names := strings.NewReplacer(strings.Join(command.agentArgs(), " "), "AGENT", pyxisMount(binary), "OURS")
	return names.Replace(strings.Join(slices.Concat(variables, added, args), " "))
}

func TestStepwatchIsMountedIntoPyxisContainers(t *testing.T) {
	const (
		image  = "srun --container-image=x "
		ours   = "srun --container-mounts=OURS "
		salloc = "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_"
	)
	longMounts := "PYXIS_CONTAINER_MOUNTS=/" + strings.Repeat("a", 4000) + " "
	for _, c := range []struct{ line, want string }{
		{image + "./a", ours + "--container-image=x AGENT ./a"},
		{"srun --container-im x -- ./a", ours + "--container-im x -- AGENT ./a"},
		{"srun --container-name=n ./a", ours + "--container-name=n AGENT ./a"},
		{image + "--container-unshare ipc ./a", ours + "--container-image=x --container-unshare ipc AGENT ./a"},
		{image + "./a --container-mounts=/a", ours + "--container-image=x AGENT ./a --container-mounts=/a"},

		// The user's own list is extended where it stands.
		{image + "--container-mounts=/a:/b,/c ./a", image + "--container-mounts=OURS,/a:/b,/c AGENT ./a"},
		{image + "--container-mounts /a ./a", image + "--container-mounts OURS,/a AGENT ./a"},
		{
			image + "--container-mounts /a --container-mounts=/b ./a",
			image + "--container-mounts /a --container-mounts=OURS,/b AGENT ./a",
		},
		{
			"PYXIS_CONTAINER_MOUNTS=/a " + image + "./a",
			"PYXIS_CONTAINER_MOUNTS=/a PYXIS_CONTAINER_MOUNTS=OURS,/a " + image + "AGENT ./a",
		},
		{
			"PYXIS_CONTAINER_MOUNTS=/a " + image + "--container-mounts=/b ./a",
			"PYXIS_CONTAINER_MOUNTS=/a " + image + "--container-mounts=OURS,/b AGENT ./a",
		},
		{
			salloc + "image=x " + salloc + "mounts=/a srun ./a",
			salloc + "image=x " + salloc + "mounts=/a " + salloc + "mounts=OURS,/a srun AGENT ./a",
		},

		// A line without an option of pyxis gets none.
		{"srun ./a", "srun AGENT ./a"},
		{"PYXIS_CONTAINER_IMAGE=x srun ./a", "PYXIS_CONTAINER_IMAGE=x PYXIS_CONTAINER_MOUNTS=OURS srun AGENT ./a"},
		{"PYXIS_CONTAINER_NAME=n srun ./a", "PYXIS_CONTAINER_NAME=n PYXIS_CONTAINER_MOUNTS=OURS srun AGENT ./a"},

		// The user has written the agent.
		{image + "stepwatch ./a", ours + "--container-image=x AGENT stepwatch ./a"},
		{image + "env A=1 stepwatch ./a", ours + "--container-image=x env A=1 stepwatch ./a"},

		// The mount would be useless, or might cost the user's own mounts.
		{"srun --container-mounts=/a ./a", "srun --container-mounts=/a AGENT ./a"},
		{"srun --container-name=n:exec ./a", "srun --container-name=n:exec AGENT ./a"},
		{image + "--site-switch --container-mounts=/a ./a", image + "--site-switch --container-mounts=/a ./a"},
		{image + "./a : ./b", image + "./a : ./b"},
		{
			image + "--export=ALL,PYXIS_CONTAINER_MOUNTS=/a ./a",
			image + "--export=ALL,PYXIS_CONTAINER_MOUNTS=/a AGENT ./a",
		},
		{longMounts + image + "./a", longMounts + image + "AGENT ./a"},
	} {
		if got := withMount(c.line, "/opt/bin/stepwatch"); got != c.want {
			t.Errorf("%q becomes\n%q, want\n%q", c.line, got, c.want)
		}
	}
}

func TestAPathThatPyxisWouldMisreadIsNotMounted(t *testing.T) {
	for _, folder := range []string{"a,b", "a:b", "a b", "$a", `a"b`, "a`b", `a\b`, "a\nb"} {
		got := withMount("srun --container-image=x ./a", "/"+folder+"/stepwatch")
		if got != "srun --container-image=x AGENT ./a" {
			t.Errorf("with stepwatch in %q the line becomes %q", folder, got)
		}
	}
}
