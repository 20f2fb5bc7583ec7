package cluster

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/guard"
)

// AgentFlag marks an agent that we have put into a command. Without a contact it only runs its command.
const AgentFlag = "agent"

// insertedAgent is the shell script that we put before a task. $0 is our binary, and $@ the task's command.
// Like Slurm, the script looks in the working directory for a program that is not on PATH. The command runs
// alone where our binary is missing or cannot run, as in a container or on another architecture.
const insertedAgent = `command -v -- "$1" >/dev/null || [ "${1#/}" != "$1" ] || [ ! -f "$1" ] || set -- ./"$@"; ` +
	`"$0" --version </dev/null >/dev/null 2>&1 && exec "$0" run --` + AgentFlag + ` -- "$@"; ` +
	`[ "$SLURM_PROCID $STEPWATCH_ATTEMPT" != "0 1" ] || echo "stepwatch: warning: the tasks cannot run $0, so ` + withoutAgents +
	`; make that file visible to them" >&2; exec "$@"`

// withoutAgents says what is lost if the tasks have no agents.
const withoutAgents = "their stacks and GPUs are not watched, and a stall may go unnoticed"

// srun is a command line of srun.
type srun struct {
	words []string
	// program is the index of the tasks' command, or 0 if we cannot be sure where that command begins.
	program int
	// options has the values by long name, from the command line and from the environment.
	options map[string]string
	// unknown is the option that has kept us from finding the program.
	unknown string
	// siteOptions means that an option is not one of Slurm's own.
	siteOptions bool
}

// parseSrun returns nil for another command.
func parseSrun(words []string) *srun {
	if filepath.Base(words[0]) != "srun" {
		return nil
	}
	s := &srun{words: words, options: map[string]string{}}
	for _, entry := range srunVariables {
		value, set := os.LookupEnv(entry.variable)
		if set {
			s.options[entry.option] = value
		}
	}
	rest := words[1:]
	for len(rest) > 0 && strings.HasPrefix(rest[0], "-") && rest[0] != "-" {
		if rest[0] == "--" {
			rest = rest[1:]
			break
		}
		option, sure := s.readOption(rest[0])
		if !sure {
			s.unknown = rest[0]
			return s
		}
		rest = rest[1:]
		if option != "" && len(rest) > 0 {
			s.options[option] = rest[0]
			rest = rest[1:]
		}
	}
	if len(rest) > 0 {
		s.program = len(words) - len(rest)
	}
	return s
}

// readOption parses one argument that starts with a dash. needsValue names the option that takes the next argument
// as its value, if any. sure is false if we cannot tell whether the next argument is a value.
func (s *srun) readOption(word string) (needsValue string, sure bool) {
	long, isLong := strings.CutPrefix(word, "--")
	if !isLong {
		return s.readLetters(word[1:])
	}
	name, value, attached := strings.Cut(long, "=")
	option := srunOption(name)
	// A single word that looks like an abbreviation, such as --prof, could equally be a site's own option.
	known := option == name || option != "" && strings.Contains(name, "-")
	s.siteOptions = s.siteOptions || !known
	if option != "" {
		s.options[option] = value
	}
	if !attached && slices.Contains(srunValued, option) {
		return option, known
	}
	return "", known || attached
}

// readLetters is readOption for a word such as -luN2.
func (s *srun) readLetters(letters string) (needsValue string, sure bool) {
	for i := range len(letters) {
		option, known := srunLetters[letters[i]]
		if !known {
			return "", false
		}
		value := letters[i+1:]
		valued := slices.Contains(srunValued, option)
		if valued && value == "" {
			return option, true
		}
		if valued || strings.IndexByte(lettersWithOptionalValue, letters[i]) >= 0 {
			s.options[option] = value
			return "", true
		}
		s.options[option] = ""
	}
	return "", true
}

func (s *srun) has(options ...string) bool {
	return slices.ContainsFunc(options, func(option string) bool {
		_, set := s.options[option]
		return set
	})
}

func (s *srun) heterogeneous() bool { return slices.Contains(s.words, ":") }

// namesStepwatch reports whether the user has put an agent before the tasks.
func (s *srun) namesStepwatch(self string) bool {
	words := s.words[max(s.program, 1):]
	for i, word := range words {
		// An agent is followed by its command, which tells it from an argument such as "--out runs/stepwatch".
		hasCommand := i+1 < len(words) && !strings.HasPrefix(word, "-")
		isAgent := strings.HasSuffix(word, "stepwatch") || word == self
		if isAgent && hasCommand || strings.Contains(word, "stepwatch ") {
			return true
		}
	}
	return false
}

// fileNamesStepwatch reports whether the user has put agents into the file of --multi-prog.
func (s *srun) fileNamesStepwatch() bool {
	if !s.has("multi-prog") || s.program == 0 {
		return false
	}
	return guard.WithTimeout(time.Second, false, func() bool {
		commands, _ := os.ReadFile(s.words[s.program])
		return strings.Contains(string(commands), "stepwatch ")
	})
}

// exportsContact reports whether the tasks get the variable by which their agents find us.
func (s *srun) exportsContact() bool {
	if !s.has("export") {
		return true
	}
	return slices.ContainsFunc(strings.Split(s.options["export"], ","), func(name string) bool {
		return strings.EqualFold(name, "ALL") || name == ContactVariable
	})
}

// obstacle says why we cannot put an agent before the tasks, and what the user can do. Both are empty if we can.
func (s *srun) obstacle() (reason, remedy string) {
	const spellOut = "write stepwatch before the tasks' command too"
	switch {
	case s.unknown != "":
		return "stepwatch cannot tell whether the option " + s.unknown + " takes a value", spellOut
	case s.heterogeneous():
		return "it has several components", "write stepwatch before the command of each"
	case s.has("multi-prog"):
		return "--multi-prog takes its commands from a file", "write stepwatch before each command in that file"
	case s.has("bcast"):
		return "--bcast would copy the wrong program", "copy yours with sbcast, and leave --bcast out"
	case !s.exportsContact():
		return "--export keeps our variables from the tasks", "use --export=ALL"
	case s.has("container"):
		return "its container may have no shell", spellOut
	case s.has("pty", "async"):
		return "its tasks have a terminal or outlive srun", spellOut
	}
	return "", ""
}

// startsNothing is true for a line such as "srun --help".
func (s *srun) startsNothing() bool {
	return s.program == 0 && s.unknown == "" || s.has("help", "usage", "version", "test-only")
}

// takesAgent reports whether we put an agent before each task.
func (s *srun) takesAgent(self string) bool {
	reason, _ := s.obstacle()
	return reason == "" && self != "" && !s.startsNothing() && !s.namesStepwatch(self)
}

// warning tells the user why the tasks get no agents. It is empty if there is nothing to tell.
func (s *srun) warning(self string) string {
	reason, remedy := s.obstacle()
	if reason == "" || s.startsNothing() || s.namesStepwatch(self) || s.fileNamesStepwatch() {
		return ""
	}
	return fmt.Sprintf("warning: srun runs unchanged, because %s. Its tasks have no agents, so %s; %s", reason, withoutAgents, remedy)
}

// nodes returns how many nodes the Slurm step needs. It returns 0 if that is unknown, or if the user has chosen
// the nodes.
func (s *srun) nodes() int {
	if s.program == 0 || s.heterogeneous() || s.has("nodelist", "nodefile", "relative", "exclude") {
		return 0
	}
	least, _, _ := strings.Cut(s.options["nodes"], "-")
	count, _ := strconv.Atoi(least)
	return count
}

// command returns the line without the excluded nodes, and with an agent before each task if that is safe.
func (s *srun) command(self string, excluded []string) []string {
	line := slices.Clone(s.words)
	if s.takesAgent(self) {
		line = slices.Insert(line, s.program, append(s.shell(), "-c", insertedAgent, self)...)
	}
	if len(excluded) > 0 {
		line = slices.Insert(line, 1, "--exclude="+strings.Join(excluded, ","))
	}
	return line
}

// variables returns what srun's environment needs, so that a new job is named after its program and not our shell.
func (s *srun) variables(self string) []string {
	if !s.takesAgent(self) || s.has("job-name") || os.Getenv("SLURM_JOB_ID") != "" {
		return nil
	}
	return []string{"SLURM_JOB_NAME=" + filepath.Base(s.words[s.program])}
}

var killedTasks = regexp.MustCompile(`^srun: error: \S+: tasks? ([\d,-]+): (?:Killed|Out Of Memory)`)

// reportsKilledTask reports whether srun's output says that a task was killed.
func reportsKilledTask(output []string, task int) bool {
	for _, line := range output {
		match := killedTasks.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		for span := range strings.SplitSeq(match[1], ",") {
			bounds := strings.Split(span, "-")
			first, _ := strconv.Atoi(bounds[0])
			last, _ := strconv.Atoi(bounds[len(bounds)-1])
			if first <= task && task <= last {
				return true
			}
		}
	}
	return false
}

var shellVariable = regexp.MustCompile(`^[A-Za-z_]\w*=`)

// shell returns the shell for insertedAgent. Debian's sh drops variables with unusual names, among them bash's
// exported functions, such as "module". bash keeps them, but a container may have no bash.
func (s *srun) shell() []string {
	unusual := slices.ContainsFunc(os.Environ(), func(entry string) bool { return !shellVariable.MatchString(entry) })
	mayUseContainer := s.siteOptions || slices.ContainsFunc(slices.Collect(maps.Keys(s.options)), func(option string) bool {
		return strings.HasPrefix(option, "container-")
	})
	_, err := os.Stat("/bin/bash")
	if !unusual || mayUseContainer || err != nil {
		return []string{"/bin/sh"}
	}
	return []string{"/bin/bash", "-p"} // -p keeps bash from running $BASH_ENV
}
