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

// A brief stack has at most so many lines, and so many native frames in a row.
const (
	briefLines  = 40
	briefNative = 6
)

// Groups shows the main thread of each group of ranks, innermost frame first. Long stretches of native
// frames are cut short.
func Groups(groups []diagnose.Group) string {
	var p page
	for _, g := range groups[:min(len(groups), maxGroups)] {
		p.line("  %s", diagnose.FormatRanks(g.Ranks))
		lines := brief(g.Frames)
		if cut := len(lines) - briefLines; cut > 1 {
			lines = slices.Concat(lines[:briefLines-8], []string{fmt.Sprintf("... %d more frames", cut)}, lines[len(lines)-8:])
		}
		for _, line := range lines {
			p.line("    %s", line)
		}
	}
	return p.String()
}

func brief(frames []stacks.Frame) (lines []string) {
	python := slices.ContainsFunc(frames, func(f stacks.Frame) bool { return !f.Native })
	run := 0
	for _, frame := range frames {
		switch {
		case !frame.Native:
			run = 0
		case frame.Function == "":
			continue
		default:
			run++
		}
		if run <= briefNative || !python {
			lines = append(lines, frame.String()+guessMark(frame))
		} else if run == briefNative+1 {
			lines = append(lines, "...")
		}
	}
	if len(lines) == 0 {
		return []string{"no stack"}
	}
	return lines
}

func guessMark(frame stacks.Frame) string {
	if frame.Guessed {
		return " [guessed]"
	}
	return ""
}

// Stacks shows every thread of every process of an incident, in full.
func Stacks(i record.Incident) string {
	var p page
	for _, process := range i.Processes {
		facts := []string{fmt.Sprintf("pid %d", process.PID), process.Name, "state " + process.State}
		if process.Python != "" {
			facts = append(facts, "Python "+process.Python)
		}
		title := "process"
		if process.Rank != launcher.NoRank {
			title = fmt.Sprintf("rank %d", process.Rank)
		}
		p.line("==== %s: %s ====", title, on(process.Host, strings.Join(facts, ", ")))
		if process.Problem != "" {
			p.line("%s", process.Problem)
		}
		for _, thread := range process.Threads {
			p.line("thread %d %q, state %s %s", thread.ID, thread.Name, thread.State, thread.Wchan)
			for _, frame := range thread.Frames {
				p.line("    %s", fullFrame(frame))
			}
		}
		p.line("")
	}
	for _, c := range i.Collected {
		p.line("==== --collect for rank %d ==== %s", c.Rank, c.Problem)
		for line := range strings.Lines(c.Output) {
			p.line("%s", strings.TrimRight(line, "\r\n"))
		}
	}
	return p.String()
}

func fullFrame(frame stacks.Frame) string {
	if frame.Native {
		return frame.String() + guessMark(frame)
	}
	return fmt.Sprintf("%s (%s:%d)", frame.Function, frame.File, frame.Line)
}
