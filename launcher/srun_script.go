package launcher

// This file has the shell scripts that stepwatch puts before a task of srun. They set no variable, since the task would
// inherit the change.

import (
	"os"
	"slices"
	"strings"

	"stepwatch/internal/lazy"
)

const effectOfNoAgents = "their stacks and GPUs are not watched, and a stall may go unnoticed"

// searchWorkDir looks in the working directory for a program that is not on PATH, as Slurm does.
const searchWorkDir = `command -v -- "$1" >/dev/null || [ "${1#/}" != "$1" ] || [ ! -f "$1" ] || set -- ./"$@"`

// agentArgs returns the words that go before the tasks' command. In the script, $0 is the stepwatch binary, and $@ the
// task's command.
func (c srunCommand) agentArgs() []string {
	script := c.agentScript()
	if c.userWroteAgent() {
		script = mountedAgentScript()
	}
	return append(c.shell(), "-c", script, c.host.Stepwatch)
}

// agentScript runs the task under an agent. Where the binary is missing or cannot run, as on another architecture, the
// task runs alone, and the first task warns of that.
func (c srunCommand) agentScript() string {
	binaries := []string{`"$0"`}
	if c.line.usesPyxis() {
		binaries = []string{pyxisBinary, `"$0"`}
	}
	statements := []string{searchWorkDir}
	for _, binary := range binaries {
		runs := binary + ` --version </dev/null >/dev/null 2>&1`
		statements = append(statements, runs+` && exec `+binary+` run --`+AgentFlag+` -- "$@"`)
	}
	statements = append(statements, `[ "$SLURM_PROCID $STEPWATCH_ATTEMPT" = "0 1" ] || exec "$@"`)
	const remedyForUnusableBinary = "use a build of stepwatch for their CPU architecture and their glibc, " +
		"or a newer image. The released packages need glibc 2.28"
	exists := `[ -e ` + strings.Join(binaries, ` ] || [ -e `) + ` ]`
	warning := `if ` + exists + `; then ` + noAgentWarningScript("cannot run", remedyForUnusableBinary) +
		`; else ` + noAgentWarningScript("cannot find", c.remedyForMissingBinary()) + `; fi`
	return strings.Join(append(statements, warning, `exec "$@"`), "; ")
}

func noAgentWarningScript(problem, remedy string) string {
	return `echo "stepwatch: warning: the tasks ` + problem + ` $0, so ` + effectOfNoAgents + `; ` + remedy + `" >&2`
}

// mountedAgentScript runs a task that begins with the user's own "stepwatch". If the container has no such program, the
// mounted binary takes its place.
func mountedAgentScript() string {
	replace := `command -v -- "$1" >/dev/null || [ ! -x ` + pyxisBinary + ` ] || ` +
		`{ shift; set -- ` + pyxisBinary + ` "$@"; }`
	return searchWorkDir + "; " + replace + `; exec "$@"`
}

var shellVariable = lazy.Compile(`^[A-Za-z_]\w*=`)

// shell returns the shell for the scripts. Debian's sh drops variables with unusual names, among them bash's exported
// functions, such as "module". bash keeps those variables, but a container may have no bash.
func (c srunCommand) shell() []string {
	hasUnusualName := slices.ContainsFunc(c.host.Environ, func(entry string) bool {
		return !shellVariable.Matches(entry)
	})
	_, err := os.Stat("/bin/bash")
	if !hasUnusualName || c.line.mayUseContainer() || err != nil {
		return []string{"/bin/sh"}
	}
	return []string{"/bin/bash", "-p"} // -p keeps bash from running $BASH_ENV.
}
