package launcher

import (
	"slices"
	"strings"
)

var wrappers = []string{
	"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "env", "time", "timeout", "nice", "nohup", "stdbuf", "setsid",
	"numactl", "taskset", "uv", "conda", "pixi", "poetry", "nsys", "starter", "starter-suid", "appinit", "sinit",
	"tee",
}

// IsWrapper reports whether a process of this name is one that people put between a launcher and a rank.
func IsWrapper(processName string) bool {
	return slices.Contains(wrappers, processName) || strings.HasSuffix(processName, ".sh")
}
