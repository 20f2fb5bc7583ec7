package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// asBuilder runs a script in the checkout, with the tests' own user, Go and package index.
func (h *home) asBuilder(script string) string {
	h.t.Helper()
	cmd := exec.Command("bash", "-ec", script)
	cmd.Dir, cmd.Env = "..", append(os.Environ(), "OUT="+h.dir, "TOOLS="+toolsDir)
	output, err := cmd.CombinedOutput()
	if err != nil {
		h.t.Fatalf("%v\n%s", err, output)
	}
	return string(output)
}

// tryInstalled uses a venv with nothing of the checkout, and no Go, in reach.
func (h *home) tryInstalled() {
	h.t.Helper()
	h.withEnv("PATH=" + h.path("venv/bin") + ":/usr/bin:/bin")
	matches(h.t, h.run(0, "demo").stdout.String(), `the weights equal those of an unbroken run`)
	h.shell(0, `python -c 'import stepwatch; stepwatch.beat()' && ls venv/lib/*/site-packages/stepwatch/py.typed venv/share/man/man1/stepwatch.1`)
}

func TestPackages(t *testing.T) {
	h := slowTest(t)
	needProgram(t, "micromamba")
	needProgram(t, "rpm")
	listing := h.asBuilder(`scripts/dist.sh $OUT amd64; cd $OUT
		$TOOLS/python3.9/bin/python3 -m venv venv; venv/bin/pip install --no-index *-manylinux_2_28_x86_64.whl
		dpkg-deb --contents *.deb; rpm -qlvp *.rpm; tar -tvzf *.tar.gz`)
	for _, file := range []string{`(?m)^-rwxr-xr-x .*/bin/stepwatch$`, `/share/man/man1/stepwatch.1\n`, `/include/stepwatch.h\n`, `/_stepwatch\n`} {
		equal(t, "the number of packages with "+file, len(regexp.MustCompile(file).FindAllString(listing, -1)), 3)
	}
	h.tryInstalled()
}

func TestInstallFromGit(t *testing.T) {
	h := slowTest(t)
	// The repository is made from the working tree, so that this tests what is about to be committed.
	h.asBuilder(`mkdir $OUT/source; git ls-files --cached --others --exclude-standard | tar -c --ignore-failed-read -T - | tar -x --no-same-owner -C $OUT/source
		cd $OUT/source; git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm test; cd ..
		$TOOLS/python3.12/bin/python3 -m venv venv; venv/bin/pip install git+file://$OUT/source; rm -rf source`)
	h.tryInstalled()
}

func TestCompletionsAndManual(t *testing.T) {
	h := quickTest(t)
	needProgram(t, "fish")
	needProgram(t, "zsh")
	for want, command := range map[string][]string{
		`^--kill-after\n$`: {"bash", "-c", `source <(stepwatch completion bash); COMP_WORDS=(stepwatch --ki) COMP_CWORD=1; _stepwatch; echo "${COMPREPLY[@]}"`},
		`^--watch\n$`:      {"bash", "-c", `source <(stepwatch completion bash); COMP_WORDS=(stepwatch status --w) COMP_CWORD=2; _stepwatch; echo "${COMPREPLY[@]}"`},
		`^--html\t`:        {"fish", "-c", `stepwatch completion fish | source; complete -C 'stepwatch report --ht'`},
		`--exclude-list\n$`: {"zsh", "-c", `autoload compinit; compinit -uD; source <(stepwatch completion zsh)
			compadd() { echo $@ }; words=(stepwatch nodes -) PREFIX=-; $_comps[stepwatch]`},
		`(?s)STEPWATCH\(1\).*--max-restarts N\n +stop after N`: {"sh", "-c", `stepwatch --man | LANG=C man --warnings -l -`},
		`^stepwatch \d+\.\d+\.\d+`:                             {"stepwatch", "--version"},
	} {
		j := h.command(command...).start().wantExit(0)
		matches(t, j.stdout.String(), want)
		equal(t, "stderr", j.stderr.String(), "")
	}
	matches(t, h.run(125, "--timout", "5", "true").stderr.String(), `did you mean --timeout\?`)
}

func TestManualMatchesTheProgram(t *testing.T) {
	help := quickTest(t).run(0, "run", "--help").stdout.String()
	equal(t, "whether the help fits two screens", strings.Count(help, "\n") <= 60, true)
	reference, err := os.ReadFile("../docs/cli.md")
	must(t, err)
	for _, m := range regexp.MustCompile(`(?m)^  (--\S+)`).FindAllStringSubmatch(help, -1) {
		equal(t, "whether "+m[1]+" is in the manual", strings.Contains(string(reference), "| `"+m[1]+"` |"), true)
	}
	pages, _ := filepath.Glob("../docs/*.md")
	for _, page := range append(pages, "../README.md") {
		text, _ := os.ReadFile(page)
		for _, link := range regexp.MustCompile(`\]\(([^)#]+)`).FindAllStringSubmatch(string(text), -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
