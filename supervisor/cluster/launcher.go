package cluster

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// AgentFlag marks an agent that we have put into a command. Without a contact it only runs its command.
const AgentFlag = "agent"

// insertedAgent runs the command alone where our binary is missing, as in a container.
const insertedAgent = `[ -x "$0" ] && exec "$0" run --` + AgentFlag + ` -- "$@"; exec "$@"`

var (
	// srunSwitches are srun's long options that take no separate value, and srunValued its short ones that do.
	srunSwitches = strings.Fields(`bcast compress contiguous disable-status exact exclusive external-launcher get-user-env hold
		immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill overcommit overlap oversubscribe preserve-env
		propagate pty quiet quit-on-interrupt reboot spread-job stepmgr test-only unbuffered use-min-nodes verbose wait-for-children x11
		container-mount-home no-container-mount-home container-remap-root no-container-remap-root container-writable
		container-readonly container-entrypoint no-container-entrypoint`)
	srunValued = "AbBcCdDeGiJLmMnNopqrStTwWx"
)

// srun is a command line of srun.
type srun struct {
	words   []string
	program int // the index of the tasks' command
	// options has the values by long name or by letter.
	options map[string]string
}

// parseSrun returns nil for another command, and for what we cannot be sure of.
func parseSrun(words []string) *srun {
	if filepath.Base(words[0]) != "srun" || slices.Contains(words, ":") {
		return nil
	}
	s := &srun{words: words, options: map[string]string{}, program: 1}
	next := func() string {
		if s.program++; s.program < len(words) {
			return words[s.program]
		}
		return ""
	}
	for ; s.program < len(words) && strings.HasPrefix(words[s.program], "-"); s.program++ {
		word := words[s.program]
		if word == "--" {
			s.program++
			break
		}
		if long, isLong := strings.CutPrefix(word, "--"); isLong {
			name, value, attached := strings.Cut(long, "=")
			if !attached && !slices.ContainsFunc(srunSwitches, func(known string) bool { return strings.HasPrefix(known, name) && (known == name || len(name) > 4) }) {
				value = next()
			}
			s.options[name] = value
		} else if at := strings.IndexAny(word, srunValued); at > 0 {
			if s.options[word[at:at+1]] = word[at+1:]; at == len(word)-1 {
				s.options[word[at:]] = next()
			}
		}
	}
	if s.program >= len(words) || s.has("multi-prog", "bcast", "pty") {
		return nil
	}
	return s
}

func (s *srun) has(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { _, set := s.options[name]; return set })
}

// command returns the line with an agent before each task, and without the excluded nodes.
func (s *srun) command(self string, excluded []string) []string {
	options, tasks := slices.Clone(s.words[:s.program]), s.words[s.program:]
	if options[len(options)-1] == "--" {
		options = options[:len(options)-1]
	}
	if len(excluded) > 0 {
		options = append(options, "--exclude="+strings.Join(excluded, ","))
	}
	if !slices.ContainsFunc(tasks, func(word string) bool { return strings.Contains(word+" ", "stepwatch ") || word == self }) {
		options = append(options, "/bin/sh", "-c", insertedAgent, self)
	}
	return append(options, tasks...)
}

// spansNodes reports whether a command may start processes on other nodes.
func spansNodes(command []string, host string) bool {
	nodes, allocated := number("SLURM_JOB_NUM_NODES")
	if nodes > 1 || allocated && os.Getenv("SLURMD_NODENAME") == "" || !allocated && filepath.Base(command[0]) == "srun" {
		return true
	}
	if !slices.ContainsFunc(command, func(word string) bool {
		name := filepath.Base(word)
		return strings.HasPrefix(name, "mpirun") || strings.HasPrefix(name, "mpiexec")
	}) {
		return false
	}
	for i, word := range command {
		name, value, attached := strings.Cut(strings.TrimLeft(word, "-"), "=")
		if !attached && i+1 < len(command) {
			value = command[i+1]
		}
		switch {
		case word == name:
		case slices.Contains([]string{"hostfile", "machinefile", "f", "rankfile"}, name):
			return true
		case slices.Contains([]string{"H", "host", "hosts"}, name):
			for entry := range strings.SplitSeq(value, ",") {
				if other, _, _ := strings.Cut(entry, ":"); other != host && other != "localhost" && other != "127.0.0.1" {
					return true
				}
			}
		}
	}
	return os.Getenv("PBS_NODEFILE") != "" || os.Getenv("LSB_DJOB_HOSTFILE") != "" || os.Getenv("PE_HOSTFILE") != ""
}

// startsAgents is false for a trainer, which is neither a launcher nor a script. It is not told the job's secret.
func startsAgents(command []string) bool {
	name := filepath.Base(command[0])
	return !strings.HasPrefix(name, "python") && name != "torchrun" && name != "accelerate" && name != "deepspeed"
}
