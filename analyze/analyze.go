// Package analyze explains a job from whatever files it has left: logs, stack dumps, flight recorder dumps and the
// kernel's log, in any mix.
//
// Begin with Files. It lists the inputs (inputs.go), tells each one's format from its first bytes (file.go), and
// streams every text through three readers at once (text.go): package joblog for errors and steps, package stackdump
// for stacks, and package host for the kernel's lines. Package diagnose then explains what they have found.
package analyze

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"stepwatch/analyze/stackdump"
	"stepwatch/diagnose"
	"stepwatch/joblog"
	"stepwatch/record"
)

// Result is the explanation of some files.
type Result struct {
	Incident record.Incident
	// Headline says what was found in the files, as in "a log and the stacks of 2 ranks".
	Headline string
}

// acceptedInputs lists what Files can read, for the error about a file that holds none of it.
const acceptedInputs = "a job's log with errors or steps; the kernel's log with Xid or out-of-memory lines; " +
	"PyTorch's flight recorder dumps, as pickle or JSON; " +
	"or stacks from gdb, py-spy, faulthandler, pystack, eu-stack, " +
	"ray stack, stepwatch dump, or a Python or C++ traceback"

// Files explains the files and folders of one job. The path "-" stands for standard input.
func Files(rules *diagnose.Rules, paths []string) (Result, error) {
	inputs, err := listInputs(paths)
	if err != nil {
		return Result{}, err
	}
	var job jobFiles
	for _, file := range readAll(rules, inputs) {
		if err := job.add(file); err != nil {
			return Result{}, err
		}
	}
	if len(job.incidents) == 0 && !job.hasNewEvidence() {
		return Result{}, job.nothingFoundError(paths)
	}
	return job.explain(rules), nil
}

// readAll reads some files at once, and returns them in the order of the inputs.
func readAll(rules *diagnose.Rules, inputs []input) []file {
	const maxReaders = 4 // Each may hold a whole dump in memory.
	files := make([]file, len(inputs))
	next := make(chan int)
	var readers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), maxReaders) {
		readers.Go(func() {
			for i := range next {
				files[i] = readFile(rules, inputs[i])
			}
		})
	}
	for i := range inputs {
		next <- i
	}
	close(next)
	readers.Wait()
	return files
}

// jobFiles collects what all files hold.
type jobFiles struct {
	saved diagnose.Saved
	dumps []stackdump.Dump
	// logs are the files with errors or steps.
	logs []file
	// recordingPaths has the file from which each rank's recording has come.
	recordingPaths map[int]string
	// incidents are diagnoses that stepwatch has made before.
	incidents []record.Incident
	// unused has the names of the files that hold nothing known, and problems says why others could not be read.
	unused   []string
	problems []error
}

func (j *jobFiles) add(f file) error {
	switch {
	case f.err != nil && !f.isInFolder && !f.isDamagedDump:
		return f.err
	case f.err != nil:
		j.problems = append(j.problems, f.err)
	case f.isBinary && !f.isInFolder && !f.isLog() && len(f.dumps) == 0:
		const message = "cannot read %s: it is not text, so it may need unpacking; expected %s"
		j.problems = append(j.problems, fmt.Errorf(message, f.path, acceptedInputs))
	case f.incident != nil:
		j.incidents = append(j.incidents, *f.incident)
	case f.recording != nil:
		return j.addRecording(f)
	case !f.isLog() && !f.hasKernelLines() && !slices.ContainsFunc(f.dumps, stackdump.Dump.HasStack):
		j.unused = append(j.unused, f.path)
	}
	j.dumps = append(j.dumps, f.dumps...)
	j.addLog(f)
	return nil
}

func (j *jobFiles) addRecording(f file) error {
	if j.recordingPaths == nil {
		j.recordingPaths = map[int]string{}
		j.saved.Recordings = map[int]diagnose.Recording{}
	}
	if other, isTaken := j.recordingPaths[f.rank]; isTaken {
		const message = "%s and %s are both flight recorder dumps of rank %d; give the dumps of one hang at a time"
		return fmt.Errorf(message, other, f.path, f.rank)
	}
	j.recordingPaths[f.rank] = f.path
	j.saved.Recordings[f.rank] = *f.recording
	return nil
}

func (j *jobFiles) addLog(f file) {
	saved := &j.saved
	saved.KernelFindings = append(saved.KernelFindings, f.kernelFindings...)
	if f.oomKill != "" {
		saved.OOMKill = f.oomKill
	}
	if !f.isLog() {
		return
	}
	j.logs = append(j.logs, f)
	for _, e := range f.errors {
		saved.Errors = append(saved.Errors, diagnose.ErrorLineOf(e))
	}
	saved.LoggedRanks = append(saved.LoggedRanks, f.loggedRanks...)
	if f.lastStep.Set && (!saved.LastStep.Set || f.lastStep.Value > saved.LastStep.Value) {
		saved.LastStep = f.lastStep
	}
}

// hasNewEvidence reports whether the files hold anything besides the diagnoses that stepwatch has made before.
func (j *jobFiles) hasNewEvidence() bool {
	return len(j.logs) > 0 || len(j.saved.Recordings) > 0 || j.hasKernelLines() ||
		slices.ContainsFunc(j.dumps, stackdump.Dump.HasStack)
}

func (j *jobFiles) hasKernelLines() bool {
	return len(j.saved.KernelFindings) > 0 || j.saved.OOMKill != ""
}

// nothingFoundError says why the files cannot be explained.
func (j *jobFiles) nothingFoundError(paths []string) error {
	if len(j.problems) > 0 {
		return j.problems[0]
	}
	const maxNamed = 3
	where := strings.Join(paths[:min(len(paths), maxNamed)], ", ")
	if len(paths) > maxNamed {
		where += " and the other files"
	}
	for _, dump := range j.dumps {
		if dump.Problem != noStackInFile {
			return fmt.Errorf("cannot find a stack in %s, which only names a process: %s", where, dump.Problem)
		}
	}
	return fmt.Errorf("cannot find a stack, an error or a step in %s: expected %s", where, acceptedInputs)
}

// explain diagnoses the job. A diagnosis that stepwatch has made of the live job is kept, if there is nothing else.
func (j *jobFiles) explain(rules *diagnose.Rules) Result {
	if len(j.incidents) == 1 && !j.hasNewEvidence() {
		incident := j.incidents[0]
		incident.Notes = append(incident.Notes, j.notes(diagnose.Diagnosis{})...)
		return Result{Incident: incident, Headline: "a diagnosis that stepwatch has made of the live job"}
	}
	for _, incident := range j.incidents {
		j.dumps = append(j.dumps, stackdump.OfProcesses(incident.Processes)...)
	}
	j.assignRanks()
	diagnosis := rules.ExplainSaved(j.saved)
	diagnosis.Notes = append(diagnosis.Notes, j.notes(diagnosis)...)

	processes := j.saved.ToolStacks
	if len(processes) == 0 && len(diagnosis.Groups) > 0 {
		processes = j.saved.TracebackStacks
	}
	incident := record.NewIncident(time.Now(), diagnosis, processes)
	incident.Host = diagnosis.Node
	if j.saved.LastStep.Set {
		incident.Step = &j.saved.LastStep.Value
	}
	return Result{Incident: incident, Headline: j.headline(processes)}
}

// assignRanks turns the dumps into processes. The stacks that a tool has taken are preferred to those in tracebacks.
func (j *jobFiles) assignRanks() {
	var fromTools, fromTracebacks []stackdump.Dump
	for _, dump := range j.dumps {
		if dump.FromTraceback {
			fromTracebacks = append(fromTracebacks, dump)
		} else {
			fromTools = append(fromTools, dump)
		}
	}
	if slices.ContainsFunc(fromTools, stackdump.Dump.HasStack) {
		// A rank that was interrupted belongs among those that a tool has shown, unless the tool has shown it too.
		// After any other error, a printed stack is only that of the thread that has reported the error.
		hasOtherErrors := slices.ContainsFunc(j.saved.Errors, func(line diagnose.ErrorLine) bool {
			return !strings.HasPrefix(line.Text, joblog.Interrupt)
		})
		isShown := map[int]bool{}
		for _, dump := range fromTools {
			isShown[dump.Rank] = true
		}
		interrupted := slices.DeleteFunc(fromTracebacks, func(dump stackdump.Dump) bool {
			return dump.Rank < 0 || hasOtherErrors || isShown[dump.Rank]
		})
		j.saved.ToolStacks, j.saved.RanksAreGuessed = stackdump.AssignRanks(slices.Concat(fromTools, interrupted))
	} else if len(fromTracebacks) > 0 {
		all := slices.Concat(fromTracebacks, fromTools)
		j.saved.TracebackStacks, j.saved.RanksAreGuessed = stackdump.AssignRanks(all)
	}
}
