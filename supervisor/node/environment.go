package node

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"stepwatch/internal/envlist"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
)

// jobEnvironment returns the environment for an attempt: stepwatch's own, the extra variables, and the variables that
// describe the attempt.
func jobEnvironment(attempt int, restarts bool, extra []string) []string {
	environ := append(proc.EnvironForChildren(), extra...)
	environ = withVariable(environ, "STEPWATCH_ATTEMPT", strconv.Itoa(attempt))
	if restarts {
		return withoutVariable(environ, "STEPWATCH_RESTARTS")
	}
	return withVariable(environ, "STEPWATCH_RESTARTS", "off")
}

// withCollectiveTimeout tells the hook to raise PyTorch's timeouts, unless timeout is 0. It may overwrite environ.
func withCollectiveTimeout(environ []string, timeout time.Duration) []string {
	if timeout == 0 {
		return environ
	}
	return withVariable(environ, "STEPWATCH_COLLECTIVE_TIMEOUT", strconv.FormatInt(int64(timeout/time.Second), 10))
}

// withSavingVariables applies --rescue and --requeue-before to an environment. It may overwrite environ.
func withSavingVariables(environ []string, config *Config) []string {
	environ = withoutVariable(environ, rescueVariable)
	if config.RescuesTrainers {
		environ = withVariable(environ, rescueVariable, "on")
	}
	// The hook delays torchrun's KILL only while a file grows. A rank may finish its step before it writes, so
	// torchrun's timeout is raised too.
	_, isSet := envlist.Lookup(environ, launcher.TorchrunShutdownVariable)
	if config.SavesBeforeTimeLimit && !isSet {
		seconds := max(config.SaveTimeLimit(), launcher.TorchrunShutdownTimeout) / time.Second
		environ = withVariable(environ, launcher.TorchrunShutdownVariable, strconv.FormatInt(int64(seconds), 10))
	}
	return environ
}

// withVariable sets a variable. It may overwrite environ.
func withVariable(environ []string, name, value string) []string {
	return append(withoutVariable(environ, name), name+"="+value)
}

// withoutVariable removes a variable. It may overwrite environ.
func withoutVariable(environ []string, name string) []string {
	return slices.DeleteFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
}
