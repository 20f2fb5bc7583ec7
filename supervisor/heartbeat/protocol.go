// Package heartbeat serves the Unix socket on which a job's processes report their progress. Such a process is a
// client. docs/protocol.md describes the protocol and its limits.
//
// A client sends lines of text (lines.go), or hands over a page of shared memory and writes to that page (page.go).
// Either way the client only overwrites its own state in the Server. Nothing is queued, so no client can delay
// another client or make the supervisor's memory grow.
//
// Begin with Listen and Server.Poll, which returns what has changed. Server.Clients says which processes have
// connected and how they have ended. Server.Ask puts a question to the Python clients, and Server.PageStates reads
// what those clients have published without being asked.
package heartbeat

import (
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"stepwatch/internal/secret"
)

// SocketVariable is the variable in the job's environment that holds the socket's path.
const SocketVariable = "STEPWATCH_SOCKET"

const protocolVersion = "1"

// These limits apply to what a client sends. The sizes are in bytes.
const (
	maxLineSize      = 4096
	maxPhaseNameSize = 64
	maxLabelSize     = 300
	maxErrorSize     = 1024
	// rankBits is the number of bits into which every valid rank fits.
	rankBits = 20
	// maxPhaseSeconds keeps a phase's timeout from overflowing a time.Duration.
	maxPhaseSeconds = 1e9
)

// Counter names one of a client's counters. The value of a Counter is the counter's index on a shared page.
type Counter int

const (
	// Beats changes when the job reports a step itself. A client may leave Beats as it is if Step rises.
	Beats Counter = iota
	// Step is the step number that the job has reported last.
	Step
	// Optimizer counts the optimizer steps that the hook has seen.
	Optimizer
	// Batches counts the batches that data loaders have delivered.
	Batches
	// Saves counts both the start and the end of each save, so Saves is odd while a checkpoint is being written.
	Saves
	// Compiles counts both the start and the end of each compilation by torch.compile.
	Compiles
	// Phases counts the changes of phase.
	Phases
	counterCount
)

// counterValues holds a value for each Counter.
type counterValues [counterCount]int64

// counterNamed returns the counter that a "count" line names.
func counterNamed(name string) (counter Counter, known bool) {
	switch name {
	case "optimizer":
		return Optimizer, true
	case "batches":
		return Batches, true
	case "saves":
		return Saves, true
	case "compiles":
		return Compiles, true
	case "phases":
		return Phases, true
	}
	return 0, false
}

// Phase is a named stretch of a job, such as an evaluation. The zero Phase means that the job is in no phase.
type Phase struct {
	Name string
	// Timeout replaces --timeout while the phase lasts. A nil Timeout replaces nothing, and 0 allows any time.
	Timeout *time.Duration
}

// parsePhase parses the arguments of a "phase" line: nothing, a name, or a name and a timeout in seconds.
func parsePhase(arguments string) (phase Phase, valid bool) {
	fields := strings.Fields(arguments)
	if len(fields) == 0 {
		return Phase{}, true
	}
	phase.Name = printable(fields[0], maxPhaseNameSize)
	if len(fields) > 1 {
		seconds, err := strconv.ParseFloat(fields[1], 64)
		if err != nil || seconds < 0 || math.IsNaN(seconds) {
			return Phase{}, false
		}
		phase.Timeout = new(time.Duration(min(seconds, maxPhaseSeconds) * float64(time.Second)))
	}
	return phase, true
}

// line returns the "phase" line that announces the phase, without a newline.
func (p Phase) line() string {
	line := "phase " + strings.Join(strings.Fields(p.Name), "_")
	if p.Name != "" && p.Timeout != nil {
		line += " " + strconv.FormatFloat(p.Timeout.Seconds(), 'f', -1, 64)
	}
	return line
}

// numberOrZero parses a cell of a table, or an argument of a line.
func numberOrZero(text string) int64 {
	number, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0
	}
	return number
}

// printable cuts a client's text to maxSize bytes, and removes the control characters that a terminal would act on.
func printable(text string, maxSize int) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, strings.ToValidUTF8(secret.Cut(text, maxSize), ""))
}
