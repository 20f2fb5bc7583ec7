package node

// This file asks a job to save by a signal, and watches for the checkpoint.

import (
	"cmp"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stepwatch/internal/guard"
	"stepwatch/internal/proc"
	"stepwatch/launcher"
	"stepwatch/restart"
	"stepwatch/supervisor/heartbeat"
)

const (
	// checkpointSearchPeriod is the least time between two searches for the checkpoint that a signal has asked for.
	checkpointSearchPeriod = 2 * time.Second
	// maxFileServerSkew is how far a file server's clock may be behind this node's.
	maxFileServerSkew = time.Minute
)

// SaveRequest is the signal that asks a job to save.
type SaveRequest struct {
	Signal syscall.Signal
	// IsDefaultSignal means that the user has not chosen the signal.
	IsDefaultSignal bool
	// SearchesFiles is set for only one node, since the nodes usually share their checkpoints' file system. The
	// patterns of --checkpoint are cheap, and are tried on every node.
	SearchesFiles bool
	// IsFinalPoll means that the leader has stopped waiting, so the search must not be put off.
	IsFinalPoll bool
}

// SaveProgress is the result of Service.SignalToSave.
type SaveProgress struct {
	// Signalled counts the processes that have been sent the signal, and Running those of them that have not ended.
	Signalled, Running int
	// Writing means that a checkpoint is being written.
	Writing bool
	// Saves rises whenever the hook or --checkpoint has seen a checkpoint being written since the signal.
	Saves int
	// HasFailed means that the hook has seen a process end after its last save had raised an exception.
	HasFailed bool
	// Path is the newest of those checkpoints, if it is known.
	Path string
	// FoundPath is a checkpoint that a search has found since the signal. It may be another job's.
	FoundPath string
}

// saveSignal follows the signal that has asked the job to save. mu guards all fields.
type saveSignal struct {
	mu      sync.Mutex
	isSent  bool
	sentAt  time.Time
	targets []proc.Process
	// savesBefore is heartbeat.History.FinishedSaves at the time of the signal.
	savesBefore int
	// modified has the time of each checkpoint at the last search. It is nil before the first search.
	modified   map[string]time.Time
	searchedAt time.Time
	// fileChanges counts the differences that the searches have found, and newestPath is the latest of them.
	fileChanges int
	newestPath  string
}

// SignalToSave sends the signal to the processes that handle it, unless that has been done, and says how far they are.
func (a *Attempt) SignalToSave(request SaveRequest) SaveProgress {
	signal := &a.saveSignal
	signal.mu.Lock()
	defer signal.mu.Unlock()
	if !signal.isSent {
		signal.targets = a.processesToSignal(request)
		signal.sentAt = time.Now()
	}
	isSearchDue := request.IsFinalPoll || time.Since(signal.searchedAt) >= checkpointSearchPeriod
	if (request.SearchesFiles || len(a.config.Checkpoints) > 0) && isSearchDue {
		signal.noteFiles(guard.WithTimeout(fileServerTimeout, nil, a.findCheckpoints))
	}
	if !signal.isSent {
		signal.isSent = true
		signal.savesBefore = a.beats.history().FinishedSaves
		a.holds.beginSaving()
		if a.beats != nil {
			_ = guard.WithTimeout(folderTimeout, nil, func() error { return os.WriteFile(a.journalPath(), nil, 0o600) })
		}
		for _, target := range signal.targets {
			target.Signal(request.Signal)
		}
	}

	clients := a.beats.clients()
	progress := SaveProgress{Signalled: len(signal.targets), FoundPath: signal.newestPath}
	progress.Saves = a.beats.history().FinishedSaves - signal.savesBefore
	for _, client := range clients {
		progress.HasFailed = progress.HasFailed || client.FailedWrite != "" && client.Closed
		if progress.Saves > 0 && client.LastWritten != "" {
			progress.Path = restart.CheckpointRoot(client.LastWritten)
		}
	}
	if len(a.config.Checkpoints) > 0 {
		progress.Saves += signal.fileChanges
		progress.Path = cmp.Or(signal.newestPath, progress.Path)
	}
	progress.Writing = len(newSaveWaiter(a.config, a.processes).readOffsets()) > 0 ||
		slices.ContainsFunc(clients, func(client heartbeat.Client) bool { return client.Saving && !client.Closed })
	for _, target := range signal.targets {
		current, err := proc.Find(target.PID)
		isHeld := slices.ContainsFunc(clients, func(client heartbeat.Client) bool {
			return client.PID == target.PID && client.Hold.Number != 0
		})
		if err == nil && current.Start == target.Start && !current.Dead() && !isHeld {
			progress.Running++
		}
	}
	return progress
}

// noteFiles compares a search with the one before. A search can be cut short, so an old file that turns up is no
// change.
func (s *saveSignal) noteFiles(found []restart.FoundCheckpoint) {
	isFirstSearch := s.modified == nil
	if isFirstSearch {
		s.modified = map[string]time.Time{}
	}
	for _, file := range found {
		isRecent := file.Modified.After(s.sentAt.Add(-maxFileServerSkew))
		if !isFirstSearch && isRecent && !file.Modified.Equal(s.modified[file.Path]) {
			s.fileChanges++
			s.newestPath = restart.CheckpointRoot(file.Path)
		}
		s.modified[file.Path] = file.Modified
	}
	s.searchedAt = time.Now()
}

// processesToSignal returns the ranks that handle the signal. If none does, it returns the topmost other processes that
// do.
func (a *Attempt) processesToSignal(request SaveRequest) []proc.Process {
	// RETURNN answers USR1 and USR2 by printing its stacks.
	if a.config.OnlyLaunches || request.IsDefaultSignal && a.beats.history().RETURNN != "" {
		return nil
	}
	all := a.processes.list()
	rankPIDs := a.processes.rankPIDs()
	var ranks, topmost []proc.Process
	isBelowHandler := map[int]bool{}
	for _, p := range all {
		handles := a.handles(p, request.Signal)
		if handles && slices.Contains(rankPIDs, p.PID) {
			ranks = append(ranks, p)
		}
		if handles && !isBelowHandler[p.Parent] {
			topmost = append(topmost, p)
		}
		isBelowHandler[p.PID] = handles || isBelowHandler[p.Parent]
	}
	if len(ranks) > 0 {
		return ranks
	}
	return topmost
}

// handles reports whether a process has a handler of the job's own for a signal.
func (a *Attempt) handles(p proc.Process, sig syscall.Signal) bool {
	// A launcher would pass the signal on to ranks that die of it.
	if !p.Catches(sig) || isAgent(p) || launcher.IsNeverARank(p.Name) || launcher.IsTorchrun(p.Name) {
		return false
	}
	// A shell with a trap on EXIT catches every signal, and then dies of it. A handler for VTALRM reveals such a
	// shell, which is signalled only if its script names the signal.
	if p.Catches(syscall.SIGVTALRM) {
		isNamedInScript := strings.Contains(a.scripts, strings.TrimPrefix(unix.SignalName(sig), "SIG"))
		return launcher.IsWrapper(p.Name) && isNamedInScript
	}
	return true
}
