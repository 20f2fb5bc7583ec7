// Package heartbeat is the Unix socket on which a job's processes report their progress.
// docs/protocol.md describes the lines and the limits.
//
// Nothing is queued. A line only overwrites the state of its connection, and the supervisor polls for
// changes, so no client can hold up another or make us grow.
package heartbeat

import (
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"stepwatch/internal/secret"
)

// SocketVariable names the socket in the job's environment.
const SocketVariable = "STEPWATCH_SOCKET"

// The protocol's version and limits.
const (
	version       = "1"
	maxLine       = 4096
	maxName       = 64
	maxErrorSize  = 1024
	rankBits      = 20
	maxPeers      = 4096
	maxPerProcess = 64
	helloTimeout  = 10 * time.Second
	maxEndingAge  = 5 * time.Second
	// A connection is read at most once per readPause, and then at most readSize bytes.
	readSize  = 32 << 10
	readPause = 5 * time.Millisecond
)

// Counter is one of a client's counters. Its value is its place on a shared page.
type Counter int

// The counters.
const (
	Beats     Counter = iota // changes with an explicit beat, at least if Step alone might not show it
	Step                     // the number given with the last beat
	Optimizer                // optimizer steps
	Batches
	Saves    // counts both the start and the end
	Compiles // likewise
	Phases   // changes of phase
	counterCount
)

// Counters holds a value for each Counter.
type Counters [counterCount]int64

var counterNames = map[string]Counter{
	"optimizer": Optimizer, "batches": Batches, "saves": Saves, "compiles": Compiles, "phases": Phases,
}

// Phase is a named stretch of a job. A nil Timeout leaves the limit as it is, and 0 switches it off.
type Phase struct {
	Name    string
	Timeout *time.Duration
}

func parsePhase(arguments string) (Phase, bool) {
	fields := strings.Fields(arguments)
	if len(fields) == 0 {
		return Phase{}, true
	}
	phase := Phase{Name: printable(fields[0], maxName)}
	if len(fields) > 1 {
		seconds, err := strconv.ParseFloat(fields[1], 64)
		if err != nil || seconds < 0 || math.IsNaN(seconds) {
			return Phase{}, false
		}
		phase.Timeout = new(time.Duration(min(seconds, 1e9) * float64(time.Second)))
	}
	return phase, true
}

func (p Phase) line() string {
	line := "phase " + strings.Join(strings.Fields(p.Name), "_")
	if p.Name != "" && p.Timeout != nil {
		line += " " + strconv.FormatFloat(p.Timeout.Seconds(), 'f', -1, 64)
	}
	return line
}

// printable cuts a client's text to size and drops what a terminal would act on.
func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, strings.ToValidUTF8(secret.Cut(text, limit), ""))
}
