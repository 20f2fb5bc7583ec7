package report

import (
	"fmt"
	"slices"
	"strings"

	"stepwatch/diagnose"
	"stepwatch/launcher"
	"stepwatch/probes/stacks"
	"stepwatch/record"
)

// These limits keep the stack of each group of ranks short.
const (
	// maxStackLines limits the frames of one stack. A longer stack loses frames from its middle.
	maxStackLines = 40
	// outermostLinesKept is how many of those lines go to the outer end of a stack that is too long.
	outermostLinesKept = 8
	// maxNativeInARow limits each stretch of native frames in a stack that also has Python frames.
	maxNativeInARow = 6
)

// Groups renders a shortened stack of the main thread for each group of ranks, with the innermost frame first.
func Groups(groups []diagnose.Group) string {
	var w textWriter
	for _, group := range firstN(groups, maxListLength) {
		w.line("  %s", diagnose.FormatRanks(group.Ranks))
		for _, line := range omitMiddle(shortStack(group.Frames)) {
			w.line("    %s", line)
		}
	}
	return w.String()
}

// shortStack returns one line for each frame. It leaves out native frames that have no name, and shortens long
// stretches of native frames.
func shortStack(frames []stacks.Frame) []string {
	hasPython := slices.ContainsFunc(frames, func(frame stacks.Frame) bool { return !frame.Native })
	var lines []string
	nativeInARow := 0
	for _, frame := range frames {
		switch {
		case !frame.Native:
			nativeInARow = 0
		case frame.Function == "":
			continue
		default:
			nativeInARow++
		}
		if nativeInARow <= maxNativeInARow || !hasPython {
			lines = append(lines, formatFrame(frame))
		} else if nativeInARow == maxNativeInARow+1 {
			lines = append(lines, "...")
		}
	}
	if len(lines) == 0 {
		return []string{"no stack"}
	}
	return lines
}

// omitMiddle replaces the middle of a long stack with a line that counts the omitted frames.
func omitMiddle(lines []string) []string {
	omitted := len(lines) - maxStackLines
	if omitted <= 1 { // The count would take as much room as the one frame.
		return lines
	}
	innermost := lines[:maxStackLines-outermostLinesKept]
	outermost := lines[len(lines)-outermostLinesKept:]
	return slices.Concat(innermost, []string{fmt.Sprintf("... %d more frames", omitted)}, outermost)
}

func formatFrame(frame stacks.Frame) string {
	if frame.Guessed {
		return frame.String() + " [guessed]"
	}
	return frame.String()
}

// Stacks renders every thread of every process of an incident in full, followed by the output of --collect.
func Stacks(incident record.Incident) string {
	var w textWriter
	for _, process := range incident.Processes {
		writeProcess(&w, process)
	}
	for _, collected := range incident.Collected {
		w.line("==== --collect for rank %d ==== %s", collected.Rank, collected.Problem)
		for line := range strings.Lines(collected.Output) {
			w.line("%s", strings.TrimRight(line, "\r\n"))
		}
	}
	return w.String()
}

func writeProcess(w *textWriter, process stacks.Process) {
	title := "process"
	if process.Rank != launcher.NoRank {
		title = fmt.Sprintf("rank %d", process.Rank)
	}
	facts := fmt.Sprintf("pid %d, %s, state %s", process.PID, process.Name, process.State)
	if process.Python != "" {
		facts += ", Python " + process.Python
	}
	w.line("==== %s: %s ====", title, withHost(process.Host, facts))
	if process.Problem != "" {
		w.line("%s", process.Problem)
	}
	for _, thread := range process.Threads {
		w.line("thread %d %q, state %s %s", thread.ID, thread.Name, thread.State, thread.Wchan)
		for _, frame := range thread.Frames {
			if frame.Native {
				w.line("    %s", formatFrame(frame))
			} else { // A Python frame is shown with the whole path of its file.
				w.line("    %s (%s:%d)", frame.Function, frame.File, frame.Line)
			}
		}
	}
	w.line("")
}
