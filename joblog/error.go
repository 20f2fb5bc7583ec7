package joblog

import (
	"time"

	"stepwatch/launcher"
)

// Kind says in which form a job has printed an error, and so how certain it is that the error has ended a process.
type Kind string

// The kinds. Their names are stored in a run's evidence.
const (
	// Fatal is an error that has ended its process: an abort, a fault, or an exception that is marked as uncaught.
	Fatal Kind = "fatal"
	// Uncaught is an exception whose traceback reaches the outermost frame of a program. It has most likely ended that
	// program, but the program may have caught it there, or may be only a child of the job.
	Uncaught Kind = "uncaught"
	// Exception is an exception that the program may have caught, and then printed.
	Exception Kind = "exception"
	// Background is the exception that has ended one thread, or the line that names that thread.
	Background Kind = "background"
	// KnownLine is any other line that an error rule matches. In a saved log without errors, it is the last line at a
	// logger's error level.
	KnownLine Kind = "known-line"
	// Exit is a line in which a launcher, a scheduler or a shell tells of the end of a process.
	Exit Kind = "exit"
	// OwnDiagnosis is the cause of an incident, as stepwatch itself has printed it.
	OwnDiagnosis Kind = "own-diagnosis"

	// harmless is an error that Python has ignored, or that a logger has put in a warning. It is not kept.
	harmless Kind = "survived"
)

// Interrupt begins the text of the error with which Ctrl-C ends a Python process.
const Interrupt = "KeyboardInterrupt"

// CausedBy stands between an error and its cause, in the text of an Error.
const CausedBy = "; caused by "

// Error is a failure that a job has printed, on one line or on many.
type Error struct {
	Kind Kind
	// Rank is the rank that has printed the error, or of whose exit it tells. It may be launcher.NoRank.
	Rank int
	// RankIsLocal means that Rank counts only the ranks of one node.
	RankIsLocal bool
	// Text is the error on one line. It ends with the exception that has caused the error, if there is one.
	Text string
	// Location is the innermost frame of the user's own code, as in "load (data.py:14)", or is empty.
	Location string
	// RayWorker is the worker in which the error has happened, if Ray has carried the error to another process.
	RayWorker launcher.RayWorker
	// Time is when the error was last printed.
	Time time.Time

	// counts says how far the output had come at the error.
	counts readCounts
	// taskSource is the source of the error's line if Rank is only the number of a task, and otherwise 0.
	taskSource uint64
}

// hasReliableRank reports whether the error has a rank that is more than the number of a task.
func (e Error) hasReliableRank() bool { return e.Rank != launcher.NoRank && e.taskSource == 0 }

// LineNumber returns the number of the error's line, counted from 1.
func (e Error) LineNumber() int { return e.counts.lines }

// readCounts counts what a Reader has read so far.
type readCounts struct {
	lines int
	// serial also counts the redraws of a progress bar, which do not begin a new line. It puts the errors in order.
	serial int
	// unindentedLines leaves out the lines that are likely to go on with a long message.
	unindentedLines int
	// steps counts the changes of the step's number. flushedSteps counts those of them that were printed by a logger or
	// a progress bar, which do not hold lines back in a buffer.
	steps        int
	flushedSteps int
	// stepBytes is the length of all lines with steps.
	stepBytes int
}
