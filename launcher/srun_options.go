package launcher

import (
	"slices"
	"strings"
)

// These are the options of srun in Slurm 20.02 to 26.05, and of the container plugin pyxis. srun reads them
// with getopt_long. An option with an optional value is a switch here, since that value must be attached.
var (
	srunOptionsWithValue = strings.Fields(`
		accel-bind account acctg-freq autocomplete bb bbf bcast-exclude begin chdir cluster cluster-constraint
		clusters comment constraint container container-id container-type context core-spec cores-per-socket
		cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution epilog
		error exclude export extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket
		gpus-per-task gres gres-flags het-group hint ignore-signals input job-name jobid licenses mail-type
		mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus mpi msg-timeout network nodefile
		nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres
		open-mode output pack-group partition power prefer priority profile prolog qos relative reservation
		resources segment signal slurmd-debug sockets-per-node switches task-epilog task-prolog tasks-per-node
		thread-spec threads threads-per-core time time-min tmp treewidth tres-bind tres-per-task uid wait wckey

		container-env container-image container-mounts container-name container-save container-unshare
		container-workdir`)

	srunSwitches = strings.Fields(`
		async bcast compress consolidate-segments contiguous debugger-test disable-status exact exclusive
		external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog nice no-allocate no-kill
		oom-kill-step overcommit overlap oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt
		reboot resv-ports send-libs spread-job spread-segments stepmgr test-only unbuffered usage use-min-nodes
		verbose version wait-for-children whole x11

		container-entrypoint container-entrypoint-log container-mount-home container-readonly container-remap-root
		container-writable no-container-entrypoint no-container-mount-home no-container-remap-root`)

	srunShortOptions = map[byte]string{
		'A': "account", 'b': "begin", 'B': "extra-node-info", 'c': "cpus-per-task", 'C': "constraint",
		'd': "dependency", 'D': "chdir", 'e': "error", 'E': "preserve-env", 'F': "nodefile",
		'G': "gpus", 'h': "help", 'H': "hold", 'i': "input", 'I': "immediate",
		'J': "job-name", 'k': "no-kill", 'K': "kill-on-bad-exit", 'l': "label", 'L': "licenses",
		'm': "distribution", 'M': "clusters", 'n': "ntasks", 'N': "nodes", 'o': "output",
		'O': "overcommit", 'p': "partition", 'q': "qos", 'Q': "quiet", 'r': "relative",
		's': "oversubscribe", 'S': "core-spec", 't': "time", 'T': "threads", 'u': "unbuffered",
		'v': "verbose", 'V': "version", 'w': "nodelist", 'W': "wait", 'x': "exclude",
		'X': "disable-status", 'Z': "no-allocate",
	}

	// srunVariables are the variables that set an option which matters here. The last one that is set wins.
	srunVariables = []struct{ variable, option string }{
		{"SLURM_BCAST", "bcast"},
		{"SLURM_SRUN_MULTI", "multi-prog"},
		{"SRUN_CONTAINER", "container"},
		{"PYXIS_CONTAINER_IMAGE", "container-image"},
		{"PYXIS_CONTAINER_NAME", "container-name"},
		{"SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_image", "container-image"},
		{"SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_name", "container-name"},
		{"SLURM_EXPORT_ENV", "export"},
		{"SRUN_EXPORT_ENV", "export"},
		{"SLURM_JOB_NAME", "job-name"},
	}
)

// srunShortOptionsWithOptionalValue take the rest of their word as a value.
const srunShortOptionsWithOptionalValue = "IkK"

// expandSrunOption returns the option that a name or its abbreviation stands for. It returns "" if the name is
// unknown or ambiguous.
func expandSrunOption(name string) string {
	var candidates []string
	for _, option := range slices.Concat(srunOptionsWithValue, srunSwitches) {
		if option == name {
			return option
		}
		if strings.HasPrefix(option, name) {
			candidates = append(candidates, option)
		}
	}
	if len(candidates) != 1 {
		return ""
	}
	return candidates[0]
}
