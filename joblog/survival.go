package joblog

import (
	"slices"
	"time"
)

// This file tells from the output which errors the job has outlived.

const (
	// stepsAfterFailure is how many steps the other ranks may take before they notice that a rank has failed.
	stepsAfterFailure = 2
	// Python holds its standard output back in a buffer, and writes that buffer as it exits. In a file its last steps
	// therefore come after its traceback. maxBufferedBytes is the size of the buffers of a few processes, and
	// maxFlushTime is how long an exit may take to write them.
	maxBufferedBytes = 32 << 10
	maxFlushTime     = 2 * time.Second
	// maxLinesAfterFailure is how much a job may print after an error that it may have caught, if nothing else in the
	// log tells of a failure.
	maxLinesAfterFailure = 60
)

// Errors returns the errors so far, in the order of their lines, without those after which the job has gone on to make
// steps. If those steps may be buffered output, an Uncaught error is kept, but only as an Exception.
func (r *Reader) Errors() []Error {
	last, _ := r.splitBySteps()
	return last
}

func (r *Reader) splitBySteps() (last, outlived []Error) {
	all := r.allErrors()
	lastAttempt := r.startOfLastAttempt(all)
	// In a live run, the errors are asked for only after an exit or a stall. In a saved log, a line must show the exit
	// that has emptied the buffers.
	mayHaveExited := !r.lastStepAt.IsZero() || slices.ContainsFunc(all[lastAttempt:], func(e Error) bool {
		return e.Kind == Exit
	})
	for i, e := range all {
		mayBeBuffered := i >= lastAttempt && r.stepsMayBeBuffered(e)
		switch {
		case !r.hasSteppedAfter(e) || e.Kind == Background: // A rank may wait for a thread long after its failure.
			last = append(last, e)
		case mayBeBuffered && e.Kind == Uncaught:
			e.Kind = Exception
			last = append(last, e)
		case mayBeBuffered && (e.Kind == Fatal || mayHaveExited && !isFailedImport(e.Text)):
			last = append(last, e)
		default:
			outlived = append(outlived, e)
		}
	}
	return last, outlived
}

func (r *Reader) hasSteppedAfter(e Error) bool {
	return r.counts.steps-e.counts.steps > stepsAfterFailure
}

// stepsMayBeBuffered reports whether the steps after an error may have been printed before it. In a live run the two
// streams of output are also read in any order.
func (r *Reader) stepsMayBeBuffered(e Error) bool {
	if isLive := !e.Time.IsZero(); isLive {
		return r.lastStepAt.Sub(e.Time) <= maxFlushTime
	}
	return r.counts.flushedSteps-e.counts.flushedSteps <= stepsAfterFailure &&
		r.counts.stepBytes-e.counts.stepBytes <= maxBufferedBytes
}

// startOfLastAttempt returns the index of the first error after the last restart. Steps that follow a launcher's report
// are those of a new attempt, unless they follow another error too, and so may come from the buffer of a further rank.
func (r *Reader) startOfLastAttempt(all []Error) int {
	for i, e := range slices.Backward(all) {
		isReport := e.Kind == Exit || e.Kind == OwnDiagnosis
		isLastBeforeSteps := i+1 == len(all) || all[i+1].counts.steps > e.counts.steps
		stepsCameLater := e.Time.IsZero() || r.lastStepAt.Sub(e.Time) > maxFlushTime
		if isReport && isLastBeforeSteps && stepsCameLater && r.hasSteppedAfter(e) {
			return i + 1
		}
	}
	return 0
}

// SplitErrors is Errors for a saved log that has been read to its end. It also returns the errors that the job has
// outlived. With no exit code to go by, those include the errors that the job may have caught, if it has then printed
// much more, or has said that the training is complete.
func (r *Reader) SplitErrors() (last, outlived []Error) {
	candidates, outlived := r.splitBySteps()
	logged := r.assembler.lastLoggedError
	if len(candidates) == 0 && logged.text != "" && logged.counts.steps == r.counts.steps {
		candidates = []Error{newError(KnownLine, logged.text, logged)} // The log has no better error.
	}
	logShowsAnExit := slices.ContainsFunc(candidates, func(e Error) bool {
		return e.Kind == Exit || e.Kind == Fatal || e.Kind == Uncaught
	})
	for _, e := range candidates {
		wentOn := r.counts.unindentedLines-e.counts.unindentedLines > maxLinesAfterFailure ||
			r.assembler.finishedAt.serial > e.counts.serial
		// An error that is still here despite later steps was kept because those may be buffered output.
		linesMayBeBuffered := r.hasSteppedAfter(e) && r.assembler.finishedAt.serial == 0
		if (e.Kind == Exception || e.Kind == KnownLine) && wentOn && !linesMayBeBuffered && !logShowsAnExit {
			outlived = append(outlived, e)
			continue
		}
		// A batch script may say that the training is complete whatever has happened.
		if e.Kind == Uncaught && r.assembler.finishedAt.serial > e.counts.serial {
			e.Kind = Exception
		}
		last = append(last, e)
	}
	slices.SortFunc(outlived, byLine)
	return last, outlived
}
