package node

// This file is an attempt's part in --warm-restart. A cold attempt submits its recorded imports to the node's standby
// host once it has made a step, and a later attempt starts from the standby that the host has prepared.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/internal/procfs"
	"stepwatch/supervisor/heartbeat"
	"stepwatch/supervisor/standby"
)

const (
	// recordingsName is the name of the folder for the recordings, within the attempt's private folder.
	recordingsName = "imports"
	// Beside that folder, stepwatch and the warm processes exchange the files of _stepwatch_warm/notes.py.
	notesSuffix    = ".notes"
	outdatedSuffix = ".outdated"
	steppedSuffix  = ".stepped"
	// firstStepSpread is how long after the node's first step its other ranks get to make theirs.
	firstStepSpread = 300 * time.Millisecond
	// hostWait is how long a submission is repeated if there is no host. Slurm may take a while to start one.
	hostWait = 30 * time.Second
	// preparingPollPeriod is how often the state of a standby is read while the standby is being prepared.
	preparingPollPeriod = 100 * time.Millisecond
	// standbyPollPeriod is how often that state is read at other times.
	standbyPollPeriod = time.Second
	// lastCallTimeout bounds the wait, as an attempt is closed, for its last call to the host.
	lastCallTimeout = 3 * time.Second
)

// coldStartVariable is the entry of the environment with which the leader orders a cold start. It also reaches inner
// agents through their launcher.
const coldStartVariable = "STEPWATCH_COLD_START=1"

// LaunchVariables returns the entries that a launch adds to its command's environment. cold is as in Call.
func LaunchVariables(cold bool) []string {
	if cold {
		return []string{coldStartVariable}
	}
	return nil
}

var errNoHook = errors.New("the hook cannot be loaded")

// WarmReport tells how an attempt has started on one node, and what the next attempt can expect.
type WarmReport struct {
	// Applies is false without --warm-restart, and for a command that only starts agents.
	Applies bool
	// Warm means that the command is a fork of the standby. If not, WhyCold says why, except in the first attempt.
	Warm    bool
	WhyCold string
	Standby standby.State
	// Notes come from the attempt's own processes, such as a rank that has started cold below a warm launcher.
	Notes []string
}

// warmStart is safe for concurrent use. A nil *warmStart stands for an attempt to which --warm-restart does not apply.
type warmStart struct {
	attempt *Attempt
	client  standby.Client
	command string
	// recordings is the folder in which the hook records. It is empty if the hook cannot run.
	recordings string
	// stepped is closed at the node's first step, and firstStepReported once the host has been told of that step.
	stepped, firstStepReported chan struct{}
	steppedOnce                sync.Once

	mu     sync.Mutex // guards the fields below
	report WarmReport
	// isOutdated means that a warm process has asked for a new standby.
	isOutdated bool
}

// newWarmStart makes the job record its imports, and start from the standby if the standby is ready.
func newWarmStart(a *Attempt, job *proc.Job) *warmStart {
	job.Env = withoutVariable(job.Env, standby.FolderVariable) // An outer stepwatch may have set it.
	if a.config.StandbyAddress == "" || a.config.OnlyLaunches {
		return nil
	}
	w := &warmStart{
		attempt:           a,
		client:            standby.Client{Address: a.config.StandbyAddress, Attempt: a.number},
		command:           commandWithoutRestartArgs(a.config),
		stepped:           make(chan struct{}),
		firstStepReported: make(chan struct{}),
		report:            WarmReport{Applies: true},
	}
	if a.beats == nil || !a.folder.hasPython() {
		w.report.WhyCold = errNoHook.Error()
		return w
	}
	w.recordings = filepath.Join(a.folder.inner, recordingsName)
	_ = os.Mkdir(w.recordings, 0o700) // Without the folder nothing is recorded, which readSubmission reports.
	job.Env = withVariable(job.Env, standby.FolderVariable, w.recordings)
	if a.number == 1 {
		return w
	}
	if slices.Contains(job.Env, coldStartVariable) {
		w.client.Discard("only warm attempts have failed in this way")
	}
	address, err := w.client.Admit(w.command)
	if err != nil {
		w.report.WhyCold = err.Error()
		return w
	}
	job.Takeover = &proc.Takeover{Standby: address, PlaceholderPrefix: w.recordings + "/", Attempt: a.number}
	return w
}

// commandWithoutRestartArgs is the same for all attempts, although an inner agent's command has the words at its end.
func commandWithoutRestartArgs(config *Config) string {
	return strings.TrimSuffix(strings.Join(config.Command, " "), " "+strings.Join(config.RestartArgs.Words, " "))
}

// follow takes note of how the command has started, and keeps in touch with the host until ctx ends.
func (w *warmStart) follow(ctx context.Context, job proc.Job) {
	if w == nil {
		return
	}
	if job.Takeover != nil {
		whyCold := w.attempt.processes.tree.WhyCold()
		w.report.Warm = whyCold == nil
		if whyCold != nil {
			w.report.WhyCold = whyCold.Error()
			w.client.StartedCold()
		}
	}
	if w.report.Warm {
		_ = os.Remove(w.recordings)
	}
	isWarm := w.report.Warm
	guard.Go("following the standby", func() {
		err := w.tellHostOfFirstStep(ctx, isWarm)
		if err != nil {
			w.setStandby(standby.State{Stage: standby.Absent, WhyAbsent: err.Error()})
			return
		}
		w.pollStandby(ctx)
	})
}

// tellHostOfFirstStep waits for the first step. It then reports the step of a warm attempt, or submits the recordings
// of a cold one. It does so even if the attempt has just been closed.
func (w *warmStart) tellHostOfFirstStep(ctx context.Context, isWarm bool) error {
	defer close(w.firstStepReported)
	select {
	case <-w.stepped:
	case <-ctx.Done():
	}
	select {
	case <-w.stepped:
	default:
		return ctx.Err()
	}
	if isWarm {
		_ = os.WriteFile(w.recordings+steppedSuffix, nil, 0o600)
		w.client.Stepped()
		return nil
	}
	guard.Sleep(ctx, firstStepSpread)
	submission, err := w.readSubmission()
	if err != nil {
		w.client.CannotSubmit(err.Error())
		return err
	}
	for began := time.Now(); ; guard.Sleep(ctx, standbyPollPeriod) {
		err = w.client.Submit(submission)
		if !errors.Is(err, standby.ErrNoHost) || time.Since(began) > hostWait || ctx.Err() != nil {
			return err
		}
	}
}

func (w *warmStart) pollStandby(ctx context.Context) {
	for ctx.Err() == nil {
		state := w.client.State()
		w.setStandby(state)
		w.readNotes()
		if state.Stage == standby.Preparing {
			guard.Sleep(ctx, preparingPollPeriod)
		} else {
			guard.Sleep(ctx, standbyPollPeriod)
		}
	}
}

// readSubmission reads the recordings and removes their folder, which tells the hook to stop recording.
func (w *warmStart) readSubmission() (standby.Submission, error) {
	submission := standby.Submission{Command: w.command, CommandPID: w.attempt.PID()}
	if w.recordings == "" {
		return submission, errNoHook
	}
	defer os.RemoveAll(w.recordings)
	start, err := os.ReadFile(filepath.Join(w.recordings, strconv.Itoa(submission.CommandPID)+".command"))
	if err != nil {
		const format = "the command %s is not a Python with stepwatch's hook; " +
			"put stepwatch directly before python or torchrun, or let a script start those with exec"
		return submission, fmt.Errorf(format, filepath.Base(w.attempt.config.Command[0]))
	}
	fields := strings.Split(strings.TrimSuffix(string(start), "\x00"), "\x00")
	submission.Python = fields[0]
	submission.Environ = fields[1:]

	clients := w.attempt.beats.clients()
	entries, _ := os.ReadDir(w.recordings)
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		recording, _ := os.ReadFile(filepath.Join(w.recordings, entry.Name()))
		stepped := slices.ContainsFunc(clients, func(c heartbeat.Client) bool { return c.PID == pid && c.Stepped })
		process := standby.Process{PID: pid, Stepped: stepped, Recording: recording, RSS: procfs.RSS(pid)}
		submission.Processes = append(submission.Processes, process)
	}
	return submission, nil
}

// readNotes reads the lines that the attempt's warm processes have left.
func (w *warmStart) readNotes() {
	const maxNotes = 20
	if w == nil || w.recordings == "" {
		return
	}
	text, _ := os.ReadFile(w.recordings + notesSuffix)
	_, err := os.Stat(w.recordings + outdatedSuffix)
	notes := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	w.mu.Lock()
	defer w.mu.Unlock()
	w.report.Notes = notes[:min(len(notes), maxNotes)]
	w.isOutdated = err == nil
}

func (w *warmStart) setStandby(state standby.State) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.report.Standby = state
}

// poll returns the report. hasStepped means that the job has made a step on this node.
func (w *warmStart) poll(hasStepped bool) WarmReport {
	if w == nil {
		return WarmReport{}
	}
	if hasStepped {
		w.steppedOnce.Do(func() { close(w.stepped) })
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.report
}

// close tells the host all about this attempt, before the host hears of the next.
func (w *warmStart) close() {
	if w == nil || w.attempt.processes.tree == nil {
		return
	}
	select {
	case <-w.firstStepReported:
	case <-time.After(lastCallTimeout):
	}
	w.mu.Lock()
	notes := w.report.Notes
	isOutdated := w.isOutdated
	w.mu.Unlock()
	if isOutdated && len(notes) > 0 {
		w.client.Discard(fmt.Sprintf("in attempt %d, %s", w.attempt.number, notes[0]))
	}
}
