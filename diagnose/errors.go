package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"stepwatch/internal/lazy"

	"golang.org/x/sys/unix"
)

// errorClass says what an error message means.
type errorClass struct {
	pattern lazy.Pattern
	cause   Cause
	// victim marks what ranks print when another has failed, or what launchers print when a rank has.
	victim   bool
	hopeless string
	retry    retry
}

// retry says whether an error is worth a restart before the first step, when most are typos.
type retry int

const (
	afterAStep retry = iota
	once
	always
)

// errorClasses is tried in order, and the first match wins. Any other error is a plain crash.
var errorClasses = []errorClass{
	{pattern: re(`Watchdog caught collective operation timeout|remote process exited|Connection (?:closed|reset) by peer`), victim: true},
	{pattern: re(`ChildFailedError|ProcessRaisedException|CalledProcessError: Command .*python|ProcessExitedException|SignalException|Timed out waiting \d+ms|Broken pipe|Failed to recv`), victim: true},
	{pattern: re(`uncorrectable (?:ECC|NVLink) error|GPU is lost|fallen off the bus|Unable to determine the device handle`), cause: GPUFault, retry: once},
	{pattern: re(`out of memory|^MemoryError|can't allocate memory`), cause: OOM, retry: once},
	{pattern: re(`illegal memory access|unspecified launch failure`), cause: Crash, retry: once},
	{pattern: re(`(?i)address already in use|EADDRINUSE|busy or unavailable|Stale file handle|Temporary failure in name resolution`), cause: Crash, retry: always},
	{pattern: re(`^(?:Name|UnboundLocal|Syntax|Indentation|Tab|ModuleNotFound)Error: `), cause: Crash, hopeless: "the script has a mistake that no restart can mend"},
	{pattern: re(`Detected mismatch between collectives`), cause: CollectiveMismatch, hopeless: "the ranks call different collectives"},
	{pattern: re(`PytorchStreamReader failed`), cause: Crash, hopeless: "a checkpoint is damaged"},
	{pattern: re(`insufficient shared memory`), cause: Crash, hopeless: "/dev/shm is too small"},
	{pattern: re(`No space left on device`), cause: Crash, hopeless: "the disk is full"},
	{pattern: re(`device-side assert triggered`), cause: Crash, hopeless: "a kernel's assertion has failed"},
}

func classOf(message string) errorClass {
	for _, class := range errorClasses {
		if class.pattern.Matches(message) {
			return class
		}
	}
	return errorClass{cause: Crash}
}

var (
	exceptionLine = re(`^[\w.]*(?:Error|Exception): `)
	torchrunExit  = re(`exitcode *: (-?\d+)\)? (?:local_rank: (\d+) )?\(pid: (\d+)\)`)
	openMPIExit   = re(`process rank (\d+) with PID (\d+) on node \S+ exited on(?: signal (\d+))?`)
	launcherEnded = re(`SignalException: Process \d+ got signal`)
)

// DescribeExit describes how a process has ended.
func DescribeExit(code int, signal syscall.Signal) string {
	if signal != 0 {
		return cmp.Or(unix.SignalName(signal), fmt.Sprintf("signal %d", signal))
	}
	return fmt.Sprintf("exit code %d", code)
}

const cleanExit = "exit code 0"

// reported reads the exits that launchers tell of. torchrun's count of local ranks is right on one node only.
func reported(lines []ErrorLine) (exits []RankExit) {
	for _, line := range lines {
		number := func(text string) int {
			n, err := strconv.Atoi(text)
			if err != nil {
				return -1
			}
			return n
		}
		if m := torchrunExit().FindStringSubmatch(line.Text); m != nil {
			code := number(m[1])
			exits = append(exits, RankExit{Rank: number(m[2]), PID: number(m[3]), Status: DescribeExit(code, syscall.Signal(max(-code, 0)))})
		} else if m := openMPIExit().FindStringSubmatch(line.Text); m != nil {
			d := RankExit{Rank: number(m[1]), PID: number(m[2]), Status: "a signal"}
			if m[3] != "" {
				d.Status = DescribeExit(0, syscall.Signal(number(m[3])))
			}
			exits = append(exits, d)
		}
	}
	return exits
}

// is compares what a launcher has reported with a rank's end. Open MPI 4 gives every pid as 0.
func (d RankExit) is(other RankExit) bool {
	return d.PID == other.PID && d.PID != 0 || d.PID == 0 && d.Rank == other.Rank
}

// firstFailure finds the rank that failed by itself. Its victims, and the ranks that the launcher then
// killed, ended after it.
func firstFailure(e Evidence) (RankExit, bool) {
	exits := reported(e.Errors)
	gone := slices.Clone(e.RankExits)
	for i := range gone {
		d := &gone[i]
		if n := slices.IndexFunc(exits, func(x RankExit) bool { return x.is(*d) }); n >= 0 && d.Status == "" {
			d.Status = exits[n].Status
		}
		if d.Error == "" {
			d.Error = printedBy(d.Rank, e.Errors)
		}
	}
	for i, d := range append(gone, exits...) {
		victim := d.Error != "" && classOf(d.Error).victim || i >= len(gone) && slices.ContainsFunc(gone, func(g RankExit) bool {
			return d.is(g) && g.Error != "" && classOf(g.Error).victim
		})
		if d.Rank >= 0 && !victim && d.Status != cleanExit && (d.Error != "" || d.Sudden || d.Status != "") {
			return d, true
		}
	}
	return RankExit{}, false
}

// printedBy returns the last exception that a rank has printed.
func printedBy(number int, lines []ErrorLine) string {
	for _, line := range slices.Backward(lines) {
		if line.Rank == number && exceptionLine.Matches(line.Text) {
			return line.Text
		}
	}
	return ""
}

func died(first RankExit, consequence string) Diagnosis {
	d := Diagnosis{Cause: RankDied, Culprits: []int{first.Rank}, FailedAt: first.Time}
	switch {
	case first.Error != "":
		d.Summary = fmt.Sprintf("rank %d failed with %s", first.Rank, first.Error)
		class := classOf(first.Error)
		d.Error = first.Error
		if d.NoRetryReason = class.hopeless; class.cause == OOM || class.cause == GPUFault {
			d.Cause = class.cause
		}
	case first.Status != "" && first.Status != cleanExit:
		d.Summary = fmt.Sprintf("rank %d died with %s", first.Rank, first.Status)
	case first.Sudden && first.Status == "":
		d.Summary = fmt.Sprintf("rank %d died", first.Rank)
	default:
		d.Summary = fmt.Sprintf("rank %d has exited", first.Rank)
	}
	d.Summary += consequence
	d.killed = first.Error == "" && (first.Status == "SIGKILL" || first.Status == "") || strings.Contains(first.Error, "killed by signal: Killed")
	return d
}

// Crash explains why a job has exited with status, which is not 0.
func (r *Rules) Crash(e Evidence, status string) Diagnosis {
	d := Diagnosis{Cause: Crash, Culprits: []int{}, Summary: "the job ended with " + status}
	first, known := firstFailure(e)
	if !known { // then the first error that is no echo of another has to do
		for _, line := range e.Errors {
			if class := classOf(line.Text); (exceptionLine.Matches(line.Text) || class.retry == always) && !class.victim {
				if first, known = (RankExit{Rank: line.Rank, Error: line.Text}), line.Rank >= 0; !known {
					d.Cause, d.NoRetryReason, d.Error, d.Summary = class.cause, class.hopeless, line.Text, d.Summary+": "+line.Text
				}
				break
			}
		}
	}
	if !known && len(e.RankExits) > 1 && e.RankExits[0].Error == "" && classOf(e.RankExits[1].Error).victim {
		first, known = e.RankExits[0], true // it left in good order, but the others were not done with it
	}
	if known {
		d = died(first, "")
		if first.Error != "" {
			d.Cause = classOf(first.Error).cause
		} else if len(e.RankExits) == 1 && len(reported(e.Errors)) == 0 && e.WorldSize <= 1 {
			d.Cause, d.Summary = Crash, "the job ended with "+status
		}
	}
	if e.OOMKill != "" && (d.killed || status == "SIGKILL") {
		d.Cause, d.Summary = OOM, d.Summary+"; "+e.OOMKill
	}
	d.Groups, d.Transient = []Group{}, e.Fault.Found() || d.Cause == OOM || classOf(d.Error).retry != afterAStep
	return d
}

// LauncherWasSignalled reports whether the launcher says that it was told to end.
func (r *Rules) LauncherWasSignalled(lines []ErrorLine) bool {
	return slices.ContainsFunc(lines, func(line ErrorLine) bool { return launcherEnded.Matches(line.Text) })
}
