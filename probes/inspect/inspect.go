// Package inspect runs the probes that can hang or crash, each with a deadline, so that stepwatch itself goes on.
//
// A probe that calls a driver, a file system or a parser of foreign data runs in a child process. Such a probe has
// two halves in one file: an exported function for the parent, and the child's main function, which Roles lists.
// child.go says how the halves talk. A plain read of /proc runs on a goroutine of an Inspector instead.
//
// Begin with Survey in gpus.go for a probe in a child, and with readEach in inspector.go for the other kind.
package inspect

// The names of the children, as ps shows them.
const (
	stacksRole    = "sw-stacks"
	surveyRole    = "sw-nvml"
	watchRole     = "sw-watch"
	cudaProbeRole = "sw-cuda"
	hostRole      = "sw-host"
)

// Roles holds the main functions of the children, by their argv[0].
var Roles = map[string]func() error{
	stacksRole:    stacksMain,
	surveyRole:    surveyMain,
	watchRole:     watchMain,
	cudaProbeRole: cudaProbeMain,
	hostRole:      hostMain,
}
