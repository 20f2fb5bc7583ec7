package launcher

import (
	"slices"
	"strings"
)

var wrappers = []string{
	"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid",
	"numactl", "taskset", "nsys", "tee",
	// These programs run a command in an environment.
	"uv", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "hatch",
	// These are the processes of Apptainer and Singularity above a container's command.
	"starter", "starter-suid", "appinit", "sinit",
}

// IsWrapper reports whether a process of this name is one that people put between a launcher and a rank.
func IsWrapper(processName string) bool {
	return slices.Contains(wrappers, processName) || strings.HasSuffix(processName, ".sh")
}
