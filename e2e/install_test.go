package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// runInCheckout runs a bash script in the checkout, with the user, the Go and the package index of whoever started
// the tests. $OUT names the home. It returns the script's output.
func (h *home) runInCheckout(script string) string {
	h.t.Helper()
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir = ".."
	cmd.Env = append(os.Environ(), "OUT="+h.dir, "TOOLS="+toolsDir)
	output, err := cmd.CombinedOutput()
	if err != nil {
		h.t.Fatalf("%v\n%s", err, output)
	}
	return string(output)
}

// wantWorkingVenv tries the stepwatch that is installed in the home's "venv". Neither the checkout nor Go is on PATH.
func (h *home) wantWorkingVenv() {
	h.t.Helper()
	h.withEnv("PATH=" + h.path("venv/bin") + ":/usr/bin:/bin")
	matches(h.t, h.run(0, "demo").stdout.String(), `the weights equal those of an unbroken run`)
	h.shell(0, `
		python -c 'import stepwatch; stepwatch.beat()' &&
		ls venv/lib/*/site-packages/stepwatch/py.typed venv/share/man/man1/stepwatch.1`)

	// The hook survives whatever a wrapper does to PYTHONPATH, and loads only once and only under a supervisor.
	h.write("hooks.py", `import sys; print(sum(type(finder).__name__ == "ImportWatcher" for finder in sys.meta_path))`)
	for command, want := range map[string]string{
		"stepwatch python hooks.py":                                      "1\n",
		"stepwatch env PYTHONPATH=. python hooks.py":                     "1\n",
		"stepwatch python -I hooks.py":                                   "1\n",
		`stepwatch sh -c 'PYTHONPATH=${PYTHONPATH:-$0} python hooks.py'`: "1\n",
		"stepwatch --no-inject python hooks.py":                          "0\n",
		"python hooks.py":                                                "0\n",
		"python -X importtime -c pass 2>&1 | grep -c stepwatch || true":  "0\n",
	} {
		equal(h.t, "the output of "+command, h.shell(0, command).stdout.String(), want)
	}
}

func TestPackages(t *testing.T) {
	h := slowTest(t)
	needProgram(t, "micromamba")
	needProgram(t, "rpm")
	listing := h.runInCheckout(`
		scripts/dist.sh $OUT amd64
		cd $OUT
		$TOOLS/python3.9/bin/python3 -m venv venv
		venv/bin/pip install --no-index *-manylinux_2_28_x86_64.whl
		dpkg-deb --contents *.deb
		rpm -qlvp *.rpm
		tar -tvzf *.tar.gz`)
	// The .deb, the .rpm and the tarball must each have these files.
	for _, file := range []string{
		`(?m)^-rwxr-xr-x .*/bin/stepwatch$`,
		`/share/man/man1/stepwatch.1\n`,
		`/include/stepwatch.h\n`,
		`/_stepwatch\n`,
	} {
		equal(t, "the number of packages with "+file, len(regexp.MustCompile(file).FindAllString(listing, -1)), 3)
	}
	h.wantWorkingVenv()
}

func TestInstallFromGit(t *testing.T) {
	h := slowTest(t)
	// The repository is made from the working tree, so that the test covers what is about to be committed.
	h.runInCheckout(`
		mkdir $OUT/source
		git ls-files --cached --others --exclude-standard |
			tar -c --ignore-failed-read -T - |
			tar -x --no-same-owner -C $OUT/source
		cd $OUT/source
		git init -q
		git add .
		git -c user.name=test -c user.email=test@localhost commit -qm test
		cd ..
		$TOOLS/python3.12/bin/python3 -m venv venv
		venv/bin/pip install git+file://$OUT/source
		rm -rf source`)
	h.wantWorkingVenv()
}

func TestCompletionsAndManual(t *testing.T) {
	h := quickTest(t)
	needProgram(t, "fish")
	needProgram(t, "zsh")
	for _, c := range []struct{ shell, script, want string }{
		{
			shell: "bash",
			script: `
				source <(stepwatch completion bash)
				COMP_WORDS=(stepwatch --ki) COMP_CWORD=1
				_stepwatch
				echo "${COMPREPLY[@]}"`,
			want: `^--kill-after\n$`,
		},
		{
			shell: "bash",
			script: `
				source <(stepwatch completion bash)
				COMP_WORDS=(stepwatch status --w) COMP_CWORD=2
				_stepwatch
				echo "${COMPREPLY[@]}"`,
			want: `^--watch\n$`,
		},
		{
			shell: "fish",
			script: `
				stepwatch completion fish | source
				complete -C 'stepwatch report --ht'`,
			want: `^--html\t`,
		},
		{
			shell: "zsh",
			script: `
				autoload compinit
				compinit -uD
				source <(stepwatch completion zsh)
				compadd() { echo $@ }
				words=(stepwatch nodes -) PREFIX=-
				$_comps[stepwatch]`,
			want: `--exclude-list\n$`,
		},
		{
			shell:  "sh",
			script: `stepwatch --man | LANG=C man --warnings -l -`,
			want:   `(?s)STEPWATCH\(1\).*--max-restarts N\n +stop after N`,
		},
		{shell: "sh", script: "stepwatch --version", want: `^stepwatch \d+\.\d+\.\d+`},
	} {
		j := h.command(c.shell, "-c", c.script).start().wantExit(0)
		matches(t, j.stdout.String(), c.want)
		equal(t, "stderr", j.stderr.String(), "")
	}
	matches(t, h.run(125, "--timout", "5", "true").stderr.String(), `did you mean --timeout\?`)
}

func TestManualMatchesTheProgram(t *testing.T) {
	help := quickTest(t).run(0, "run", "--help").stdout.String()
	equal(t, "whether the help fits two screens", strings.Count(help, "\n") <= 80, true)
	reference, err := os.ReadFile("../docs/cli.md")
	must(t, err)
	for _, match := range regexp.MustCompile(`(?m)^  (--\S+)`).FindAllStringSubmatch(help, -1) {
		flag := match[1]
		equal(t, "whether "+flag+" is in the manual", strings.Contains(string(reference), "| `"+flag+"` |"), true)
	}
}
