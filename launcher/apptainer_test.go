package launcher

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

var testNeeds = ContainerNeeds{
	Folder:     "/dev/shm/private",
	Variables:  []string{"STEPWATCH_SOCKET=/dev/shm/private/beat"},
	PythonPath: []string{"/dev/shm/private/inject"},
}

func TestThroughApptainer(t *testing.T) {
	const bind = "--bind /dev/shm/private:/.stepwatch"
	for _, test := range []struct{ line, environ, want string }{
		{"apptainer exec a.sif python t.py", "", "apptainer exec a.sif SHELL python t.py"},
		{"singularity -q exec --nv -eB /a a.sif t.py -C", "", "singularity -q exec --nv -eB /a a.sif SHELL t.py -C"},
		{"apptainer exec -B/c --env=A=1 -- a.sif t.py", "", "apptainer exec -B/c --env=A=1 -- a.sif SHELL t.py"},
		{"apptainer exec -C a.sif t.py", "", "apptainer exec " + bind + " -C a.sif SHELL t.py"},
		{"apptainer exec a.sif t.py", "APPTAINER_COMPAT=1", "apptainer exec " + bind + " a.sif SHELL t.py"},
		{"apptainer exec --contain=false a.sif t.py", "", "apptainer exec --contain=false a.sif SHELL t.py"},
		{"apptainer exec -Cw box t.py", "", "apptainer exec -Cw box SHELL t.py"},
		{"apptainer exec -C instance://a t.py", "", "apptainer exec -C instance://a SHELL t.py"},
		{"apptainer run a.sif --lr 3", "", "apptainer exec a.sif SHELL /.singularity.d/runscript --lr 3"},
		{"apptainer run --app b a.sif", "", "apptainer exec --app b a.sif SHELL /scif/apps/b/scif/runscript"},
		// These lines stay as they are.
		{line: "apptainer exec --site-option value a.sif t.py"},
		{line: "apptainer exec a.sif"},
		{line: "apptainer exec --bind"},
		{line: "apptainer shell a.sif"},
		{line: "apptainer pull docker://image"},
		{line: "singularity run --oci a.sif"},
		{line: "apptainer"},
	} {
		environ := strings.Fields(test.environ)
		args := ThroughApptainer(strings.Fields(test.line), environ, testNeeds)
		if again := ThroughApptainer(args, environ, testNeeds); !slices.Equal(again, args) {
			t.Errorf("%s is rewritten a second time, to %q", test.line, again)
		}
		if shell := slices.Index(args, "/bin/sh"); shell >= 0 {
			args = slices.Replace(args, shell, shell+4, "SHELL")
		}
		want := test.want
		if want == "" {
			want = test.line
		}
		if got := strings.Join(args, " "); got != want {
			t.Errorf("%s becomes\n%s, want\n%s", test.line, got, want)
		}
	}
}

func TestScriptInAContainerExtendsItsPythonPath(t *testing.T) {
	needs := ContainerNeeds{Variables: []string{"STEPWATCH_SOCKET=/it's $a/beat"}, PythonPath: []string{"/it's $a/*"}}
	needs.DefaultPythonPath = []string{"default"}
	for _, test := range []struct{ before, want string }{
		{"", "/it's $a/*:default"},
		{"/opt/my code", "/it's $a/*:/opt/my code"},
		{"src:/it's $a/*", "src:/it's $a/*"},
	} {
		shell := exec.Command("/bin/sh", "-c", needs.script(), "sh", "printenv", "STEPWATCH_SOCKET", "PYTHONPATH")
		shell.Env = []string{"PYTHONPATH=" + test.before}
		got, err := shell.Output()
		if want := "/it's $a/beat\n" + test.want + "\n"; err != nil || string(got) != want {
			t.Errorf("with %q the job gets %q (%v), want %q", test.before, got, err, want)
		}
	}
}
